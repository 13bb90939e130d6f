"""Servers over Streamable HTTP, and over the HTTP+SSE transport that it replaced."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from yarl import URL

from gateway.background import Background
from gateway.config.policy import Remote
from gateway.crowd import crowd
from gateway.protocol import eras, jsonrpc
from gateway.protocol.headers import NAME_FIELDS, encode_value
from gateway.protocol.jsonrpc import Json
from gateway.protocol.sse import EventReader
from gateway.upstream.credentials.bearer import Bearer
from gateway.upstream.credentials.source import Challenge
from gateway.upstream.failures import NotSent, SessionExpired, Unanswered, UpstreamError
from gateway.upstream.pacing import Breaks
from gateway.upstream.transport import Exchange, Receiver, Transport
from gateway.upstream.web import BROKEN, Origin, Response, too_long

_STREAM = "text/event-stream"
_POST_HEADERS = {"Content-Type": "application/json", "Accept": f"application/json, {_STREAM}"}
_RESUMPTIONS_WITHOUT_NEWS = 20


def _refusal(response: Response) -> UpstreamError:
    status = response.status
    if status in (401, 403):
        return NotSent(f"refused the credentials that the gateway showed it (HTTP {status})", status=status)
    detail = "redirects are not followed; give the final URL" if 300 <= status < 400 else ""
    failure = NotSent if 300 <= status < 500 else Unanswered
    return failure(f"answered HTTP {status} with no MCP response", detail=detail, status=status)


class _Http(Transport):
    def __init__(self, origin: Origin, remote: Remote, bearer: Bearer | None) -> None:
        self._origin, self._url, self._bearer = origin, URL(remote.url), bearer
        self._target = self._url.raw_path_qs
        self.address = self._url.host or "", self._url.port or 0
        self._background = Background()

    def _fetch(self, method: str, headers: Json, body: bytes = b"") -> Awaitable[Response]:
        if self._bearer is None:
            return self._origin.request(method, self._target, headers, body)
        return self._fetch_as(self._bearer, method, headers, body)

    async def _fetch_as(self, bearer: Bearer, method: str, headers: Json, body: bytes) -> Response:
        source, caller = bearer
        for final in (False, True):
            used = await source.header(caller)
            sent = headers | {"Authorization": used} if used else headers
            response = await self._origin.request(method, self._target, sent, body)
            if response.status not in (401, 403):
                break
            # The request was refused unread, so a second try with a better token still runs it once.
            response.close()
            asked = ", ".join(response.headers.getall("WWW-Authenticate", ()))
            if not await source.refused(caller, Challenge(used, response.status, asked, final)) or final:
                raise _refusal(response)
        return response

    async def _open_stream(self, headers: Json) -> Response:
        response = await self._fetch("GET", {"Accept": _STREAM} | headers)
        if not response.is_stream:
            response.close()
            raise _refusal(response)
        return response


class StreamableHttp(_Http):
    attributes = True
    _forgotten = False
    session: str | None = None
    # Whether the session must outlive this connection.
    is_needed: Callable[[], bool] | None = None

    async def open(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def _protocol_headers(self, exchange: Exchange | None = None) -> Json:
        if exchange and eras.VERSION in exchange.params.get("_meta", ()):
            headers = {"MCP-Protocol-Version": eras.MODERN, "Mcp-Method": exchange.method}
            if field := NAME_FIELDS.get(exchange.method):
                headers["Mcp-Name"] = encode_value(exchange.params[field])
            return headers
        known = {"MCP-Protocol-Version": self._receiver.version, "Mcp-Session-Id": self.session}
        return {name: value for name, value in known.items() if value}

    async def send(self, data: bytes, exchange: Exchange | None = None, headers: Json | None = None) -> None:
        await crowd.regroup()
        headers = _POST_HEADERS | self._protocol_headers(exchange) | (headers or {})
        response = await self._fetch("POST", headers, data)
        if exchange and exchange.method == "initialize":
            self.session = response.headers.get("Mcp-Session-Id")
        if exchange and response.is_stream:
            return await self._follow(response, exchange)
        body = await response.read()
        if response.status >= 300:
            self._check_refusal(response, body, exchange)
        if exchange:
            if body:
                self._receiver.receive(body, exchange)
            if not exchange.response.done():
                raise _refusal(response)

    def _check_refusal(self, response: Response, body: bytes, exchange: Exchange | None) -> None:
        """Raise, unless the body is the server's own answer to the request."""
        message = jsonrpc.read_from_server(body)
        # The specification says 404. Servers that follow the TypeScript examples say 400, with no id.
        forgotten = response.status == 404 or (response.status == 400 and not (message and message.id))
        if self.session and forgotten and not (message and message.error and type(message.id) is int):
            self._forgotten = True
            raise SessionExpired("has forgotten its MCP session")
        # A challenge concerns our credentials, and is not for the caller.
        if not (exchange and message and message.error) or response.status in (401, 403):
            raise _refusal(response)

    async def _follow(self, response: Response, exchange: Exchange) -> None:
        """Read a request's stream to its response, resuming where a legacy server invites that."""
        reader, fruitless = EventReader(), 0
        while True:
            before = reader.last_id
            await self._read(response, reader, exchange)
            if exchange.response.done():
                return
            fruitless = fruitless + 1 if reader.last_id == before else 0
            if not reader.last_id or self._receiver.version == eras.MODERN or fruitless > _RESUMPTIONS_WITHOUT_NEWS:
                raise Unanswered("closed the stream without answering")
            await asyncio.sleep(1 if reader.retry is None else reader.retry)
            try:
                response = await self._stream(reader)
            except UpstreamError as error:
                raise Unanswered("closed the stream without answering", detail=str(error)) from error

    async def _stream(self, reader: EventReader) -> Response:
        reader.restart()
        resume = {"Last-Event-ID": reader.last_id} if reader.last_id else {}
        return await self._open_stream(self._protocol_headers() | resume)

    async def _read(self, response: Response, reader: EventReader, parent: Exchange | None) -> None:
        """Return when the stream has answered its request, or ends or breaks."""
        breaks = Breaks()
        try:
            while not (parent and parent.response.done()) and (chunk := await response.content.readany()):
                for name, data in reader.feed(chunk):
                    if name == b"message":
                        self._receiver.receive(data, parent)
                    await breaks.take()
        except BROKEN:
            return response.close()
        except OverflowError:
            response.close()
            raise too_long() from None
        except BaseException:
            response.close()
            raise
        if not response.content.is_eof():
            self._background.start(_drain(response))

    async def listen(self) -> None:
        reader, opened = EventReader(), asyncio.Event()
        self._background.start(self._keep_listening(reader, opened))
        # What a server says before the stream is open is lost. Some send no headers until they have news.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(opened.wait(), 0.25)

    async def _keep_listening(self, reader: EventReader, opened: asyncio.Event) -> None:
        while True:
            try:
                response = await self._stream(reader)
            except UpstreamError as error:
                if opened.is_set() and error.status in (None, 400, 404):
                    self._receiver.lost(SessionExpired("has ended its MCP session", detail=str(error)))
                if not opened.is_set() or error.status in (None, 400, 404, 405):
                    opened.set()
                    return
                await asyncio.sleep(5)
            else:
                opened.set()
                with contextlib.suppress(Unanswered):
                    await self._read(response, reader, None)
            await asyncio.sleep(max(reader.retry or 0, 0.5))

    async def close(self) -> None:
        await self._background.stop()
        if self.session and not self._forgotten and not (self.is_needed and self.is_needed()):
            with contextlib.suppress(TimeoutError, UpstreamError):
                async with asyncio.timeout(2):
                    (await self._fetch("DELETE", self._protocol_headers())).close()


class ResumedHttp(StreamableHttp):
    """A session whose handshake an earlier connection made."""

    def __init__(self, remote: Remote, bearer: Bearer | None, connect_timeout: float, session: str) -> None:
        super().__init__(Origin(remote, connect_timeout), remote, bearer)
        self.session = session

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            await self._origin.close()


async def _drain(response: Response) -> None:
    """Let a stream that has given its response end, so that its connection can be used again."""
    with contextlib.suppress(*BROKEN), contextlib.closing(response):
        async with asyncio.timeout(1):
            while await response.content.readany():
                pass


class DeprecatedSse(_Http):
    """One stream carries all that the server says, and its first event names the URL to post to."""

    async def open(self, receiver: Receiver) -> None:
        response = await self._open_stream({})
        named: asyncio.Future[str] = asyncio.Future()
        self._background.start(self._read(response, receiver, named))
        try:
            endpoint = self._url.join(URL(await named))
            same_origin = endpoint.origin() == self._url.origin()
        except ValueError:
            same_origin = False
        if not same_origin:
            raise NotSent("named an endpoint on another origin, where its credentials must not go")
        self._target = endpoint.raw_path_qs

    async def _read(self, response: Response, receiver: Receiver, named: asyncio.Future[str]) -> None:
        reader, breaks = EventReader(), Breaks()
        with contextlib.suppress(*BROKEN, OverflowError), contextlib.closing(response):
            async for chunk in response.content.iter_any():
                for name, data in reader.feed(chunk):
                    if name == b"endpoint" and not named.done():
                        named.set_result(data.decode(errors="replace"))
                    elif name == b"message":
                        receiver.receive(data)
                    await breaks.take()
        if not named.done():
            named.set_exception(NotSent("closed its stream without naming an endpoint"))
        receiver.lost(Unanswered("closed its stream"))

    async def send(self, data: bytes, exchange: Exchange | None = None, headers: Json | None = None) -> None:
        response = await self._fetch("POST", _POST_HEADERS | (headers or {}), data)
        await response.read()
        if response.status == 404:
            raise SessionExpired("has forgotten its MCP session")
        if response.status >= 300:
            raise _refusal(response)

    async def close(self) -> None:
        await self._background.stop()
