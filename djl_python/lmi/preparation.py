"""All that a new request needs before the engine can take it. The slow parts run on threads, between steps."""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from djl_python.engine.sequence import Picture
from djl_python.errors import explain
from djl_python.input_parser import describe_parse_error
from djl_python.lmi.parsers import Parsers
from djl_python.lmi.replies import Memo, Replier, TypedReplier
from djl_python.rolling_batch.rolling_batch import Item, failed_item
from djl_python.text import generator as text
from djl_python.text.adapters import Adapter, Adapters
from djl_python.text.grammars import Matcher
from protocol.errors import InvalidRequest
from protocol.journal import Journal
from protocol.settings import Options

if TYPE_CHECKING:
    from djl_python.vision.viewer import Viewer

Result = TypeVar("Result")

# A parsed request either needs the engine, or is its own answer.
Parsed = Future[Replier | Item]
# It yields each future that it waits for, and is resumed once that is done.
Waiting = Generator[Future[Any], None, Result]


class _CannotResume(Exception):
    """Through no fault of the request's, which may be sent again."""


class Started(NamedTuple):
    replier: Replier
    generation: text.Generation


class Preparer:
    def __init__(
        self, generator: text.Generator, adapters: Adapters, viewer: "Viewer | None", options: Options
    ) -> None:
        self._generator, self._adapters, self._viewer = generator, adapters, viewer
        # Each kind of work has its own threads, so that a slow image holds up no text.
        self.parsers = Parsers(options.predict_timeout, "option.predict_timeout", overtakes_slow_work=True)
        self._loaders, self._viewers = (Parsers(options.predict_timeout, "option.predict_timeout") for _ in range(2))
        self._compilers = Parsers(options.grammar_timeout, "option.grammar_timeout")

    def fail_overdue(self) -> None:
        for threads in (self.parsers, self._loaders, self._viewers, self._compilers):
            threads.fail_overdue()

    def prepare(self, parsed: Parsed, journal: Journal | None) -> Waiting[Started | Item]:
        """`parsed` is done. `journal` is what the request has delivered elsewhere, if the frontend keeps one."""
        replier = None
        try:
            if isinstance(replier := parsed.result(), dict):
                return replier
            return (yield from self._start(replier, journal))
        except _CannotResume as error:
            return failed_item(str(error), 503)
        except Exception as error:
            # For a typed request, bad input is 400 and begins with its field. LMI's is 424.
            if isinstance(replier, TypedReplier):
                return failed_item(explain(error), 400 if isinstance(error, InvalidRequest) else 424)
            return failed_item(describe_parse_error(error))

    def _start(self, replier: Replier, journal: Journal | None) -> Waiting[Started | Item]:
        memo = Memo(journal.memo if journal else b"")
        if journal:
            replier.keep_journal(memo)
        request, voice = replier.request, self._generator.voice
        if request.adapter:
            adapter = self._find_adapter(request.adapter, memo)
            voice = adapter.kept or (yield from _on(self._loaders, partial(self._adapters.voice_of, adapter)))
        constraint: Matcher | None = None
        if grammar := request.grammar:
            try:
                constraint = yield from _on(
                    self._compilers, partial(voice.grammars.compile, grammar, request.sequences)
                )
            except TimeoutError as error:
                raise InvalidRequest(grammar.field, f"cannot be compiled: {error}") from None
        pictures: tuple[Picture, ...] = ()
        if request.images:
            if not self._viewer:
                raise InvalidRequest(request.images[0].field, "this model takes no images")
            look = partial(self._viewer.look, request, self._generator.engine.limits)
            replier.request, pictures = yield from _on(self._viewers, look)

        delivered = journal.read_events() if journal else []
        generation = self._generator.start(replier.request, constraint, delivered, voice, pictures)
        # A formatter's state follows from the tokens that it has seen. The client already has this output.
        if delivered and "error" in (item := replier.render(delivered)):
            self._generator.cancel(generation)
            return item
        return Started(replier, generation)

    def _find_adapter(self, name: str, memo: Memo) -> Adapter:
        """A request goes on only with the weights that it began with."""
        adapter, began_with = self._adapters.registered.get(name), memo.notes.get("adapter")
        if began_with and not (adapter and adapter.digest == began_with):
            raise _CannotResume(f"The request's worker was lost, and the adapter {name!r} has changed since it began")
        memo.notes["adapter"] = (adapter := self._adapters.find(name)).digest
        return adapter


def _on(threads: Parsers, work: Callable[[], Result]) -> Waiting[Result]:
    yield (future := threads.submit(work))
    return future.result()
