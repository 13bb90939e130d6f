"""One chain's file. It grows by whole lines or not at all, and is locked for as long as it is in use."""

import errno
import fcntl
import os
import tempfile
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from gateway.audit.chain import ENDING, SUFFIX, ChainKey, Checkpoint, Head, folder_in, stamp
from gateway.audit.homes import name_chain
from gateway.disk import sync_folder
from gateway.store.secret import Secret

# Enough for dozens of calls, so that a disk with a few bytes to spare does not count as mended.
ROOM = 2**16


class ChainWriter:
    def __init__(self, state: Path, secret: Secret) -> None:
        folder = folder_in(state)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.started = datetime.now(UTC)
        self.name = name_chain(state, self.started)
        self.path = folder / (self.name + SUFFIX)
        self.size = 0
        self.is_closed = False
        self._seq, self._mac = Head()
        self._latest = stamp(self.started).encode()
        self._fault: str | None = None
        self._key = ChainKey(secret, self.name)
        self.synced = self.reached  # only this may be checkpointed, or a power cut would look like tampering
        self.checkpointed: Checkpoint | None = None
        self.file = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX)
            if os.geteuid() == 0 and (owner := folder.stat()).st_uid:
                # A command run with sudo must not leave a file that the gateway cannot read.
                os.fchown(self.file, owner.st_uid, owner.st_gid)
            sync_folder(folder)
        except BaseException:
            self.discard()
            raise

    @property
    def reached(self) -> Checkpoint:
        """Read it in the thread that appends."""
        return Checkpoint(Head(self._seq, self._mac), self._latest.decode(), "open")

    def append(self, time: bytes, records: Iterable[bytes]) -> list[bytes]:
        """Write all of these encoded records or none, and return their lines."""
        if self._fault:
            raise OSError(errno.EIO, self._fault)
        seq, mac, lines = self._seq, self._mac, []
        for encoded in records:
            seq += 1
            body = b'{"time":"%b","seq":%d,%b' % (time, seq, encoded[1:-1])
            mac = self._key.mac(mac, body)
            lines.append(body + ENDING % mac)
        data = b"".join(lines)
        if (written := os.write(self.file, data)) < len(data):
            self._complete(data, written)
        self._seq, self._mac, self._latest = seq, mac, time
        self.size += len(data)
        return lines

    def fault(self) -> str | None:
        """Why this chain can take no more, if it cannot. Call it from the thread that appends."""
        if not self._fault:
            try:
                found = self.path.stat()
                if not os.path.samestat(found, os.fstat(self.file)):
                    self._fault = "the file was replaced"
                elif found.st_size != self.size:
                    self._fault = "the file was truncated or added to"
            except OSError:
                self._fault = "the file was deleted or moved"
        return self._fault

    @property
    def seems_full(self) -> bool:
        """Only a hint: root may use reserved blocks, and some file systems report no size."""
        disk = os.fstatvfs(self.file)
        return disk.f_bavail * disk.f_frsize < ROOM

    def check_room(self) -> None:
        """Raise unless the file could grow. Writing at its size meets a limit on file size as well as a full disk."""
        with tempfile.TemporaryFile(dir=self.path.parent) as probe:
            probe.seek(self.size)
            probe.write(bytes(ROOM))

    def sync(self, reached: Checkpoint) -> None:
        try:
            os.fsync(self.file)
        except OSError:
            # The system may have dropped the pages, and would then report the next sync as a success.
            self._fault = "the file could not be synced"
            raise
        self.synced = reached

    def close(self) -> None:
        try:
            # A faulty file may end in half a line, which a closed chain must not.
            self.sync(self.reached._replace(state="open" if self._fault else "closed"))
        finally:
            self._fault, self.is_closed = "the log is closed", True
            os.close(self.file)

    def discard(self) -> None:
        os.close(self.file)
        self.path.unlink(missing_ok=True)

    def _complete(self, data: bytes, written: int) -> None:
        try:
            while written < len(data):
                written += os.write(self.file, data[written:])
        except OSError:
            try:
                os.ftruncate(self.file, self.size)
            except OSError:
                self._fault = "the file ends in half a record"
            raise
