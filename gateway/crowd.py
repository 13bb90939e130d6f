"""Under load, calls take each stage together, so that its code is still in the processor's caches for the next one.

A call's whole road does not fit there. The stages and their order are the same with or without a crowd.
"""

import asyncio
import time
import types
from collections import deque
from collections.abc import Callable, Generator

# So many requests that begin with none ending between them are a crowd. For fewer, waiting costs more than it saves.
SMALLEST = 8
# A group sets out after this many turns of the event loop, or seconds. An idle turn takes microseconds.
MOST_TURNS, LONGEST_WAIT = 12, 0.01
# Each stage of a request this long takes many milliseconds. It then pauses for long enough that a small call gets by.
LARGE_BYTES, PAUSE = 4 * 1024 * 1024, 0.002


class Crowd:
    def __init__(self) -> None:
        self.is_dense, self._in_a_row = False, 0
        self._large: set[object] = set()  # tasks
        self._chores: deque[Callable[[], None]] = deque()
        self._gathered: list[asyncio.Future[None]] = []

    def enter(self) -> None:
        self._in_a_row += 1
        if self._in_a_row >= SMALLEST:
            self.is_dense = True

    def leave(self) -> None:
        self._in_a_row = 0

    def thin(self) -> None:
        """Called now and then. A crowd that is still there forms again at once."""
        # Or a request could pass those that are setting out, and a cancellation overtake its call.
        self.is_dense = bool(self._gathered)

    async def gather(self, size: int) -> None:
        """Wait for those who arrive while the group ahead passes."""
        if size > LARGE_BYTES and (task := asyncio.current_task()):
            self._large.add(task)
            task.add_done_callback(self._large.discard)
        if self.is_dense:
            if not self._gathered:
                asyncio.get_running_loop().call_soon(self._count_down, MOST_TURNS, time.monotonic() + LONGEST_WAIT)
            departure: asyncio.Future[None] = asyncio.Future()
            self._gathered.append(departure)
            await departure

    def _count_down(self, turns: int, deadline: float) -> None:
        if turns > 1 and time.monotonic() < deadline:
            asyncio.get_running_loop().call_soon(self._count_down, turns - 1, deadline)
            return
        group, self._gathered = self._gathered, []
        for departure in group:
            if not departure.done():
                departure.set_result(None)

    def afterwards(self, chore: Callable[[], None]) -> None:
        """Do this by the event loop's next turn, in order with what the others leave for then."""
        if not self._chores:
            asyncio.get_running_loop().call_soon(self.do_chores)
        self._chores.append(chore)

    def do_chores(self) -> None:
        try:
            while self._chores:
                self._chores.popleft()()
        finally:
            if self._chores:
                asyncio.get_running_loop().call_soon(self.do_chores)

    @types.coroutine
    def regroup(self) -> Generator[None]:
        """Let the others get this far. As at any await, the policy may change and the call may be cancelled."""
        if self._large and asyncio.current_task() in self._large:
            yield from asyncio.sleep(PAUSE).__await__()
        elif self.is_dense:
            yield


# One for the process, like the event loop whose turns it takes.
crowd = Crowd()
