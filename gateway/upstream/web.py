"""HTTP requests to one origin, on aiohttp's pool, parser and writer.

Its `ClientSession` is left out: that prepares every request for cookies, redirects, proxies and tracing, none of which
a server gets from us, at a cost of over a quarter of a call.
"""

import aiohttp
from aiohttp import StreamReader
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, RawResponseMessage, StreamWriter
from yarl import URL

from gateway import __version__
from gateway.config.policy import Remote
from gateway.protocol.jsonrpc import MAX_MESSAGE_BYTES, Json
from gateway.upstream.failures import NotSent, Unanswered

# What a connection raises when it breaks, or when what comes is not HTTP.
BROKEN = (aiohttp.ClientError, HttpProcessingError, OSError)
_SENT_AT_ONCE = 16 * 1024


def dropped(error: Exception) -> Unanswered:
    return Unanswered("dropped the connection", detail=type(error).__name__)


def too_long() -> Unanswered:
    return Unanswered(f"sent a message over {MAX_MESSAGE_BYTES >> 20} MiB long")


class Response:
    """Its connection goes back to the pool when the body has all arrived. Whoever stops reading must `close`."""

    def __init__(self, connection: Connection, head: RawResponseMessage, content: StreamReader, sent: int) -> None:
        self._connection, self.status, self.headers, self.content = connection, head.code, head.headers, content
        # Such a server may never read the rest, and under TLS nothing shows whether any is left.
        self._is_spurned = head.code >= 300 and sent > _SENT_AT_ONCE
        content.on_eof(self.close)

    @property
    def is_stream(self) -> bool:
        kind = self.headers.get("Content-Type", "").partition(";")[0]
        return self.status == 200 and kind.strip().lower() == "text/event-stream"

    async def read(self) -> bytes:
        chunks, size = [], 0
        try:
            while not self.content.at_eof():
                chunks.append(await self.content.readany())
                size += len(chunks[-1])
                if size > MAX_MESSAGE_BYTES:
                    # A traceback can keep this frame alive until the collector next runs.
                    chunks.clear()
                    raise too_long()
        except BROKEN as error:
            raise dropped(error) from error
        finally:
            self.close()
        return b"".join(chunks)

    def close(self) -> None:
        connection = self._connection
        if self._is_spurned:
            _abort(connection)
        elif connection.transport and connection.transport.get_write_buffer_size():
            # The server answered before it had read the request. It gets the rest, and no other waits behind that.
            connection.close()
        else:
            # The pool closes a connection whose response is unfinished.
            connection.release()


class Origin:
    """One serves every caller, so it remembers nothing but idle connections."""

    def __init__(self, remote: Remote, connect_timeout: float) -> None:
        # Node and uvicorn drop an idle connection after 5 s. A call sent just then could not be repeated.
        self._pool = aiohttp.TCPConnector(limit=0, keepalive_timeout=4, ssl=remote.tls.context if remote.tls else True)
        self._timeout = aiohttp.ClientTimeout(sock_connect=connect_timeout)
        # Never sent. It tells the pool where to connect, and works out Host and Accept-Encoding.
        self._model = aiohttp.ClientRequest("GET", URL(remote.url), headers=dict(remote.headers))
        if "user-agent" not in map(str.lower, remote.headers):
            self._model.headers["User-Agent"] = f"mcp-gateway/{__version__}"

    async def request(self, method: str, target: str, headers: Json, body: bytes = b"") -> Response:
        """`target` is a path and query. A POST is sent at most once."""
        sent = self._model.headers.copy()
        sent.update(headers)
        if method != "GET":
            sent["Content-Length"] = str(len(body))
        may_repeat = method != "POST"
        while True:
            try:
                connection = await self._pool.connect(self._model, [], self._timeout)
            except (aiohttp.ClientError, OSError) as error:
                raise NotSent("could not be reached", detail=str(error) or "it timed out") from error
            try:
                protocol = connection.protocol
                assert protocol is not None
                protocol.set_response_params(read_until_eof=True)
                writer = StreamWriter(protocol, self._model.loop)
                await writer.write_headers(f"{method} {target} HTTP/1.1", sent)
                await writer.write(body, drain=False)
                head, content = await protocol.read()
                while head.code < 200 and head.code != 101:
                    head, content = await protocol.read()
                return Response(connection, head, content, len(body))
            except BaseException as error:
                _abort(connection)
                if not isinstance(error, BROKEN):
                    raise
                if not may_repeat:
                    raise dropped(error) from error
                # The server may have closed an idle connection just as we took it.
                may_repeat = False

    async def close(self) -> None:
        await self._pool.close()


def _abort(connection: Connection) -> None:
    if connection.transport:
        connection.transport.abort()
    connection.close()
