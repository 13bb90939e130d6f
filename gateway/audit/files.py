"""The log's files, plain or compressed, as blocks of whole lines."""

import gzip
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

from gateway.audit.chain import SUFFIX, decode, stamp
from gateway.disk import exists

PACKED = SUFFIX + ".gz"
# Each read lets other threads run, so a block is little enough to get through in a moment.
BLOCK = 2**16
UNPACKING_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)
EARLIEST, LATEST = "", "~"
_LAST_FIELD = re.compile(rb'"mac":"\w{32}"}\s*\Z')


class Span(NamedTuple):
    """What a file held when it was looked at. Its times are those of its first and last records, or wider."""

    chain: str
    first: str
    last: str
    end: int | None  # of its whole lines; None for a compressed file


def listing(folder: Path) -> dict[str, Path]:
    """Each chain's file. Unlike a glob, this raises when the folder may not be read."""
    names = sorted(os.listdir(folder)) if exists(folder) else []
    # While a file is being compressed both exist, and the plain one counts.
    return {
        name.removesuffix(suffix): folder / name
        for suffix in (PACKED, SUFFIX)
        for name in names
        if name.endswith(suffix)
    }


def open_chain(folder: Path, chain: str) -> BufferedIOBase:
    try:
        return (folder / (chain + SUFFIX)).open("rb")
    except FileNotFoundError:
        return gzip.open(folder / (chain + PACKED))


def spans(folder: Path) -> list[Span]:
    return [span for chain in listing(folder) if (span := span_of(folder, chain))]


def span_of(folder: Path, chain: str) -> Span | None:
    for suffix in (SUFFIX, PACKED):
        try:
            found = os.stat(f"{folder}/{chain}{suffix}")
            version, known = (found.st_ino, found.st_size, found.st_mtime_ns), _known(folder, chain)
            if (span := known.get(version)) is None:
                span = _span(folder, chain)
                known.clear()
                known[version] = span
            return span
        except FileNotFoundError:
            continue
    return None


@lru_cache(20_000)
def _known(folder: Path, chain: str) -> dict[object, Span]:
    """The span of a file's latest version. One that is being written has a new version at every look."""
    return {}


def _span(folder: Path, chain: str) -> Span:
    with open_chain(folder, chain) as file:
        try:
            first = time_of(file.readline()) or EARLIEST
        except UNPACKING_ERRORS:
            return Span(chain, EARLIEST, LATEST, None)
        if isinstance(file, gzip.GzipFile):
            # The header's time is in whole seconds, and is optional.
            last = stamp(datetime.fromtimestamp(file.mtime + 2, UTC)) if file.mtime else LATEST
            return Span(chain, first, last, None)
        end = file.seek(0, os.SEEK_END)
        ending = backward(file, end)
        block = next(ending, b"")
        end -= len(block) - len(whole := _whole(block))
        lines = (whole or next(ending, b"")).rstrip()
        return Span(chain, first, time_of(lines.rpartition(b"\n")[2]) or LATEST, end)


def blocks(folder: Path, chain: str, start: int = 0) -> Iterator[bytes]:
    """A file that retention has deleted meanwhile has none."""
    with suppress(FileNotFoundError), open_chain(folder, chain) as file:
        file.seek(start)
        while block := file.read(BLOCK):
            block += file.readline()
            if whole := _whole(block):
                yield whole
            if not block.endswith(b"\n"):
                return


def backward(file: BufferedIOBase, end: int) -> Iterator[bytes]:
    size = BLOCK
    while end:
        start = file.seek(max(0, end - size))
        block = file.read(end - start)
        skipped = (block.find(b"\n") + 1 or end - start) if start else 0
        if start + skipped == end:
            size *= 2
        else:
            end, size = start + skipped, BLOCK
            yield block[skipped:]


def time_of(line: bytes) -> str | None:
    return record["time"] if (record := decode(line)) else None


def _whole(block: bytes) -> bytes:
    """A line without its end is still being written, is about to be taken back, or was torn by a crash."""
    end = block.rfind(b"\n") + 1
    return block if _LAST_FIELD.search(block, end) else block[:end]
