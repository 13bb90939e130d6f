"""Transactions on approvals, and telling the log, listeners and feeds what each one did."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial

from sqlalchemy import Connection

from gateway.approval.ledger import CHANGED, MOVED, Event, Ledger
from gateway.audit.log import AuditLog
from gateway.audit.redaction import Redactor
from gateway.background import Background
from gateway.config.policy import InForce
from gateway.store.database import Database, StoreError
from gateway.store.secret import Sealer, Secret

RETRY_AFTER = 2.0

log = logging.getLogger("gateway")


class Office:
    def __init__(
        self, in_force: InForce, database: Database, audit: AuditLog, redactor: Redactor, secret: Secret
    ) -> None:
        self.in_force, self._database, self.audit, self.redactor = in_force, database, audit, redactor
        self._sealer = Sealer(secret.key("held calls"))
        self._listeners: list[Callable[[Event], None]] = []
        self._watchers: set[Callable[[str | None], None]] = set()
        self._background, self._closing = Background(), asyncio.Event()
        for topic in (MOVED, CHANGED):
            database.subscribe(topic, self._show_watchers)

    def listen(self, listener: Callable[[Event], None]) -> None:
        """Hear each event once: after its commit, and only on the replica where it happened."""
        self._listeners.append(listener)

    @contextlib.contextmanager
    def watching(self, watcher: Callable[[str | None], None]) -> Iterator[None]:
        """Hear the ID of each call that changes on any replica, or None when any may have."""
        self._watchers.add(watcher)
        try:
            yield
        finally:
            self._watchers.discard(watcher)

    def _show_watchers(self, call_id: str | None) -> None:
        for watcher in self._watchers:
            watcher(call_id)

    async def transact[T](self, work: Callable[[Ledger], T]) -> T:
        """Run `work`, and then tell what it did, even if this is cancelled."""
        return await self._background.see_through(partial(self._attempt, work), StoreError)

    def _settle(self, work: Callable[[Ledger], object]) -> asyncio.Future[None]:
        """Store what has already happened. The result is the first try; if the store fails, more follow."""

        async def run() -> None:
            try:
                await self._attempt(work)
            except StoreError:
                self._background.start(self._retry(work))

        return asyncio.shield(self._background.start(run()))

    async def _retry(self, work: Callable[[Ledger], object]) -> None:
        is_last = False
        while not is_last:
            with contextlib.suppress(TimeoutError):
                is_last = await asyncio.wait_for(self._closing.wait(), RETRY_AFTER)
            with contextlib.suppress(StoreError):
                await self._attempt(work)
                return

    async def close(self) -> None:
        """What could not be stored so far gets one last try."""
        self._closing.set()
        await self._background.finish()

    async def _attempt[T](self, work: Callable[[Ledger], T]) -> T:
        def in_store(db: Connection) -> tuple[T, Ledger]:
            ledger = Ledger(self._database, db, self._sealer, self.in_force.policy)
            return work(ledger), ledger

        value, ledger = await self._database.run(in_store)
        if ledger.erased:
            self._database.forget_old_pages()
        for event in ledger.events:
            self._announce(event)
        for record in ledger.records:
            self.audit.note(record)
        return value

    def _announce(self, event: Event) -> None:
        if reason := event.details.get("reason"):
            event.details["reason"] = self.redactor.masker.scrub(reason)
        details = {key: value for key, value in event.details.items() if value}
        self.audit.note({"event": f"approval.{event.name}", **event.approval.subject, **details})
        for listener in self._listeners:
            try:
                listener(event)
            except Exception:
                # It is committed, so whoever did it must not be told that it failed.
                log.exception("Passing on an approval's event failed")
