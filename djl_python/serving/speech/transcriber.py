"""One transcription, window after window. Each window is an ordinary sequence in the rolling batch."""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from djl_python.engine.kernels.memory import Floats
from djl_python.engine.runners.encoder_decoder import EncoderDecoderRunner
from djl_python.engine.sequence import EncodedSource, LogitsProcessor
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.serving.generator import Generation
from djl_python.serving.preparation import Preparer, Waiting, on_thread
from djl_python.serving.replies import Item
from djl_python.serving.speech.features import FRAMES_PER_SECOND, HOP, SAMPLING_RATE, log_mel
from djl_python.serving.speech.languages import LANGUAGES, WITHOUT_SPACES
from djl_python.serving.speech.tokens import FRAMES_PER_TIMESTAMP, SpeechTokens, TimedTokens
from djl_python.serving.speech.words import Aligner, group_words
from protocol.errors import InvalidRequest, LoadError
from protocol.wire.generation import GenerationRequest, Sampling
from protocol.wire.journal import Journal
from protocol.wire.transcription import (
    Segment,
    SpeechInfo,
    TranscriptEvent,
    TranscriptionRequest,
    Word,
    decode_transcript,
    encode_transcript,
)

# An answer that fills the context and compresses so well is a loop. It is decoded again, ever hotter.
_LOOP_RATIO, _RETRY_TEMPERATURES = 2.4, (0.2, 0.4, 0.6, 0.8, 1.0)
_LEAST_ADVANCE = FRAMES_PER_SECOND  # of a window, so that no sound takes thousands of them


class Transcriber:
    """What a model's transcriptions share."""

    def __init__(self, checkpoint: Checkpoint, preparer: Preparer) -> None:
        self.generator, self.threads = preparer.generator, preparer.encoders
        runner = self.generator.engine.runner
        assert isinstance(runner, EncoderDecoderRunner)
        self.runner, self.tokens = runner, SpeechTokens(checkpoint, self.generator.tokenizer)
        self.window_frames = runner.encoder.context_length * FRAMES_PER_TIMESTAMP
        self.mel_bins: int = checkpoint.config.get("num_mel_bins", 80)
        self.aligner: Aligner | None = None
        with contextlib.suppress(LookupError, TypeError, ValueError):  # a distilled model may list its teacher's
            heads = checkpoint.generation_config["alignment_heads"]
            self.aligner = Aligner(runner, heads) if heads else None
        languages = {code: LANGUAGES[code] for code in self.tokens.languages or ["en"]}
        self.info = SpeechInfo(languages=languages, translates=bool(self.tokens.tasks), times_words=bool(self.aligner))
        try:
            self.usual_language = self.info.find_language(self.tokens.usual_language if self.tokens.tasks else "en")
        except InvalidRequest as error:
            raise LoadError(f"{checkpoint.folder}/generation_config.json has a bad {error}") from None


@dataclass
class _WindowAnswer:
    """To one window."""

    temperature: float
    tokens: list[int] = field(default_factory=list)  # without the one that ends it
    logprob: float = 0.0
    has_ended: bool = False


class Transcription:
    """Its events are the same whenever it runs. So a resume skips whole windows, and the text that was sent."""

    def __init__(self, model: Transcriber, request: TranscriptionRequest, tenant: str, journal: Journal | None) -> None:
        model.info.check(request)
        self.events = decode_transcript(journal.events) if journal else []
        self._model, self._request, self._tenant, self._tokens = model, request, tenant, model.tokens
        self._language = model.info.find_language(request.language) or model.usual_language
        self._has_times = request.has_times or request.has_word_times
        self._seek = self._sent = 0  # the window's first frame, and the characters of its text that were sent
        for event in self.events:
            self._note(event)

    def run(self, hear: Callable[[], Floats]) -> Waiting[None]:
        """`hear` decodes the sound. Items carry the events."""
        model, window = self._model, self._model.window_frames

        def listen() -> tuple[list[int], int, Floats]:
            return self._encode_prompt(), len(samples := hear()), log_mel(samples, model.mel_bins, window)

        prompt, samples, frames = yield from on_thread(model.threads, listen)
        self._has_times |= len(frames) > window
        while self._seek < max(1, samples // HOP):
            heard = frames[self._seek : self._seek + window]
            filled = np.pad(heard, ((0, window - len(heard)), (0, 0)))
            source = yield from on_thread(model.threads, partial(model.runner.encode_sound, filled))
            yield from self._transcribe(source, prompt, samples / SAMPLING_RATE)

    def _encode_prompt(self) -> list[int]:
        if not (text := self._request.prompt.strip()):
            return []
        ids = self._model.generator.tokenizer.encode(f" {text}", add_special_tokens=False)
        if max(ids) >= self._tokens.end:
            raise InvalidRequest("prompt", "must not spell one of Whisper's special tokens")
        return [self._tokens.previous, *ids[1 - self._model.generator.engine.limits.max_model_len // 2 :]]

    def _transcribe(self, source: EncodedSource, prompt: list[int], duration: float) -> Waiting[None]:
        request, no_speech = self._request, 0.0
        if request.has_times or not self._language:
            no_speech = yield from self._probe(source)
        assert self._language
        prompt = prompt + self._tokens.begin(self._language, request.task, self._has_times)
        source = source._replace(queries={} if request.has_word_times else None)
        may_retry = not (request.temperature or request.is_streamed or request.max_new_tokens)
        for temperature in (request.temperature, *_RETRY_TEMPERATURES * may_retry):
            yield from self._decode(source, prompt, answer := _WindowAnswer(temperature))
            if (ratio := _compression_ratio(self._text_of(answer.tokens))) <= _LOOP_RATIO or answer.has_ended:
                break

        frames = min(self._model.window_frames, round(duration * FRAMES_PER_SECOND) - self._seek)
        parts, advance = self._tokens.split(answer.tokens, frames)
        kept = [token for part in parts for token in part.tokens] if self._has_times else answer.tokens
        words: tuple[Word, ...] = ()
        if request.has_word_times and len(kept) > 1:
            words = yield from on_thread(self._model.threads, partial(self._time_words, source, kept, frames))
        of_window = answer.temperature, answer.logprob / (len(answer.tokens) + 1), ratio, no_speech
        segments = tuple(
            self._describe(part, frames, of_window) for part in parts if self._text_of(part.tokens).strip()
        )
        next_seek = self._seek + (max(advance, _LEAST_ADVANCE) if self._has_times else self._model.window_frames)
        yield self._send(
            TranscriptEvent(self._text_of(kept)[self._sent :], next_seek, self._language, duration, segments, words)
        )

    def _probe(self, source: EncodedSource) -> Waiting[float]:
        """The logits after the first token tell the language, and the chance that nobody speaks."""
        request = GenerationRequest(prompt_ids=[self._tokens.start], max_new_tokens=1, keeps_logits=True)
        with self._generating(request, source) as generation:
            while generation.unfinished:
                yield {"data": "", "last": False}
        (logits,), languages = generation.logits, self._tokens.languages
        self._language = self._language or max(languages, key=lambda code: logits.item(languages[code]))
        weights = np.exp(logits - logits.max())
        return float(weights[self._tokens.no_speech] / weights.sum())

    def _decode(self, source: EncodedSource, prompt: list[int], answer: _WindowAnswer) -> Waiting[None]:
        room = self._model.generator.engine.limits.max_model_len - len(prompt)
        request = GenerationRequest(
            prompt_ids=prompt,
            max_new_tokens=min(room, self._request.max_new_tokens or room),
            sampling=Sampling(temperature=answer.temperature, seed=self._seek + round(10 * answer.temperature)),
        )
        rule = self._tokens.order_times if self._has_times else self._tokens.suppress
        with self._generating(request, source, rule) as generation:
            while True:
                for event in (events := generation.take_events()):
                    answer.logprob += event.logprob or 0.0
                    answer.has_ended = event.finish_reason == "eos_token"
                    answer.tokens += [event.id] * (not answer.has_ended)
                if not generation.unfinished:
                    return
                news = self._settled_text(answer.tokens)[self._sent :] if events and self._request.is_streamed else ""
                yield (self._send(TranscriptEvent(news)) if news else {"data": "", "last": False}) | {
                    "tokens": len(events)
                }

    @contextlib.contextmanager
    def _generating(
        self, request: GenerationRequest, source: EncodedSource, rule: LogitsProcessor | None = None
    ) -> Iterator[Generation]:
        generator, request = self._model.generator, request.model_copy(update={"tenant": self._tenant})
        generation = generator.start(request, None, [], source=source, logits_processor=rule)
        try:
            yield generation
        finally:
            generator.cancel(generation)
        if generation.error:
            raise RuntimeError(generation.error)

    def _settled_text(self, tokens: list[int]) -> str:
        """A segment that the window cuts off is heard again in the next, so only whole ones count."""
        settled = tokens[: self._tokens.count_settled(tokens)] if self._has_times else tokens
        return self._text_of(settled).rstrip("\N{REPLACEMENT CHARACTER}")

    def _text_of(self, tokens: list[int]) -> str:
        return self._model.generator.tokenizer.decode([token for token in tokens if token < self._tokens.end])

    def _seconds(self, frame: int, frames: int) -> float:
        return (self._seek + min(frame, frames)) / FRAMES_PER_SECOND

    def _describe(self, part: TimedTokens, frames: int, of_window: tuple[float, float, float, float]) -> Segment:
        start, end = self._seconds(part.start, frames), self._seconds(part.end, frames)
        return Segment(self._seek, start, end, self._text_of(part.tokens), part.tokens, *of_window)

    def _time_words(self, source: EncodedSource, tokens: list[int], frames: int) -> tuple[Word, ...]:
        assert self._model.aligner and source.queries
        queries = np.stack([source.queries[place] for place in range(len(tokens))])
        rows = self._model.aligner.align(source.states[: max(2, frames // FRAMES_PER_TIMESTAMP)], queries)
        starts = [self._seconds(row * FRAMES_PER_TIMESTAMP, frames) for row in [*rows.tolist(), frames]]
        spoken = {place: token for place, token in enumerate(tokens) if token < self._tokens.end}
        words = group_words(self._model.generator.tokenizer, spoken, self._language not in WITHOUT_SPACES)
        return tuple(Word(text, starts[first], starts[last + 1]) for text, first, last in words)

    def _send(self, event: TranscriptEvent) -> Item:
        self.events.append(event)
        self._note(event)
        return {"data": "", "last": False, "events": encode_transcript(event)}

    def _note(self, event: TranscriptEvent) -> None:
        self._sent += len(event.text)
        if event.next_seek is not None:
            self._seek, self._sent, self._language = event.next_seek, 0, event.language


def _compression_ratio(text: str) -> float:
    return len(text.encode()) / len(zlib.compress(text.encode()))
