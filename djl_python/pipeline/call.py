"""One call of a pipeline, on its caller's thread: prompts go to the driver a few at a time, and tokens come back."""

import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from djl_python.engine.kernels.memory import Floats
from djl_python.pipeline.driver import Delivery, Driver, Mailbox, Order
from djl_python.pipeline.inputs import GenerationKeys, TextGenerationInput
from djl_python.pipeline.outputs import FinishedReason, GeneratedText
from protocol.errors import InvalidRequest
from protocol.generation import GenerationRequest, ModelLimits, TokenEvent
from protocol.text.tokenizer import Tokenizer


class Token(NamedTuple):
    prompt_index: int
    sequence_index: int
    generated: GeneratedText


class _Prompt(NamedTuple):
    ids: list[int]
    max_new_tokens: int
    limited_by: FinishedReason


@dataclass
class _Progress:
    prompt_index: int
    # By sequence, for as long as it runs: the rows of logits that its next token will carry.
    unfinished: dict[int, list[Floats]] = field(default_factory=dict)


class Call:
    def __init__(
        self,
        asked: TextGenerationInput,
        keys: GenerationKeys,
        ignore_eos: bool,
        tokenizer: Tokenizer,
        limits: ModelLimits,
    ) -> None:
        """Checks every prompt, so a long job does not fail near its end."""
        limits.check_sequences("num_return_sequences", keys.num_return_sequences)
        limits.check_stops("stop", asked.stop or [])
        self.asked, self.keys = asked, keys
        self._ignore_eos = ignore_eos
        self.prompts = [self._read(index, text, tokenizer, limits) for index, text in enumerate(asked.prompts)]

    def run(self, driver: Driver, window: int) -> Generator[Token, None, None]:
        """At most `window` prompts are with the driver, which bounds memory also when nobody reads."""
        mailbox, waiting = Mailbox(), iter(range(len(self.prompts)))
        running: dict[Order, _Progress] = {}
        try:
            while True:
                added = {
                    Order(self._request(self.prompts[index]), mailbox): _Progress(
                        index, {sequence: [] for sequence in range(self.keys.num_return_sequences)}
                    )
                    for index in itertools.islice(waiting, window - len(running))
                }
                running |= added
                if added:
                    driver.start(list(added))
                if not running:
                    return
                if isinstance(mail := mailbox.get(), Exception):
                    raise mail
                for delivery in mail:
                    if progress := running.get(delivery.order):
                        yield from self._open(delivery, progress, driver)
                        if not progress.unfinished:
                            del running[delivery.order]
        finally:
            for order in running:
                driver.cancel(order)

    def _read(self, index: int, text: str, tokenizer: Tokenizer, limits: ModelLimits) -> _Prompt:
        name = "prompt" if isinstance(self.asked.prompt, str) else f"prompt[{index}]"
        limits.check_text(name, text)
        try:
            ids = tokenizer.encode(text)
        except TypeError:
            raise InvalidRequest(name, "holds a lone surrogate, which is no character") from None
        room, longest = limits.room_after(name, ids), self.keys.max_length
        if longest and longest <= len(ids):
            raise InvalidRequest("max_length", f"leaves no room after {name}, which has {len(ids)} tokens")
        wanted = longest - len(ids) if longest else self.keys.max_new_tokens
        if wanted > room:
            return _Prompt(ids, room, "capacity")
        return _Prompt(ids, wanted, "length" if longest else "max_new_tokens")

    def _request(self, prompt: _Prompt) -> GenerationRequest:
        return GenerationRequest(
            prompt_ids=prompt.ids,
            max_new_tokens=prompt.max_new_tokens,
            min_new_tokens=self.keys.min_new_tokens,
            sequences=self.keys.num_return_sequences,
            sampling=self.keys.to_sampling(self.asked.presence_penalty),
            ignore_eos=self._ignore_eos,
            stop_strings=self.asked.stop or [],
            keep_stop_string=True,
            score_prompt=self.asked.include_prompt_logits,
            keeps_logits=self.keys.output_scores or self.asked.include_prompt_logits,
        )

    def _open(self, delivery: Delivery, progress: _Progress, driver: Driver) -> Iterator[Token]:
        logits = iter(delivery.logits)
        for event in delivery.events:
            rows = [] if event.logprob is None else list(itertools.islice(logits, 1))
            if event.in_prompt:
                for held in progress.unfinished.values():
                    held += rows
            elif event.sequence in progress.unfinished:  # the engine may be a step past a callback's stop
                rows, progress.unfinished[event.sequence] = progress.unfinished[event.sequence] + rows, []
                if reason := self._reason(event, self.prompts[progress.prompt_index]):
                    del progress.unfinished[event.sequence]
                if reason == "callback":
                    driver.cancel(delivery.order, event.sequence)
                generated = GeneratedText(event.text, np.stack(rows) if rows else None, bool(reason), reason)
                yield Token(progress.prompt_index, event.sequence, generated)

    def _reason(self, event: TokenEvent, prompt: _Prompt) -> FinishedReason | None:
        verdict = self.asked.callback(event.id) if self.asked.callback else None
        if event.finish_reason:
            return prompt.limited_by if event.finish_reason == "length" else "stop"
        return "callback" if verdict is False or verdict is np.False_ else None
