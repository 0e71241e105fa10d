"""The engine and the tokenizer together: typed requests in, token events out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from djl_python.engine.engine import Engine, TokenOutput
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.sampler import SampledToken
from djl_python.engine.sequence import Constraint, EncodedSource, ImageEmbeddings, LogitsProcessor, TokenSequence
from djl_python.engine.weights.lora import Lora
from djl_python.progress import report_progress
from djl_python.serving.text.grammars import Grammars
from djl_python.serving.text.output_processor import OutputProcessor
from protocol.tokenizer.tokenizer import Tokenizer
from protocol.wire.generation import GenerationRequest, TokenEvent


@dataclass(frozen=True, eq=False)
class ModelVariant:
    """How the model speaks: as it was saved, or through an adapter."""

    tokenizer: Tokenizer
    grammars: Grammars
    eos_ids: frozenset[int]
    lora: Lora | None = None


@dataclass(eq=False)
class Generation:
    """A request being served."""

    unfinished: dict[TokenSequence, OutputProcessor]
    variant: ModelVariant
    events: list[TokenEvent] = field(default_factory=list)
    logits: list[Floats] = field(default_factory=list)  # of each token, if the request keeps them
    error: str | None = None
    cached_tokens: int = 0  # of the prompt. It is reported once, with the first events.

    def take_events(self) -> list[TokenEvent]:
        events, self.events = self.events, []
        return events

    def set_paused(self, is_paused: bool) -> None:
        for sequence in self.unfinished:
            sequence.is_paused = is_paused


class Generator:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, decoder_prompt: Sequence[int] = ()) -> None:
        self.engine = engine
        self.decoder_prompt = list(decoder_prompt)
        self.tokenizer = tokenizer
        grammars = Grammars(tokenizer, engine.limits.vocab_size, engine.eos_ids)
        self.variant = ModelVariant(tokenizer, grammars, engine.eos_ids)
        self._owners: dict[TokenSequence, Generation] = {}

    def start(
        self,
        request: GenerationRequest,
        constraint: Constraint | None,
        delivered: list[TokenEvent],
        variant: ModelVariant | None = None,
        images: tuple[ImageEmbeddings, ...] = (),
        source: EncodedSource | None = None,
        logits_processor: LogitsProcessor | None = None,
    ) -> Generation:
        """`delivered` are the events that another worker has already sent."""
        variant, shares_prefill = variant or self.variant, all(event.in_prompt for event in delivered)
        sequences = self.engine.add(
            request, constraint, shares_prefill, variant.lora, images, variant.eos_ids, source, logits_processor
        )
        processors = {each: OutputProcessor(variant.tokenizer, request, each.index) for each in sequences}
        generation = Generation(processors, variant)
        self._owners |= dict.fromkeys(sequences, generation)
        if request.score_prompt:
            generation.events.append(generation.unfinished[sequences[0]].prompt_event(request.prompt_ids[0]))
        self._fast_forward(generation, delivered)
        return generation

    def _fast_forward(self, generation: Generation, delivered: list[TokenEvent]) -> None:
        by_index = {sequence.index: (sequence, processor) for sequence, processor in generation.unfinished.items()}
        scored = [event for event in delivered if event.in_prompt]
        if scored:
            generation.events.clear()  # `start` has added the first
            sequence, processor = by_index[0]
            for event in scored[1:]:
                processor.prompt_event(event.id)
            sequence.skip_to(len(scored))
        for event in delivered:
            if not event.in_prompt:
                sequence, processor = by_index[event.sequence]
                processor.answer_event(SampledToken(event.id, 0.0, []), sequence.append(event.id))
                sequence.skip_to(len(sequence.tokens))
                if event.finish_reason:
                    self._end(sequence)

    def cancel(self, generation: Generation, index: int | None = None) -> None:
        """End all of its sequences, or one."""
        for sequence in list(generation.unfinished):
            if index in (None, sequence.index):
                self._end(sequence)

    def collect(self) -> None:
        """Wait for the engine's step in flight, and add its tokens to their generations."""
        for result in self.engine.collect(report_progress):
            if generation := self._owners.get(result.sequence):
                self._process(result, generation)

    def _process(self, result: TokenOutput, generation: Generation) -> None:
        processor = generation.unfinished[result.sequence]
        if result.sequence.index == 0 and result.sequence.generated == 1:
            generation.cached_tokens = result.sequence.num_cached or 0
        if result.sampled and result.sampled.logits is not None:
            generation.logits.append(result.sampled.logits)
        if result.sampled is None:
            fault = result.sequence.constraint.error if result.sequence.constraint else ""
            cause = (
                f"the grammar failed: {fault}" if fault else "the model's logits are NaN, or every token is ruled out"
            )
            generation.error = f"No token can be picked: {cause}"
            self.cancel(generation)
        elif result.in_prompt:
            generation.events.append(processor.prompt_event(result.sampled.token, result.sampled))
        else:
            generation.events.append(event := processor.answer_event(result.sampled, result.finish_reason))
            if event.finish_reason:
                self._end(result.sequence)

    def _end(self, sequence: TokenSequence) -> None:
        del self._owners.pop(sequence).unfinished[sequence]
        self.engine.remove(sequence)
