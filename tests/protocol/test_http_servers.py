"""The forms that a server's HTTP response can take, and what becomes of its connection."""

import asyncio
import gzip
import json
import re
import ssl
from types import SimpleNamespace

import pytest

from gateway.config.policy import Remote
from gateway.upstream.web import Origin
from tests.support.certificates import CertificateAuthority
from tests.support.mock import MODERN, text
from tests.support.running import eventually

OK = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"


def plain(body, more=b""):
    return OK + more + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


def chunked(body, kind=b"application/json"):
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:9], body[9:], b""))
    return b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nTransfer-Encoding: chunked\r\n\r\n%b" % (kind, chunks)


class Handwritten:
    """A modern server whose answer to a call is whatever `frame` makes of its body."""

    def __init__(self):
        self.frame, self.hangs_up, self.heads, self.calls, self.writers = plain, False, [], [], []

    async def serve(self, reader, writer):
        self.writers.append(writer)
        try:
            while True:
                self.heads.append(head := (await reader.readuntil(b"\r\n\r\n")).decode())
                if (size := int(re.search(r"Content-Length: (\d+)", head)[1])) > 1_000_000:
                    writer.write(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
                    return
                request = json.loads(await reader.readexactly(size))
                result = {"supportedVersions": [MODERN], "capabilities": {"tools": {}}, **text("done")}
                result["tools"] = [{"name": "t", "inputSchema": {"type": "object"}}]
                body = json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}).encode()
                if request["method"] != "tools/call":
                    writer.write(plain(body))
                    continue
                self.calls.append(writer)
                writer.write(self.frame(body))
                if self.hangs_up:
                    writer.close()
        except asyncio.IncompleteReadError, OSError:
            writer.close()


@pytest.fixture
async def server(request, tmp_path):
    made, scheme = Handwritten(), getattr(request, "param", "http")
    authority = CertificateAuthority(tmp_path, "ca") if scheme == "https" else None
    listener = await asyncio.start_server(made.serve, "127.0.0.1", 0, ssl=authority and authority.listener())
    made.host = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    made.spec = {"url": f"{scheme}://{made.host}/m%20cp?a=b"}
    made.authority = authority and authority.file
    yield made
    listener.close()
    for writer in made.writers:
        writer.transport.abort()


async def test_every_framing_is_read_and_leaves_its_connection_for_the_next_call(gateways, server):
    wire = await (await gateways(servers={"s": server.spec})).wire()
    hints = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 100 Continue\r\n\r\n"
    for server.frame in 5 * [
        plain,
        chunked,
        lambda body: hints + plain(body, b"Set-Cookie: caller=one\r\n"),
        lambda body: plain(gzip.compress(body), b"Content-Encoding: gzip\r\n"),
        lambda body: chunked(b"data: %b\n\n" % body, b"Text/Event-Stream ; charset=utf-8"),
    ]:
        assert (await wire.call("t")).text == "done"
    assert len(server.calls) == 25
    assert len(set(server.calls)) <= 3
    assert "cookie" not in "".join(server.heads).lower()


async def test_a_body_may_end_with_its_connection(gateways, server):
    wire = await (await gateways(servers={"s": server.spec})).wire()
    server.frame, server.hangs_up = lambda body: OK + b"\r\n" + body, True
    assert [(await wire.call("t")).text for _ in range(3)] == ["done"] * 3


async def test_a_response_that_breaks_off_or_is_not_http_is_not_asked_for_again(gateways, server):
    gateway = await gateways(servers={"s": server.spec})
    wire, server.hangs_up = await gateway.wire(), True
    frames = [
        lambda body: b"",
        lambda body: body,
        lambda body: plain(body)[:-5],
        lambda body: chunked(body)[:-5],
        lambda body: chunked(body).replace(b"\r\n9\r\n", b"\r\nzz\r\n"),
        lambda body: plain(body, b"Content-Encoding: gzip\r\n"),
        lambda body: plain(body, b"Long: %b\r\n" % (b"x" * 10_000)),
    ]
    for sent, server.frame in enumerate(frames, 1):
        assert "may have run" in (await wire.call("t")).text
        assert len(server.calls) == sent
    assert len(gateway.records("call.finished", outcome="unknown")) == len(frames)


@pytest.mark.parametrize("server", ["http", "https"], indirect=True)
async def test_a_request_that_is_refused_unread_gives_up_its_connection(server):
    trusted = server.authority and SimpleNamespace(context=ssl.create_default_context(cafile=server.authority))
    origin = Origin(Remote(server.spec["url"], {}, None, trusted), 20)
    assert (await origin.request("POST", "/", {}, bytes(30_000_000))).status == 413
    # On the same connection, this would wait behind the rest of that request.
    small = origin.request("POST", "/", {}, b'{"id": 1, "method": "ping"}')
    assert (await asyncio.wait_for(small, 10)).status == 200
    await origin.close()


@pytest.mark.parametrize(("headers", "agent"), [({}, "mcp-gateway/"), ({"user-agent": "ours"}, "ours")])
async def test_a_request_names_its_target_host_and_sender_once(gateways, server, headers, agent):
    await gateways(servers={"s": server.spec | {"headers": headers}})
    first, *lines = (await eventually(lambda: server.heads))[0].lower().strip().split("\r\n")
    sent = dict(line.split(": ") for line in lines)
    assert (first, len(sent), sent["host"]) == ("post /m%20cp?a=b http/1.1", len(lines), server.host)
    assert sent["user-agent"].startswith(agent)


async def test_a_request_that_is_accepted_before_it_is_read_arrives_whole():
    async def accept_first(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n")
        await answered.wait()
        arrived.set_result(len(await reader.read()))
        writer.close()

    answered, arrived = asyncio.Event(), asyncio.Future()
    async with await asyncio.start_server(accept_first, "127.0.0.1", 0) as listener:
        origin = Origin(Remote(f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/", {}, None, None), 20)
        assert (await origin.request("POST", "/", {}, bytes(30_000_000))).status == 202
        answered.set()
        assert await arrived == 30_000_000
        await origin.close()
