"""The records of a crowd of calls go to the operating system together, since a write costs more than a record."""

from gateway.audit.chain import Record
from gateway.audit.log import AuditError, AuditLog
from gateway.crowd import crowd


async def write(log: AuditLog, record: Record) -> None:
    """As the log's `write`. Even if this is cancelled, it writes the record or raises AuditError."""
    batch = log.batch
    batch.records.append(record)
    try:
        await crowd.regroup()
    finally:
        # The first to go on writes for all.
        if batch is log.batch:
            log.flush()
        if batch.failure:
            raise AuditError(batch.failure)


def note(log: AuditLog, record: Record) -> None:
    """As the log's `note`, but in a crowd it waits with the responses, and is written before them."""
    batch = log.batch
    batch.records.append(record)
    batch.notes.append(record)
    if not crowd.is_dense:
        log.flush()
    elif len(batch.notes) == 1:
        crowd.afterwards(log.flush)
