"""How much of a prompt a step may read while streams wait for their next token."""

from djl_python.engine.scheduler import Scheduler
from djl_python.engine.sequence import Chunk

# Attention over this many positions costs about as much as a small model's weights. Timing corrects for the rest.
_POSITIONS_PER_TOKEN = 2048

# With fewer a step waits for memory: prompts would crawl, and streams gain little.
_FEWEST_TOKENS = 16


class Pacer:
    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self._seconds_per_work = 0.0  # unknown

    def token_limit(self, scheduler: Scheduler) -> int | None:
        """Prompts get at least as many tokens as streams do, so that a full batch cannot starve them."""
        active = [sequence for sequence in scheduler.running if not sequence.is_paused]
        streams = [sequence for sequence in active if sequence.is_decoding]
        # The cache may start a waiting sequence anywhere.
        depths = [sequence.computed for sequence in active if not sequence.is_decoding]
        depths += [len(sequence.tokens) for sequence in scheduler.waiting]
        if not streams or not depths:
            return None
        affordable = self._step_seconds / self._seconds_per_work if self._seconds_per_work else 0
        left = affordable - sum(_work(stream.computed) for stream in streams)
        return len(streams) + max(int(left / _work(max(depths))), len(streams), _FEWEST_TOKENS)

    def record(self, chunks: list[Chunk], seconds: float) -> None:
        if sum(chunk.end - chunk.start for chunk in chunks) >= _FEWEST_TOKENS:
            latest = seconds / sum((chunk.end - chunk.start) * _work((chunk.start + chunk.end) / 2) for chunk in chunks)
            # Believe a slow step at once, and a fast one by halves.
            self._seconds_per_work = max(latest, (latest + self._seconds_per_work) / 2)


def _work(position: float) -> float:
    return 1 + position / _POSITIONS_PER_TOKEN
