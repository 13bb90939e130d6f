"""The records of a crowd of calls go to the operating system together, since a write costs more than a record."""

from functools import partial

from gateway.audit.chain import Record
from gateway.audit.log import AuditError, AuditLog
from gateway.crowd import crowd


class _Batch(list[Record]):
    failure: str | None = "The audit record was not written."


class Batches:
    def __init__(self, log: AuditLog) -> None:
        self._log = log
        self._open = _Batch()
        self._notes: list[Record] = []

    async def write(self, record: Record) -> None:
        """As the log's `write`. Even if this is cancelled, it writes the record or raises AuditError."""
        if not (batch := self._open):
            self._log.put_off(partial(self._write, batch))
        batch.append(record)
        try:
            await crowd.regroup()
        finally:
            # The first to go on writes for all.
            if batch is self._open:
                self._log.flush()
            if batch.failure:
                raise AuditError(batch.failure)

    def _write(self, batch: _Batch) -> None:
        self._open = _Batch()
        try:
            self._log.write(*batch)
            batch.failure = None
        except AuditError as error:
            batch.failure = str(error)

    def note(self, record: Record) -> None:
        """As the log's `note`, but in a crowd it waits for the event loop's next turn, as small responses do."""
        if not crowd.is_dense:
            return self._log.note(record)
        if not self._notes:
            self._log.put_off(self._write_notes)
            crowd.afterwards(self._log.flush)
        self._notes.append(record)

    def _write_notes(self) -> None:
        notes, self._notes = self._notes, []
        self._log.note(*notes)
