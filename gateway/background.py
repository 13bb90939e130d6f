"""Tasks that nobody awaits: kept alive, logged when they fail, and stopped together."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

log = logging.getLogger("gateway")


async def first_of(*futures: asyncio.Future[Any], timeout: float | None = None) -> None:
    """Wait until one is done. None is cancelled, even if the waiter is."""
    await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


class Background:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    async def see_through[T](self, work: Callable[[], Awaitable[T]], expected: type[Exception]) -> T:
        """Await work that goes on if the waiter is cancelled. An `expected` error is for the waiter alone."""

        async def attempt() -> T | Exception:
            try:
                return await work()
            except expected as error:
                return error

        if isinstance(outcome := await asyncio.shield(self.start(attempt())), Exception):
            raise outcome
        return outcome

    async def finish(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.finish()

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A background task failed", exc_info=error)
