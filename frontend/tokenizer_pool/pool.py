"""Hand each call to an idle worker, replace a worker that is lost, and say when that does not help."""

import asyncio
import contextlib
import copy
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from frontend.failures import Failure, ServiceUnavailable
from frontend.tokenizer_pool.tokenizer_set import AdapterTokenizer, Result, TokenizerSet, Work
from frontend.tokenizer_pool.workers import ProcessTokenizer, ThreadTokenizer, TokenizerLost, TokenizerWorker
from protocol.config.settings import Options
from protocol.errors import InvalidRequest
from protocol.system.resources import cpu_budget, release_freed_memory
from protocol.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

MakeWorker = Callable[[TokenizerSet, Options], TokenizerWorker]

_INLINE_CHARACTERS = 512  # a text this short takes less time to encode than to hand to a thread
_SECONDS_BETWEEN_PROBES = 1
_PROBE = partial(Tokenizer.encode, text="ping")


class TokenizerPool:
    def __init__(
        self, definition: bytes, max_input_len: int, options: Options, on_ray: MakeWorker | None = None
    ) -> None:
        self.pool_size = options.tokenizer_pool_size or cpu_budget()
        self.max_input_len = max_input_len
        self._adapter: AdapterTokenizer | None = None
        self._tokenizers = TokenizerSet(definition, options.max_rolling_batch_size)
        release_freed_memory()
        self.special_ids = self._tokenizers.base.special_ids
        self._workers = _make_workers(self._tokenizers, self.pool_size, options, on_ray)
        self._inline = ThreadTokenizer(self._tokenizers) if options.tokenizer_pool_type == "thread" else None
        # A thread for each worker: none waits for one, and a cancelled call holds its worker until the work is done.
        self._threads = ThreadPoolExecutor(self.pool_size, "tokenizer")
        self._idle: queue.SimpleQueue[TokenizerWorker] = queue.SimpleQueue()
        self._broken: dict[
            TokenizerWorker, TokenizerLost
        ] = {}  # those that were lost twice in a row, with the first cause
        self._closed = threading.Event()
        for worker in self._workers:
            self._idle.put(worker)
        if not self._inline:
            self._probe_each()  # so that no request waits for a process to start

    @property
    def failure(self) -> str:
        """Empty while the pool is healthy."""
        return next(map(_describe, list(self._broken.values())), "")

    def check_health(self) -> None:
        if failure := self.failure:
            raise Failure(failure)

    def ping(self) -> bool:
        return not any(probe.exception() for probe in self._probe_each())

    async def bound_to(self, adapter: AdapterTokenizer) -> "TokenizerPool":
        """The same workers, with the adapter's tokenizer and length limit for every call."""
        bound = copy.copy(self)
        bound._adapter, bound.max_input_len = adapter, adapter.max_input_len or self.max_input_len
        bound.special_ids = (await asyncio.to_thread(self._tokenizers.of, adapter)).special_ids
        return bound

    def encode(self, prompt: str, add_special_tokens: bool = True, field: str | None = None) -> list[int]:
        """With the name of a `field`, a prompt past the maximum is refused. A caller that truncates gives none."""
        return self._submit(partial(_encode, prompt, add_special_tokens, field, self.max_input_len)).result()

    async def encode_async(self, prompt: str, add_special_tokens: bool = True, field: str | None = None) -> list[int]:
        return await self.run(len(prompt), partial(_encode, prompt, add_special_tokens, field, self.max_input_len))

    async def decode_async(self, ids: list[int]) -> str:
        return await self.run(len(ids), partial(Tokenizer.decode_long, ids=ids))

    async def run(self, characters: int | None, work: Work[Result]) -> Result:
        """`characters` is how much text the work covers, or None if that says nothing of its time."""
        if self._inline and not self._adapter and characters is not None and characters <= _INLINE_CHARACTERS:
            with contextlib.suppress(TokenizerLost):
                return self._inline.call(work, None)
        return await asyncio.wrap_future(self._submit(work))

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(wait=False)
        for worker in self._workers:
            worker.close()

    def _submit(self, work: Work[Result]) -> Future[Result]:
        try:
            return self._threads.submit(self._call_idle_worker, work)
        except RuntimeError:
            raise ServiceUnavailable("The model was stopped") from None

    def _call_idle_worker(self, work: Work[Result]) -> Result:
        worker = self._idle.get()
        try:
            result = self._call_twice(worker, work)
            self._broken.pop(worker, None)
            return result
        finally:
            self._idle.put(worker)

    def _call_twice(self, worker: TokenizerWorker, work: Work[Result]) -> Result:
        try:
            return worker.call(work, self._adapter)
        except TokenizerLost as lost:
            if self._closed.is_set():
                raise ServiceUnavailable("The model was stopped") from None
            logger.warning("A tokenizer is replaced, since %s", cause := lost)
        try:
            return worker.call(work, self._adapter)
        except TokenizerLost:
            if self._broken.setdefault(worker, cause) is cause:
                threading.Thread(target=self._probe_while_broken, args=[worker], daemon=True).start()
            raise Failure(_describe(cause)) from cause

    def _probe_each(self) -> list[Future[list[int]]]:
        """Workers take turns, so each of them gets one unless it is busy."""
        return [self._submit(_PROBE) for _ in self._workers]

    def _probe_while_broken(self, worker: TokenizerWorker) -> None:
        """A load balancer sends nothing to an unhealthy server, so no request would come to prove it well."""
        with contextlib.suppress(ServiceUnavailable):
            while not self._closed.wait(_SECONDS_BETWEEN_PROBES) and worker in self._broken:
                self.ping()


def _describe(cause: TokenizerLost) -> str:
    return f"The tokenizer failed twice in a row: {cause}"


def _make_workers(
    tokenizers: TokenizerSet, count: int, options: Options, on_ray: MakeWorker | None
) -> list[TokenizerWorker]:
    if options.tokenizer_pool_type == "thread":
        return [ThreadTokenizer(tokenizers) for _ in range(count)]
    if options.tokenizer_pool_type == "ray" and on_ray:
        return [on_ray(tokenizers, options) for _ in range(count)]
    if options.tokenizer_pool_type == "ray":
        logger.warning("option.tokenizer_pool_type=ray needs --ray, so the tokenizers run in local processes")
    return [ProcessTokenizer(tokenizers, options.predict_timeout) for _ in range(count)]


def _encode(prompt: str, adds_special: bool, field: str | None, limit: int, tokenizer: Tokenizer) -> list[int]:
    ids = tokenizer.encode(prompt, adds_special)
    if field and len(ids) > limit:
        raise InvalidRequest(field, f"has {len(ids)} tokens; the limit is {limit}", "context_length_exceeded")
    return ids
