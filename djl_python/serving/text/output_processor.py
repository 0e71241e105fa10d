"""The text side of one sequence: each token that the engine samples becomes a token event."""

from djl_python.engine.sampler import SampledToken
from djl_python.serving.text.detokenizer import Detokenizer, StopStrings
from protocol.tokenizer.tokenizer import Tokenizer
from protocol.wire.generation import Alternative, FinishReason, GenerationRequest, TokenEvent

_CONTEXT_TOKENS = 16


class OutputProcessor:
    def __init__(self, tokenizer: Tokenizer, request: GenerationRequest, index: int) -> None:
        self._tokenizer = tokenizer
        self._request = request
        self._index = index
        self._skipped = (
            tokenizer.special_ids.difference(request.kept_ids) if request.skip_special_tokens else frozenset()
        )
        context = [token for token in request.prompt_ids[-_CONTEXT_TOKENS:] if token not in self._skipped]
        self._answer = Detokenizer(tokenizer, context)
        self._prompt = Detokenizer(tokenizer, [])
        self._stops = StopStrings(request.stop_strings, request.keep_stop_string, request.stops_only_at_token_ends)
        self._generated = 0

    def prompt_event(self, token: int, sampled: SampledToken | None = None) -> TokenEvent:
        """The next token of a scored prompt. The first has no logprob, since nothing predicts it."""
        top = self._alternatives(self._prompt, sampled) if sampled else []
        piece = self._prompt.push(token)
        return self._event(token, piece, piece, sampled, top)._replace(in_prompt=True)

    def answer_event(self, sampled: SampledToken, finish_reason: FinishReason | None) -> TokenEvent:
        self._generated += 1
        top = self._alternatives(self._answer, sampled)
        is_ending_id = finish_reason not in (None, "length")
        if sampled.token in self._skipped or (is_ending_id and not self._request.keep_stop_string):
            piece, text = self._answer.peek(sampled.token), ""
        else:
            piece = text = self._answer.push(sampled.token)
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
        return self._event(sampled.token, text, piece, sampled, top, finish_reason)

    def _alternatives(self, detokenizer: Detokenizer, sampled: SampledToken) -> list[Alternative]:
        return [Alternative(token, detokenizer.peek(token), logprob) for token, logprob in sampled.top]

    def _event(
        self,
        token: int,
        text: str,
        piece: str,
        sampled: SampledToken | None,
        top: list[Alternative],
        finish_reason: FinishReason | None = None,
    ) -> TokenEvent:
        # Clients look the chosen token up among the alternatives by its text.
        named = tuple(other._replace(piece=piece) if other.id == token else other for other in top)
        is_special = token in self._tokenizer.special_ids
        return TokenEvent(
            self._index, token, text, piece, sampled.logprob if sampled else None, named, finish_reason, is_special
        )
