"""Compresses and deletes the files that nobody writes any more. Replicas that share a folder all may, at once."""

import asyncio
import fcntl
import gzip
import logging
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path

from gateway.audit import checkpoints, files, verification
from gateway.audit.chain import SUFFIX, Checkpoint, Record, folder_in
from gateway.config.audit import Keeping
from gateway.disk import sync_folder
from gateway.store.database import Database
from gateway.store.secret import Secret

_DRAFT = ".part"

logger = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, state: Path, secret: Secret, database: Database, note: Callable[[Record], None]) -> None:
        self._folder, self._secret, self._database, self._note = folder_in(state), secret, database, note
        self._spared: set[files.Span] = set()
        self._shut: set[Path] = set()
        self.stopping = threading.Event()

    async def delete(self, keeping: Keeping, now: float) -> None:
        for span, path in await asyncio.to_thread(self._older_than, now - keeping.delete_after):
            if span not in self._spared:
                with _claim(path) as is_ours:
                    if is_ours:
                        await self._delete(span, path, now - keeping.delete_after)

    async def compress(self, keeping: Keeping, now: float) -> None:
        for span, path in await asyncio.to_thread(self._older_than, now - keeping.compress_after, SUFFIX):
            if span.end and span not in self._spared:
                await asyncio.to_thread(self._compress, span, path)

    def _older_than(self, moment: float, ending: str = "") -> list[tuple[files.Span, Path]]:
        if moment < 0:
            return []
        paths = {chain: path for chain, path in files.listing(self._folder).items() if path.name.endswith(ending)}
        spans = filter(
            None, (files.span_of(self._folder, chain) for chain in sorted(paths) if self._opens(paths[chain]))
        )
        return [(span, paths[span.chain]) for span in spans if _last_written(span, paths[span.chain]) < moment]

    def _opens(self, path: Path) -> bool:
        """One file that was restored with the wrong owner must not keep all the others from being tidied."""
        try:
            path.open("r+b").close()
        except OSError as error:
            if path not in self._shut and not isinstance(error, FileNotFoundError):
                self._shut.add(path)
                logger.warning("%s is neither compressed nor deleted: %s.", path, error.strerror)
            return False
        return True

    async def _delete(self, span: files.Span, path: Path, moment: float) -> None:
        """Only a file that verifies goes: its own times could be forged, and deleting it would hide that."""
        sealed = (await self._database.run(partial(checkpoints.load, chain=span.chain))).get(span.chain)
        finding = await asyncio.to_thread(verification.check, self._folder, self._secret, span.chain, sealed)
        if finding.cause:
            self._spared.add(span)
            logger.warning("Retention keeps %s, because %s.", path, verification.CAUSES[finding.cause])
        if finding.cause or (finding.latest and _seconds(finding.latest) >= moment):
            return
        # Sealed first: a crash then leaves a file to delete again, and never a gap without its reason.
        grave = Checkpoint(finding.head, finding.latest or "", "deleted")
        await self._database.run(lambda db: checkpoints.save(db, self._secret, span.chain, grave))
        self._note({"event": "audit.deleted", "file": path.name, "count": finding.records, "latest": finding.latest})
        for suffix in (files.PACKED + _DRAFT, files.PACKED, SUFFIX):
            await asyncio.to_thread((self._folder / (span.chain + suffix)).unlink, missing_ok=True)

    def _compress(self, span: files.Span, path: Path) -> None:
        """Every byte is kept, so a file verifies, or fails to, as it did before."""
        packed = self._folder / (span.chain + files.PACKED)
        draft = packed.with_name(packed.name + _DRAFT)
        with _claim(path) as is_ours:
            if not is_ours or path == packed:
                return
            found, last = path.stat(), _last_written(span, path)
            try:
                with path.open("rb") as source, open(draft, "wb", opener=partial(os.open, mode=0o600)) as target:
                    with gzip.GzipFile(path.name, "wb", 6, target, mtime=max(0, math.ceil(last))) as packer:
                        while block := source.read(16 * files.BLOCK):
                            if self.stopping.is_set():
                                return
                            packer.write(block)
                    target.flush()
                    os.fsync(target.fileno())
                os.utime(draft, ns=(found.st_atime_ns, found.st_mtime_ns))
                draft.replace(packed)
            finally:
                draft.unlink(missing_ok=True)
            sync_folder(self._folder)
            path.unlink()


@contextmanager
def _claim(path: Path) -> Iterator[bool]:
    """Whether the file is still there, and no writer, copier or other replica has it."""
    try:
        # Over NFS, only a file that is open for writing can be locked.
        file = path.open("r+b")
    except FileNotFoundError:
        yield False
        return
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = path.exists()
        except BlockingIOError:
            is_ours = False
        yield is_ours


def _last_written(span: files.Span, path: Path) -> float:
    try:
        return _seconds(span.last)
    except ValueError:
        try:
            return path.stat().st_mtime
        except FileNotFoundError:
            return math.inf


def _seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()
