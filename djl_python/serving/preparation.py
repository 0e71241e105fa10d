"""All that a new request needs before the engine can take it. The slow parts run on threads, between steps."""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from djl_python.engine.runners.encoder_decoder import EncoderDecoderRunner
from djl_python.engine.sequence import ImageEmbeddings
from djl_python.errors import describe_parse_error, explain
from djl_python.serving import generator as serving
from djl_python.serving.adapters import LoraManager
from djl_python.serving.replies import Item, ItemWriter, ResumeState, failed_item
from djl_python.serving.text.matcher import Matcher
from djl_python.serving.timed_executor import TimedExecutor
from protocol.config.settings import Options
from protocol.errors import InvalidRequest
from protocol.wire.journal import Journal

if TYPE_CHECKING:
    from djl_python.serving.vision.image_encoder import ImageEncoder

Result = TypeVar("Result")

# It yields each future that it waits for, and is resumed once that is done. If it yields an item, that is its part of
# this step's reply, and it is resumed in the next.
Waiting = Generator[Future[Any] | Item, None, Result]
# A request that uses the engine in its own way, as a transcription does. From its journal to its last item.
Procedure = Callable[[Journal | None], Waiting[Item]]
# A parsed request either needs the engine, or is its own answer.
Parsed = Future[ItemWriter | Procedure | Item]


class Started(NamedTuple):
    writer: ItemWriter
    generation: serving.Generation


class Preparer:
    def __init__(
        self,
        generator: serving.Generator,
        options: Options,
        adapters: LoraManager | None = None,
        image_encoder: "ImageEncoder | None" = None,
    ) -> None:
        self.generator, self._adapters, self._image_encoder = generator, adapters, image_encoder
        # Each kind of work has its own threads, so that a slow image or sound holds up no text.
        self.parsers = TimedExecutor(options.predict_timeout, "option.predict_timeout", overtakes_slow_work=True)
        self._loaders, self.encoders = (
            TimedExecutor(options.predict_timeout, "option.predict_timeout") for _ in range(2)
        )
        self._compilers = TimedExecutor(options.grammar_timeout, "option.grammar_timeout")

    def fail_overdue(self) -> None:
        for threads in (self.parsers, self._loaders, self.encoders, self._compilers):
            threads.fail_overdue()

    def prepare(self, parsed: Parsed, journal: Journal | None) -> Waiting[Started | Item]:
        """`parsed` is done. `journal` is what the request has delivered elsewhere, if the frontend keeps one."""
        writer = None
        try:
            if isinstance(writer := parsed.result(), dict):
                return writer
            return (yield from (self._start(writer, journal) if isinstance(writer, ItemWriter) else writer(journal)))
        except Exception as error:
            # For a typed request, bad input is 400 and begins with its field. LMI's is 424.
            if isinstance(writer, ItemWriter) and writer.is_typed:
                return failed_item(explain(error), 400 if isinstance(error, InvalidRequest) else 424)
            return failed_item(explain(error) if callable(writer) else describe_parse_error(error))

    def _start(self, writer: ItemWriter, journal: Journal | None) -> Waiting[Started | Item]:
        resume = ResumeState(journal.memo if journal else b"")
        if journal:
            writer.keep_journal(resume)
        request, variant = writer.request, self.generator.variant
        if (name := request.adapter) and self._adapters:
            # A request goes on only with the weights that it began with.
            adapter, began_with = self._adapters.registered.get(name), resume.notes.get("adapter")
            if began_with and not (adapter and adapter.digest == began_with):
                problem = f"The request's worker was lost, and the adapter {name!r} has changed since it began"
                return failed_item(problem, 503)
            resume.notes["adapter"] = (adapter := self._adapters.find(name)).digest
            variant = adapter.kept or (yield from on_thread(self._loaders, partial(self._adapters.variant_of, adapter)))
        constraint: Matcher | None = None
        if grammar := request.grammar:
            try:
                compiling = partial(variant.grammars.compile, grammar, request.sequences)
                constraint = yield from on_thread(self._compilers, compiling)
            except TimeoutError as error:
                raise InvalidRequest(grammar.field, f"cannot be compiled: {error}") from None
        images: tuple[ImageEmbeddings, ...] = ()
        if request.images:
            if not self._image_encoder:
                raise InvalidRequest(request.images[0].field, "this model takes no images")
            encode = partial(self._image_encoder.encode, request, self.generator.engine.limits)
            writer.request, images = yield from on_thread(self.encoders, encode)

        request, source = writer.request, None
        if isinstance(runner := self.generator.engine.runner, EncoderDecoderRunner):
            if request.score_prompt:
                raise InvalidRequest("prompt", "an encoder-decoder model gives no logprobs for it")
            self.generator.engine.limits.room_after("prompt", request.prompt_ids)
            source = yield from on_thread(self.encoders, partial(runner.encode_text, request.prompt_ids))
            request = request.model_copy(update={"prompt_ids": self.generator.decoder_prompt})

        delivered = journal.read_events() if journal else []
        generation = self.generator.start(request, constraint, delivered, variant, images, source)
        # A formatter's state follows from the tokens that it has seen. The client already has this output.
        if delivered and "error" in (item := writer.write(delivered)):
            self.generator.cancel(generation)
            return item
        return Started(writer, generation)


def on_thread(threads: TimedExecutor, work: Callable[[], Result]) -> Waiting[Result]:
    yield (future := threads.submit(work))
    return future.result()


def already_parsed(writer: ItemWriter | Procedure) -> Parsed:
    parsed: Parsed = Future()
    parsed.set_result(writer)
    return parsed
