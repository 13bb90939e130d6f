"""Labels: marks that a caller carries for a time after using something, on every connection and replica."""

import time
from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, select

from gateway.audit.log import AuditLog
from gateway.background import Background
from gateway.protocol.jsonrpc import Json
from gateway.rules.matcher import Rule
from gateway.store.batches import Batches
from gateway.store.database import Database, StoreError
from gateway.store.tables import labels

# A label is written for this much longer than it must last, so a run of calls costs one write a second.
SLACK = 1.0
MOST_REMEMBERED = 10_000
_TOPIC = "labels"
_OF_CALLERS = select(labels.c.caller, labels.c.label, labels.c.until).where(labels.c.caller.in_(bindparam("callers")))


class Labels:
    def __init__(self, database: Database, audit: AuditLog) -> None:
        self._database, self._audit = database, audit
        self._known: dict[str, dict[str, float]] = {}  # by caller and label: when it ends
        self._readings, self.background = Batches(database, self._read), Background()
        database.subscribe(_TOPIC, lambda _: self._known.clear())

    async def of(self, caller: str) -> tuple[str, ...]:
        # A signal from another replica could arrive after the result that it warns of.
        known = None if self._database.is_shared else self._known.get(caller)
        if known is None:
            known = await self._readings.ask(caller)
        now = time.time()
        return tuple(label for label, until in known.items() if until > now)

    def _read(self, callers: Sequence[str], db: Connection) -> Sequence[dict[str, float]]:
        """Remembered on the store's one thread, so that an older reading never replaces a newer."""
        if len(self._known) >= MOST_REMEMBERED:
            self._known.clear()
        found: dict[str, dict[str, float]] = {caller: {} for caller in callers}
        for caller, label, until in db.execute(_OF_CALLERS, {"callers": list(found)}):
            found[caller][label] = until
        self._known.update(found)
        return [found[caller] for caller in callers]

    async def mark(self, subject: Json, rules: Sequence[Rule]) -> None:
        """Returns once the labels are stored. `subject` names the call, as its audit records do."""
        caller, now = subject["caller"], time.time()
        if all(self._known.get(caller, {}).get(rule.id, 0) >= now + rule.lasts for rule in rules):
            return

        def work(db: Connection) -> list[str]:
            [before] = self._read([caller], db)
            for rule in rules:
                if before.get(rule.id, 0) < now + rule.lasts:
                    # What is remembered must never run ahead of what has been committed.
                    self._known.pop(caller, None)
                    row = {"until": time.time() + rule.lasts + min(SLACK, rule.lasts / 10), "cause": subject}
                    if rule.id in before:
                        db.execute(labels.update().filter_by(caller=caller, label=rule.id).values(row))
                    else:
                        db.execute(labels.insert().values(caller=caller, label=rule.id, **row))
            return [rule.id for rule in rules if before.get(rule.id, 0) <= now]

        async def store() -> None:
            for label in await self._database.run(work):
                self._audit.note({"event": "label.added", **subject, "label": label})

        # The label is stored even if its call is cancelled, so it must then be recorded too.
        await self.background.see_through(store, StoreError)

    async def list(self) -> list[Json]:
        """Each has `caller`, `label`, `until` in seconds, and the `call_id`, `server` and `name` of its cause."""
        query = select(labels).where(labels.c.until > time.time()).order_by(labels.c.caller, labels.c.label)
        rows = await self._database.run(lambda db: db.execute(query).all())
        return [row.cause | {"caller": row.caller, "label": row.label, "until": row.until} for row in rows]

    async def clear(self, caller: str, label: str, by: str) -> bool:
        """False if the caller does not carry it."""

        def work(db: Connection) -> bool:
            self._known.pop(caller, None)
            self._database.signal(db, _TOPIC)
            this = labels.delete().filter_by(caller=caller, label=label).where(labels.c.until > time.time())
            return db.execute(this).rowcount > 0

        if cleared := await self._database.run(work):
            self._audit.note({"event": "label.cleared", "caller": caller, "label": label, "by": by})
        return cleared

    async def tidy(self) -> None:
        await self._database.run(lambda db: db.execute(labels.delete().where(labels.c.until < time.time())))
