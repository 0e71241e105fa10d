"""Tasks that nobody awaits. The event loop holds them only weakly."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class BackgroundTasks(set[asyncio.Task[None]]):
    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self.add(task := asyncio.create_task(work))
        task.add_done_callback(self.discard)
