"""Wakes a response when its jobs have news."""

import asyncio
from collections import deque

# Writing to hundreds of clients takes longer than a fast worker's step. So they are woken in turns, with the
# worker's replies read in between, and a client that is several steps behind gets them in one write.
_WAKES_PER_TURN = 16

_due: deque[asyncio.Future[None]] = deque()


class Wakeup:
    """An event with one waiter, which resets itself."""

    def __init__(self) -> None:
        self._waiter: asyncio.Future[None] | None = None
        self._is_set = False
        self.was_set = False  # ever

    def set(self) -> None:
        self.was_set = True
        self.wake()

    def wake(self) -> None:
        """With no news."""
        if self._waiter and not self._is_set:
            if not _due:
                self._waiter.get_loop().call_soon(_wake_some)
            _due.append(self._waiter)
        self._is_set = True

    async def wait(self) -> None:
        if not self._is_set:
            self._waiter = asyncio.Future()
            await self._waiter
        self._waiter, self._is_set = None, False


def _wake_some() -> None:
    for _ in range(min(len(_due), _WAKES_PER_TURN)):
        if not (waiter := _due.popleft()).done():
            waiter.set_result(None)
    if _due:
        _due[0].get_loop().call_soon(_wake_some)
