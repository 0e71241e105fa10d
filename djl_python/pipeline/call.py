"""One call of a pipeline, on its caller's thread: prompts go to the engine a few at a time, and tokens come back."""

import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from djl_python.engine.kernels.memory import Floats
from djl_python.pipeline.inputs import GenerationKeys, TextGenerationInput
from djl_python.pipeline.outputs import FinishedReason, GeneratedText
from djl_python.serving.loop_thread import LoopThread
from djl_python.serving.preparation import already_parsed
from djl_python.serving.replies import Item, ItemWriter
from protocol.errors import InvalidRequest
from protocol.tokenizer.tokenizer import Tokenizer
from protocol.wire.generation import GenerationRequest, ModelLimits, TokenEvent


class PipelineToken(NamedTuple):
    prompt_index: int
    sequence_index: int
    generated: GeneratedText


class _Prompt(NamedTuple):
    ids: list[int]
    max_new_tokens: int
    limited_by: FinishedReason


class _EventWriter(ItemWriter):
    def write(self, events: list[TokenEvent]) -> Item:
        return {"data": "", "events": events}


@dataclass(eq=False)
class _RunningPrompt:
    """The loop's listener for one prompt."""

    index: int
    inbox: "SimpleQueue[tuple[_RunningPrompt, Item | Exception]]"
    unfinished: dict[int, list[Floats]]  # by sequence: the rows of logits that its next token will carry

    def __call__(self, news: Item | Exception) -> None:
        self.inbox.put((self, news))


class PipelineCall:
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

    def run(self, engine: LoopThread, window: int) -> Generator[PipelineToken, None, None]:
        """At most `window` prompts are with the engine, which bounds memory also when nobody reads."""
        inbox, waiting = SimpleQueue[tuple[_RunningPrompt, Item | Exception]](), iter(range(len(self.prompts)))
        running: set[_RunningPrompt] = set()
        try:
            while True:
                if added := [
                    _RunningPrompt(index, inbox, {sequence: [] for sequence in range(self.keys.num_return_sequences)})
                    for index in itertools.islice(waiting, window - len(running))
                ]:
                    running.update(added)
                    engine.submit({each: already_parsed(_EventWriter(self._request(each.index))) for each in added})
                if not running:
                    return
                prompt, item = inbox.get()
                if isinstance(item, Exception) or "error" in item:
                    raise item if isinstance(item, Exception) else RuntimeError(item["error"])
                yield from self._read_item(item, prompt, engine)
                if not prompt.unfinished:
                    running.discard(prompt)
        finally:
            for prompt in running:
                engine.cancel(prompt)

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

    def _request(self, index: int) -> GenerationRequest:
        return GenerationRequest(
            prompt_ids=self.prompts[index].ids,
            max_new_tokens=self.prompts[index].max_new_tokens,
            min_new_tokens=self.keys.min_new_tokens,
            sequences=self.keys.num_return_sequences,
            sampling=self.keys.to_sampling(self.asked.presence_penalty),
            ignore_eos=self._ignore_eos,
            stop_strings=self.asked.stop or [],
            keep_stop_string=True,
            score_prompt=self.asked.include_prompt_logits,
            keeps_logits=self.keys.output_scores or self.asked.include_prompt_logits,
        )

    def _read_item(self, item: Item, prompt: _RunningPrompt, engine: LoopThread) -> Iterator[PipelineToken]:
        logits = iter(item.get("logits", ()))  # a row for each event that has a logprob
        for event in item.get("events", ()):
            rows = [] if event.logprob is None else list(itertools.islice(logits, 1))
            if event.in_prompt:
                for held in prompt.unfinished.values():
                    held += rows
            elif event.sequence in prompt.unfinished:  # the engine may be a step past a callback's stop
                rows, prompt.unfinished[event.sequence] = prompt.unfinished[event.sequence] + rows, []
                if reason := self._reason(event, self.prompts[prompt.index]):
                    del prompt.unfinished[event.sequence]
                if reason == "callback":
                    engine.cancel(prompt, event.sequence)
                generated = GeneratedText(event.text, np.stack(rows) if rows else None, bool(reason), reason)
                yield PipelineToken(prompt.index, event.sequence, generated)

    def _reason(self, event: TokenEvent, prompt: _Prompt) -> FinishedReason | None:
        verdict = self.asked.callback(event.id) if self.asked.callback else None
        if event.finish_reason:
            return prompt.limited_by if event.finish_reason == "length" else "stop"
        return "callback" if verdict is False or verdict is np.False_ else None
