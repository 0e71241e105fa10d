"""The text side of one sequence: each token that the engine picks becomes a token event."""

from djl_python.engine.sampler import Pick
from djl_python.text.detokenizer import Detokenizer
from djl_python.text.stop_strings import StopStrings
from protocol.generation import Alternative, FinishReason, GenerationRequest, TokenEvent
from protocol.text.tokenizer import Tokenizer

_CONTEXT_TOKENS = 16


class Transcript:
    def __init__(self, tokenizer: Tokenizer, request: GenerationRequest, index: int) -> None:
        self._tokenizer = tokenizer
        self._request = request
        self._index = index
        self._skipped = tokenizer.special_ids if request.skip_special_tokens else frozenset()
        context = [token for token in request.prompt_ids[-_CONTEXT_TOKENS:] if token not in self._skipped]
        self._answer = Detokenizer(tokenizer, context)
        self._prompt = Detokenizer(tokenizer, [])
        self._stops = StopStrings(request.stop_strings, request.keep_stop_string, request.stops_only_at_token_ends)
        self._generated = 0

    def prompt_event(self, token: int, pick: Pick | None = None) -> TokenEvent:
        """The next token of a scored prompt. The first has no pick, since nothing predicts it."""
        top = self._alternatives(self._prompt, pick) if pick else []
        piece = self._prompt.push(token)
        return self._event(token, piece, piece, pick, top)._replace(in_prompt=True)

    def answer_event(self, pick: Pick, finish_reason: FinishReason | None) -> TokenEvent:
        self._generated += 1
        top = self._alternatives(self._answer, pick)
        is_ending_id = finish_reason not in (None, "length")
        if pick.token in self._skipped or (is_ending_id and not self._request.keep_stop_string):
            piece, text = self._answer.peek(pick.token), ""
        else:
            piece = text = self._answer.push(pick.token)
        if finish_reason:
            text += self._answer.flush()

        if self._generated >= self._request.min_new_tokens:
            if self._request.stops_only_at_token_ends and self._request.keep_stop_string:
                is_stopped = self._stops.push(piece)[1]  # so a skipped token's own text can be a stop string too
            else:
                text, is_stopped = self._stops.push(text)
            finish_reason = "stop_sequence" if is_stopped else finish_reason
        if finish_reason:
            text += self._stops.flush()
        return self._event(pick.token, text, piece, pick, top, finish_reason)

    def _alternatives(self, detokenizer: Detokenizer, pick: Pick) -> list[Alternative]:
        return [Alternative(token, detokenizer.peek(token), logprob) for token, logprob in pick.top]

    def _event(
        self,
        token: int,
        text: str,
        piece: str,
        pick: Pick | None,
        top: list[Alternative],
        finish_reason: FinishReason | None = None,
    ) -> TokenEvent:
        # Clients look the chosen token up among the alternatives by its text.
        named = tuple(other._replace(piece=piece) if other.id == token else other for other in top)
        is_special = token in self._tokenizer.special_ids
        return TokenEvent(
            self._index, token, text, piece, pick.logprob if pick else None, named, finish_reason, is_special
        )
