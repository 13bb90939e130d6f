"""The response to one request: plain JSON when it can be, and a stream once there is something to say first."""

import asyncio
from collections.abc import Callable

from msgspec import Struct
from starlette.types import Message, Receive, Send

from gateway.protocol import jsonrpc, sse
from gateway.protocol.jsonrpc import RpcError
from gateway.replicas.post import Elsewhere

# Past this much unread, a client is sent nothing more until it catches up, except its result.
MOST_QUEUED_BYTES = 4 * 1024 * 1024
_LARGE = 1024 * 1024

_JSON = (b"content-type", b"application/json")
_UNBUFFERED = [(b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")]
_STREAM = (b"content-type", b"text/event-stream")
_BAD_REQUESTS = (jsonrpc.HEADER_MISMATCH, jsonrpc.MISSING_CAPABILITY, jsonrpc.UNSUPPORTED_VERSION)


class HttpReply(Struct, eq=False):
    _receive: Receive
    _send: Send
    _accept: bytes
    gone: bool = False
    id: int | str | None = None
    modern: bool = False
    may_pass: bool = False
    elsewhere: Elsewhere | None = None  # where the request is to be passed, in place of an answer from here
    headers: tuple[tuple[bytes, bytes], ...] = ()
    _type: tuple[bytes, bytes] | None = None  # settled once the headers are on their way
    _closed: bool = False
    _queue: list[bytes] | None = None
    _queued: int = 0
    _writer: asyncio.Task[None] | None = None
    _watcher: asyncio.Task[None] | None = None
    _done: asyncio.Future[None] | None = None
    _on_gone: Callable[[], None] | None = None

    @property
    def can_push(self) -> bool:
        accepted = b"text/event-stream" in self._accept or b"*/*" in self._accept
        return accepted and not (self.gone or self._closed or self._type is _JSON)

    def push(self, message: bytes) -> bool:
        if not self.can_push or self._queued > MOST_QUEUED_BYTES:
            return False
        self._write(_STREAM, sse.event(message))
        return True

    def keep_alive(self, *, as_stream: bool) -> None:
        """Spaces before a JSON body do as well as comments, and spare a large result the clients' event limits."""
        if self._closed or self._queue:
            return
        if self._type is _STREAM or (as_stream and self.can_push):
            self._write(_STREAM, sse.KEEP_ALIVE)
        else:
            self._write(_JSON, b" ")

    def watch(self, on_gone: Callable[[], None]) -> None:
        self._on_gone = on_gone
        if self._watcher is None and not self._closed:
            self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        # The server also reports a disconnect once the response is complete, which ends this task.
        while (await self._receive())["type"] != "http.disconnect":
            pass
        # It leads back to this reply, and that cycle would keep the request until the collector next ran.
        on_gone, self._on_gone = self._on_gone, None
        if on_gone and not self._closed:
            self.gone = True
            on_gone()

    async def finish(self, outcome: bytes | RpcError | None) -> None:
        """Send the result or error. None ends the response with neither, as after a cancellation."""
        if self._type is None and outcome is not None and not self._closed:
            if self.may_pass and type(outcome) is Elsewhere:
                self.elsewhere, self.may_pass = outcome, False
                return
            self._closed = True
            await self._send_whole(outcome)
        else:
            self.end(outcome)
            await self.ended()

    def end(self, outcome: bytes | RpcError | None) -> None:
        if self._closed:
            return
        self._closed = True
        if outcome is None:
            self._write(self._type or _STREAM, b"")
        elif self._type is None:
            self._writer = asyncio.create_task(self._send_whole(outcome))
        else:
            body = self._encoded(outcome)
            self._write(self._type, sse.event(body) if self._type is _STREAM else body)

    async def ended(self) -> None:
        if self._done is None:
            self._done = asyncio.Future()
        if not (self._closed and (self._writer is None or self._writer.done())):
            await self._done

    def _encoded(self, outcome: bytes | RpcError) -> bytes:
        if isinstance(outcome, bytes):
            return jsonrpc.response(self.id, outcome)
        return jsonrpc.response(self.id, jsonrpc.encode(outcome.body()), failed=True)

    def _status(self, error: RpcError) -> int:
        if error.status is None and self.modern:
            return 404 if error.code == jsonrpc.METHOD_NOT_FOUND else 400 if error.code in _BAD_REQUESTS else 200
        return error.status or 200

    async def _send_whole(self, outcome: bytes | RpcError) -> None:
        body, status = self._encoded(outcome), 200 if isinstance(outcome, bytes) else self._status(outcome)
        headers = [_JSON, (b"content-length", b"%d" % len(body)), *self.headers]
        if not isinstance(outcome, bytes):
            headers += outcome.headers
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send_last(body)

    async def _send_last(self, body: bytes) -> None:
        if len(body) > _LARGE:
            # The second send waits for the first to be read, so an unread result still counts against its caller.
            await self._send({"type": "http.response.body", "body": memoryview(body)[:-1], "more_body": True})
            body = body[-1:]
        await self._send({"type": "http.response.body", "body": body})
        if self._done and not self._done.done():
            self._done.set_result(None)

    def _write(self, content_type: tuple[bytes, bytes], chunk: bytes) -> None:
        opening, self._type = self._type is None, content_type
        self._queue = self._queue or []
        self._queue.append(chunk)
        self._queued += len(chunk)
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._drain([content_type, *_UNBUFFERED] if opening else []))

    async def _drain(self, headers: list[tuple[bytes, bytes]]) -> None:
        if headers:
            await self._send({"type": "http.response.start", "status": 200, "headers": [*headers, *self.headers]})
        while self._queue:
            body, self._queue, self._queued = b"".join(self._queue), None, 0
            if self._closed:
                return await self._send_last(body)
            await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def relay(self, head: Message | None, part: Message) -> None:
        """Send on some of another replica's response."""
        self._closed = not part.get("more_body")
        if head:
            self._type = _STREAM if list(_STREAM) in head["headers"] else _JSON
            await self._send(head)
        await self._send(part)

    async def send_empty(self, status: int) -> None:
        self._closed = True
        await self._send({"type": "http.response.start", "status": status, "headers": [(b"content-length", b"0")]})
        await self._send({"type": "http.response.body"})
