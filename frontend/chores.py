"""Tasks that nobody awaits. The event loop holds them only weakly."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class Chores(set[asyncio.Task[None]]):
    def start(self, chore: Coroutine[Any, Any, None]) -> None:
        self.add(task := asyncio.create_task(chore))
        task.add_done_callback(self.discard)
