"""Hand each call to an idle member, replace a member that is lost, and say when that does not help."""

import asyncio
import contextlib
import copy
import logging
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from frontend.failures import Failure, Unavailable
from frontend.tokenizer_pool.members import Member, MemberLost, ProcessMember, ThreadMember
from frontend.tokenizer_pool.tokenizer_set import Adapter, Result, TokenizerSet, Work
from protocol.errors import InvalidRequest
from protocol.resources import cpu_budget
from protocol.settings import Options
from protocol.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_INLINE_CHARACTERS = 512  # a text this short takes less time to encode than to hand to a thread
_SECONDS_BETWEEN_PROBES = 1
_PROBE = partial(Tokenizer.encode, text="ping")


class TokenizerPool:
    def __init__(self, definition: bytes, max_input_len: int, options: Options, has_ray: bool = False) -> None:
        self.pool_size = options.tokenizer_pool_size or cpu_budget()
        self._max_input_len = max_input_len
        self._adapter: Adapter | None = None  # for calls that name none
        self._tokenizers = TokenizerSet(definition, options.max_rolling_batch_size)
        self.special_ids = self._tokenizers.base.special_ids
        self._members = _make_members(self._tokenizers, self.pool_size, options, has_ray)
        self._inline = ThreadMember(self._tokenizers) if options.tokenizer_pool_type == "thread" else None
        # A thread for each member: none waits for one, and a cancelled call holds its member until the work is done.
        self._threads = ThreadPoolExecutor(self.pool_size, "tokenizer")
        self._idle: queue.SimpleQueue[Member] = queue.SimpleQueue()
        self._broken: dict[Member, MemberLost] = {}  # those that were lost twice in a row, with the first cause
        self._closed = threading.Event()
        for member in self._members:
            self._idle.put(member)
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

    def get_max_input_len(self, adapter: Adapter | None = None) -> int:
        return (adapter and adapter.max_input_len) or self._max_input_len

    def get_lora_tokenizer(self, adapter: Adapter | None = None) -> Tokenizer:
        return self._tokenizers.of(adapter)

    async def get_lora_tokenizer_async(self, adapter: Adapter | None = None) -> Tokenizer:
        return await asyncio.to_thread(self.get_lora_tokenizer, adapter)

    async def bound_to(self, adapter: Adapter) -> "TokenizerPool":
        """The same members, with the adapter's tokenizer for every call."""
        bound = copy.copy(self)
        bound._adapter, bound.special_ids = adapter, (await self.get_lora_tokenizer_async(adapter)).special_ids
        return bound

    def encode(
        self, prompt: str, add_special_tokens: bool = True, adapter: Adapter | None = None, field: str | None = None
    ) -> list[int]:
        """With the name of a `field`, a prompt past the maximum is refused. A caller that truncates gives none."""
        return self._submit(self._encoding(prompt, add_special_tokens, adapter, field), adapter).result()

    async def encode_async(
        self, prompt: str, add_special_tokens: bool = True, adapter: Adapter | None = None, field: str | None = None
    ) -> list[int]:
        return await self.run(len(prompt), self._encoding(prompt, add_special_tokens, adapter, field), adapter)

    async def decode_async(self, ids: list[int]) -> str:
        return await self.run(len(ids), partial(Tokenizer.decode_long, ids=ids))

    async def run(self, characters: int | None, work: Work[Result], adapter: Adapter | None = None) -> Result:
        """`characters` is how much text the work covers, or None if that says nothing of its time."""
        if (
            self._inline
            and not (adapter or self._adapter)
            and characters is not None
            and characters <= _INLINE_CHARACTERS
        ):
            with contextlib.suppress(MemberLost):
                return self._inline.call(work, None)
        return await asyncio.wrap_future(self._submit(work, adapter))

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(wait=False)
        for member in self._members:
            member.close()

    def _encoding(self, prompt: str, adds_special: bool, adapter: Adapter | None, field: str | None) -> Work[list[int]]:
        return partial(_encode, prompt, adds_special, field, self.get_max_input_len(adapter))

    def _submit(self, work: Work[Result], adapter: Adapter | None = None) -> Future[Result]:
        try:
            return self._threads.submit(self._call_idle_member, work, adapter or self._adapter)
        except RuntimeError:
            raise Unavailable("The model was stopped") from None

    def _call_idle_member(self, work: Work[Result], adapter: Adapter | None) -> Result:
        member = self._idle.get()
        try:
            result = self._call_twice(member, work, adapter)
            self._broken.pop(member, None)
            return result
        finally:
            self._idle.put(member)

    def _call_twice(self, member: Member, work: Work[Result], adapter: Adapter | None) -> Result:
        try:
            return member.call(work, adapter)
        except MemberLost as lost:
            if self._closed.is_set():
                raise Unavailable("The model was stopped") from None
            logger.warning("A tokenizer is replaced, since %s", cause := lost)
        try:
            return member.call(work, adapter)
        except MemberLost:
            if self._broken.setdefault(member, cause) is cause:
                threading.Thread(target=self._probe_while_broken, args=[member], daemon=True).start()
            raise Failure(_describe(cause)) from cause

    def _probe_each(self) -> list[Future[list[int]]]:
        """Members take turns, so each of them gets one unless it is busy."""
        return [self._submit(_PROBE) for _ in self._members]

    def _probe_while_broken(self, member: Member) -> None:
        """A load balancer sends nothing to an unhealthy server, so no request would come to prove it well."""
        with contextlib.suppress(Unavailable):
            while not self._closed.wait(_SECONDS_BETWEEN_PROBES) and member in self._broken:
                self.ping()


def _describe(cause: MemberLost) -> str:
    return f"The tokenizer failed twice in a row: {cause}"


def _make_members(tokenizers: TokenizerSet, count: int, options: Options, has_ray: bool) -> list[Member]:
    if options.tokenizer_pool_type == "thread":
        return [ThreadMember(tokenizers) for _ in range(count)]
    if options.tokenizer_pool_type == "ray" and has_ray:
        from frontend.cluster.tokenizers import RayMember

        return [RayMember(tokenizers, options) for _ in range(count)]
    if options.tokenizer_pool_type == "ray":
        logger.warning("option.tokenizer_pool_type=ray needs --ray, so the tokenizers run in local processes")
    return [ProcessMember(tokenizers, options.predict_timeout) for _ in range(count)]


def _encode(prompt: str, adds_special: bool, field: str | None, limit: int, tokenizer: Tokenizer) -> list[int]:
    ids = tokenizer.encode(prompt, adds_special)
    if field and len(ids) > limit:
        raise InvalidRequest(field, f"has {len(ids)} tokens; the limit is {limit}", "context_length_exceeded")
    return ids
