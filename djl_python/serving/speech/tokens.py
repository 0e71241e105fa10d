"""Whisper's tokens beside text: those that begin an answer, and the timestamps that divide it into segments.

With timestamps, an answer is `<0.00> text <2.40><2.40> text <5.00>`. If it ends in two, the speech goes on past the
window, and the next window starts at them.
"""

from typing import NamedTuple

import numpy as np

from djl_python.engine.kernels.memory import Floats
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.serving.speech.languages import LANGUAGES
from protocol.errors import LoadError
from protocol.tokenizer.tokenizer import Tokenizer

FRAMES_PER_TIMESTAMP = 2
_SMALLEST_MULTILINGUAL_VOCABULARY = 51865


class TimedTokens(NamedTuple):
    """A segment. Times are frames from its window's start."""

    start: int
    end: int
    tokens: list[int]


class SpeechTokens:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        def find(name: str) -> int:
            if (token := tokenizer.id_of(f"<|{name}|>")) is None or token >= size:
                raise LoadError(f"The tokenizer of {checkpoint.folder} is not Whisper's: it has no <|{name}|>")
            return token

        stored, size = checkpoint.generation_config or checkpoint.config, checkpoint.config["vocab_size"]
        self.end, self.start, self.previous = find("endoftext"), find("startoftranscript"), find("startofprev")
        self.no_times = find("notimestamps")
        self.no_speech, self.first_time = self.no_times - 1, self.no_times + 1
        is_multilingual = stored.get("is_multilingual", size >= _SMALLEST_MULTILINGUAL_VOCABULARY)
        self.languages = {code: find(code) for code in LANGUAGES if is_multilingual and tokenizer.id_of(f"<|{code}|>")}
        self.tasks = {task: find(task) for task in ("transcribe", "translate") if is_multilingual}
        # A tuned model may be for one language or task.
        forced = [token for _, token in checkpoint.generation_config.get("forced_decoder_ids") or ()]
        self.usual_language, self.usual_task = (
            stored.get(key) or next((name for name, token in tokens.items() if token in forced), None)
            for key, tokens in (("language", self.languages), ("task", self.tasks))
        )
        self._never, self._never_first = (
            np.array([token for token in stored.get(key) or () if 0 <= token < size], np.int64)
            for key in ("suppress_tokens", "begin_suppress_tokens")
        )
        self._latest_first_time = self.first_time + (stored.get("max_initial_timestamp_index") or size)

    def begin(self, language: str, task: str | None, has_times: bool) -> list[int]:
        asked = [self.languages[language], self.tasks[task or self.usual_task or "transcribe"]] if self.tasks else []
        return [self.start, *asked, *[self.no_times] * (not has_times)]

    def suppress(self, logits: Floats, answer: list[int]) -> None:
        """A logits processor, for an answer without timestamps."""
        logits[self._never] = -np.inf
        if not answer:
            logits[self._never_first] = -np.inf

    def order_times(self, logits: Floats, answer: list[int]) -> None:
        """A logits processor: timestamps come in pairs and never fall."""
        self.suppress(logits, answer)
        logits[self.no_times] = -np.inf
        others, times = logits[: self.first_time], logits[self.first_time :]
        if not answer:
            others[:] = logits[self._latest_first_time + 1 :] = -np.inf
            return
        latest = next(token for token in reversed(answer) if token >= self.first_time)
        if answer[-1] < self.first_time:
            logits[self.first_time : latest + 1] = -np.inf
        elif len(answer) == 1 or answer[-2] >= self.first_time:  # it opened a segment
            times[:] = -np.inf
            return
        else:
            logits[: self.end] = logits[self.first_time : latest] = -np.inf
        # The chance of a pause is spread over many timestamps, so they compete as one.
        if (peak := times.max()) > -np.inf and peak + np.log(np.exp(times - peak).sum()) > others.max():
            others[:] = -np.inf

    def count_settled(self, answer: list[int]) -> int:
        """The tokens up to the end of the last segment that another follows. No later token takes them back."""
        pairs = (
            index for index in range(len(answer) - 1, 0, -1) if min(answer[index - 1 : index + 1]) >= self.first_time
        )
        return next(pairs, 0)

    def split(self, answer: list[int], frames: int) -> tuple[list[TimedTokens], int]:
        """Of a whole answer to a window of so many frames: its segments, and where the next window starts."""

        def frame_of(token: int) -> int:
            return max(0, token - self.first_time) * FRAMES_PER_TIMESTAMP

        ends = [index for index in range(1, len(answer)) if min(answer[index - 1 : index + 1]) >= self.first_time]
        if not ends:
            return [TimedTokens(0, max(map(frame_of, answer), default=0) or frames, answer)], frames
        ends += [len(answer)] * (is_finished := answer[-2] < self.first_time <= answer[-1])
        parts = [answer[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        segments = [TimedTokens(frame_of(part[0]), frame_of(part[-1]), part) for part in parts]
        return segments, frames if is_finished else segments[-1].end
