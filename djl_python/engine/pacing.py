"""How much a step may compute while others wait for their next token."""

from djl_python.engine.sequence import Chunk, TokenSequence

# Work is counted in tokens at the start of a sequence. These are a small model's; timing corrects for the rest.
_POSITIONS_PER_TOKEN = 2048  # attention over so many costs as much as the weights
_POSITIONS_PER_READ = 1024  # likewise fetching their keys and values, which the tokens of a chunk share
_SCORING_WORK = 1  # a prompt token's logits and alternatives
# With fewer a step waits for memory: prompts would crawl, and streams gain little.
_FEWEST_TOKENS = 16
_MASK_SECONDS = 0.02  # what a grammar's next mask may take; there is no telling beforehand
_MUCH_LONGER = 8


class Pacer:
    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self._seconds_per_work = 0.0  # unknown

    def plan(self, placed: list[TokenSequence]) -> tuple[list[TokenSequence], int | None]:
        """The scheduler's `Pace`. Prompts get a token for each request that streams, so a full batch starves none."""
        affordable = self._step_seconds / self._seconds_per_work if self._seconds_per_work else 0
        if affordable and len(placed) > 1 and placed[-1].rank and not placed[1].rank:
            placed = _thin_out(placed, max(affordable / 2, _FEWEST_TOKENS), _MASK_SECONDS / self._seconds_per_work)
        prompts = [sequence for sequence in placed if not sequence.is_decoding]
        if not prompts:
            return placed, None
        streams = [sequence for sequence in placed if sequence.is_decoding]
        longest = max(prompt.num_uncomputed for prompt in prompts)
        has_newcomer = any(
            not (each.blocks or each.rank) and each.num_uncomputed * _MUCH_LONGER < longest for each in prompts
        )
        if not (streams or has_newcomer):
            return placed, None
        # The cache may start a waiting sequence anywhere.
        depth = max(prompt.num_computed if prompt.blocks else len(prompt.tokens) for prompt in prompts)
        left = affordable - sum(map(_decode_work, streams)) - depth / _POSITIONS_PER_READ
        each_token = _token_work(depth) + _SCORING_WORK * any(prompt.request.score_prompt for prompt in prompts)
        fewest = max(sum(not stream.rank for stream in streams), _FEWEST_TOKENS)
        return placed, len(streams) + max(int(left / each_token), fewest)

    def record(self, chunks: list[Chunk], seconds: float) -> None:
        if sum(chunk.end - chunk.start for chunk in chunks) >= _FEWEST_TOKENS:
            latest = seconds / sum(map(_chunk_work, chunks))
            # Believe a slow step at once, and a fast one by halves.
            self._seconds_per_work = max(latest, (latest + self._seconds_per_work) / 2)


def _thin_out(placed: list[TokenSequence], work: float, mask_work: float) -> list[TokenSequence]:
    """Beside another request, the streams past each one's first get this much work between them."""
    kept = []
    for sequence in placed:
        if sequence.rank and sequence.is_decoding:
            work -= _decode_work(sequence) + (mask_work if sequence.constraint else 0)
            if work < 0:
                continue
        kept.append(sequence)
    return kept


def _token_work(position: float) -> float:
    return 1 + position / _POSITIONS_PER_TOKEN


def _decode_work(stream: TokenSequence) -> float:
    return _token_work(stream.num_computed) + stream.num_computed / _POSITIONS_PER_READ


def _chunk_work(chunk: Chunk) -> float:
    scored = max(0, chunk.end - 1 - max(chunk.start, chunk.first_logit))
    tokens = (chunk.end - chunk.start) * _token_work((chunk.start + chunk.end) / 2)
    return tokens + chunk.end / _POSITIONS_PER_READ + scored * _SCORING_WORK
