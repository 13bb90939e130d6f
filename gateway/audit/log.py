"""The audit log as a process writes it. Use it from one thread."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from gateway.audit.chain import Record, decode, encode, folder_in
from gateway.audit.copying import Copier
from gateway.audit.succession import Succession
from gateway.audit.upkeep import Upkeep
from gateway.audit.writer import ChainWriter
from gateway.background import Background
from gateway.config.audit import Keeping
from gateway.errors import OperatorError
from gateway.store.database import Database, StoreError
from gateway.store.secret import Secret

Observer = Callable[[Record, bytes], object]
INTERVAL = 1.0
UPKEEP_INTERVAL = 60.0
BACKLOG_BYTES = 8 * 2**20
# How long standard output may go unread before the log says so, and how long a shutdown waits for it.
STALL = 10.0
LAST_COPY = 2.0

logger = logging.getLogger(__name__)


class AuditError(OperatorError):
    """A record could not be written, so what it describes must not happen."""


class Batch(Struct):
    """Records that wait for the next `flush`, which comes before any later record is written."""

    records: list[Record]
    notes: list[Record]  # those of them that tell what has already happened
    failure: str | None = "An audit record could not be written."  # None once they have been


class AuditLog:
    def __init__(self, state: Path, secret: Secret, database: Database) -> None:
        self._folder = folder_in(state)
        self._keeping = Keeping()
        self._backlog: deque[tuple[bytes, bytes]] = deque()
        self._backlog_bytes = self._dropped = self._refused = 0
        self._trouble = ""  # why the last write failed, until there is room again
        self._observers: list[Observer] = []
        self.batch = Batch([], [])
        self._copier: Copier | None = None
        self._is_stalled = False
        self._upkeep, self._kept_up = Upkeep(state, secret, database, self.note), 0.0
        self._complaints: dict[object, str] = {}
        try:
            self._chains = Succession(state, secret, database)
        except OSError as error:
            raise self._failure(error) from error

    @property
    def is_writable(self) -> bool:
        return not self._trouble

    def adopt(self, keeping: Keeping) -> None:
        if keeping.stdout and not self._copier:
            self._copier = Copier(self._chains.current)
        elif self._copier and not keeping.stdout:
            self._copier.finish(0)
            self._copier = None
        self._keeping = keeping

    def observe(self, observer: Observer) -> None:
        """The observer gets each record once it is written, and its line. It must not block, write or change either."""
        self._observers.append(observer)

    def write(self, record: Record) -> None:
        """Hand the record to the operating system, or raise."""
        self.flush()
        if failure := self._write([record], notes=[]):
            raise AuditError(failure)

    def note(self, record: Record) -> None:
        """Record what has already happened: now if possible, otherwise once writing works again."""
        self.flush()
        self._write([record], notes=[record])

    def flush(self) -> None:
        if (batch := self.batch).records:
            self.batch = Batch([], [])
            batch.failure = self._write(batch.records, batch.notes)

    def _write(self, records: list[Record], notes: list[Record]) -> str | None:
        """Write all, or none and say why. Those that are `notes` are then kept for later."""
        try:
            if self._trouble:
                self._catch_up()
            lines = self._chains.current.append(_now(), map(encode, records))
        except OSError as error:
            self._refused += len(records) - len(notes)
            self._trouble = _reason(error)
            for encoded in map(encode, notes):
                if self._backlog_bytes + len(encoded) > BACKLOG_BYTES:
                    self._dropped += 1
                else:
                    self._backlog.append((_now(), encoded))
                    self._backlog_bytes += len(encoded)
            return str(self._failure(error))
        self._tell(records, lines)
        return None

    async def sync(self) -> None:
        """Return once what has been written is on disk, in a file that is still in its place."""
        if fault := self._chains.current.fault():
            raise self._failure(fault)
        try:
            await self._chains.sync()
        except OSError as error:
            raise self._failure(error) from error

    async def run(self) -> None:
        """Keep the log synced, checkpointed, rotated and tidy, until cancelled or closed."""
        # Each job goes at its own pace, so that a database that hangs does not hold up syncing.
        background, running = Background(), dict[object, asyncio.Task[None]]()
        try:
            while True:
                await asyncio.sleep(INTERVAL)
                if self._chains.is_closed:
                    return
                await self._attempt(self._tend_file, "write")
                for job, verb in ((self._tend_checkpoints, "checkpoint"), (self._tend_old_files, "tidy")):
                    if job not in running or running[job].done():
                        running[job] = background.start(self._attempt(job, verb))
        finally:
            self._upkeep.stopping.set()
            await background.stop()

    def close(self) -> None:
        """Write, sync and checkpoint what is left. Raises if a record may be lost."""
        if self._chains.is_closed:
            return
        self._chains.stop()
        try:
            try:
                old = self._chains.current
                if fault := old.fault():
                    self._chains.replace()
                    self._begin("audit.restarted", old, reason=fault)
                self.flush()
                if self._trouble:
                    self._catch_up()
                if self._copier:
                    self._copier.finish(LAST_COPY)
                    self._give_up_copy("the gateway stopped before they were read")
            finally:
                self._chains.close()
        except OSError as error:
            raise self._failure(error) from error

    async def _attempt(self, job: Callable[[], Awaitable[None]], verb: str) -> None:
        try:
            await job()
            self._complaints.pop(job, None)
        except (OSError, StoreError) as error:
            if self._complaints.get(job) != str(error):
                self._complaints[job] = str(error)
                logger.error("%s", self._failure(error, verb))

    async def _tend_file(self) -> None:
        chains = self._chains
        try:
            if chains.current.fault():
                # Its checkpoint can follow later: a database that is away must not stop the log.
                await chains.prepare()
                if fault := (old := chains.current).fault():
                    closing = chains.advance()
                    logger.warning("The audit log moves from %s to %s: %s.", old.path, chains.current.path.name, fault)
                    self._begin("audit.restarted", old, reason=fault)
                    await closing
            if self._trouble:
                self._catch_up()
            elif chains.current.seems_full:
                self._expect_room()
            self._watch_copy()
        finally:
            if chains.current.reached != chains.current.synced:
                await chains.sync()

    async def _tend_checkpoints(self) -> None:
        chains = self._chains
        if self.is_writable and chains.is_due(self._keeping.rotate_at):
            # A chain has a checkpoint before it has a record, so that records without one are suspect.
            await chains.prepare()
            old = chains.current
            await chains.checkpoint()
            if chains.current is old and chains.is_prepared and self.is_writable and not old.fault():
                closing = chains.advance()
                self._begin("audit.rotated", old)
                await closing
        await chains.checkpoint()

    async def _tend_old_files(self) -> None:
        keeping = self._keeping
        if time.monotonic() >= self._kept_up + min(UPKEEP_INTERVAL, keeping.compress_after, keeping.delete_after):
            self._kept_up = time.monotonic()
            try:
                await self._upkeep.delete(keeping, time.time())
            finally:
                await self._upkeep.compress(keeping, time.time())

    def _begin(self, event: str, old: ChainWriter, **more: str) -> None:
        if self._copier:
            self._copier.add(self._chains.current)
        # Ahead of the batch: only a file's first record ties it to the one before.
        link = [{"event": event, "previous": old.path.name, "count": old.reached.head.seq, **more}]
        self._write(link, notes=link)

    def _expect_room(self) -> None:
        """Readiness should fail before a call has to."""
        try:
            self._chains.current.check_room()
        except OSError as error:
            self._trouble = _reason(error)
            raise

    def _catch_up(self) -> None:
        chain = self._chains.current
        # A short record might still fit, but its call's outcome would not.
        chain.check_room()
        while self._backlog:
            then, encoded = self._backlog[0]
            lines = chain.append(then, [encoded])
            self._backlog_bytes -= len(self._backlog.popleft()[1])
            self._tell([decode(lines[0]) or {}], lines)
        record = {"event": "audit.resumed", "reason": self._trouble, "refused": self._refused, "lost": self._dropped}
        self._tell([record], chain.append(_now(), [encode(record)]))
        self._trouble, self._refused, self._dropped = "", 0, 0
        logger.warning("The audit log can be written again.")

    def _watch_copy(self) -> None:
        if self._copier and self._copier.is_broken:
            self._give_up_copy("standard output was closed")
            self._copier.release()
            self._copier = None
        was_stalled, self._is_stalled = self._is_stalled, bool(self._copier and self._copier.stalled_for > STALL)
        if self._copier and self._is_stalled and not was_stalled:
            # Not in the process log, which may go to the same reader and would then block.
            self.note({"event": "audit.copy_stalled", **self._copier.backlog()})

    def _give_up_copy(self, reason: str) -> None:
        if self._copier and (backlog := self._copier.backlog()):
            self.note({"event": "audit.copy_ended", **backlog, "reason": reason})
            logger.error("Audit records from %s:%d on were not copied: %s.", backlog["file"], backlog["line"], reason)

    def _tell(self, records: Sequence[Record], lines: list[bytes]) -> None:
        for observer in self._observers:
            for record, line in zip(records, lines, strict=True):
                try:
                    observer(record, line)
                except Exception as error:
                    # The record stands, so what it describes must go ahead.
                    if self._complaints.get(observer) != repr(error):
                        self._complaints[observer] = repr(error)
                        logger.exception("An audit record could not be passed on.")

    def _failure(self, cause: Exception | str, verb: str = "write") -> AuditError:
        return AuditError(f"Cannot {verb} the audit log in {self._folder}: {_reason(cause)}.")


def _reason(cause: Exception | str) -> str:
    return str(getattr(cause, "strerror", None) or cause).rstrip(".")


def _now() -> bytes:
    second, microsecond = divmod(time.time_ns() // 1000, 1_000_000)
    return _time_format(second) % microsecond


@lru_cache(1)
def _time_format(second: int) -> bytes:
    return time.strftime("%Y-%m-%dT%H:%M:%S.%%06dZ", time.gmtime(second)).encode()
