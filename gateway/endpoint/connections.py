"""Limits on one HTTP connection, which uvicorn leaves to a proxy that a gateway may not have."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gateway.crowd import crowd

MOST_HEADER_BYTES = 256 * 1024
# A client that neither finishes its request nor reads its response for this long is cut off.
STALL_LIMIT = 30.0
# Less of a body than this between two checks, about 1 KB a second, counts as nothing.
LEAST_PROGRESS = 16 * 1024
_SMALL = 16 * 1024
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: "


class Corked:
    """A transport that sends a response's head with its body, and a crowd's small responses one after another."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._unsent: list[bytes] = []
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        self._unsent.append(data)
        # Every response of ours with this status is followed at once by some of its body.
        if len(self._unsent) == 1 and data[: len(_HEAD)] == _HEAD:
            return
        if crowd.is_dense and len(data) <= _SMALL:
            crowd.afterwards(self._flush)
        else:
            self._flush_now()

    def _flush_now(self) -> None:
        # The record of the call's end may be among them, and goes before its response.
        crowd.do_chores()
        self._flush()

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and not self.is_closing():
            self._transport.writelines(unsent)

    def close(self) -> None:
        self._flush_now()
        self._transport.close()


class GuardedConnection(HttpToolsProtocol):
    # It has too many attributes for Python to look them up quickly, and each request uses these many times.
    __slots__ = ("_header_bytes", "_reading", "_received", "cycle", "flow", "headers", "parser", "scope", "url")

    def connection_made(self, transport: Any) -> None:
        self._header_bytes = 0  # trailers count too: the parser keeps both in memory
        self._reading, self._received, self._received_before, self._idle_for = True, 0, 0, 0.0
        self._unsent_before: int | None = None  # None if the last check found us waiting for nothing
        super().connection_made(cast(asyncio.Transport, Corked(transport)))
        self._timer: asyncio.TimerHandle = self.loop.call_later(STALL_LIMIT / 2, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._reading = True
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MOST_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The headers are too long.")

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._received += LEAST_PROGRESS
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        self._received += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes, self._reading = 0, False
        self._received += LEAST_PROGRESS
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if self.pipeline:
            super().on_response_complete()
        else:
            # Where uvicorn would set a timer after every response, `_check` finds idle connections.
            self.flow.resume_reading()

    def _check(self) -> None:
        progress = self._received - self._received_before
        is_idle = not progress and (self.cycle is None or self.cycle.response_complete)
        self._idle_for, self._received_before = (self._idle_for + STALL_LIMIT / 2) * is_idle, self._received
        if self._idle_for > self.timeout_keep_alive:
            self.transport.close()
        unsent = self.transport.get_write_buffer_size()
        is_waiting = self._reading or unsent > 0
        if is_waiting and unsent == self._unsent_before and progress < LEAST_PROGRESS:
            self.transport.abort()
        else:
            self._unsent_before = unsent if is_waiting else None
            self._timer = self.loop.call_later(STALL_LIMIT / 2, self._check)
