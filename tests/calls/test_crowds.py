"""Under load, calls wait for each other between stages. Nothing but their speed may show it."""

import asyncio
import json
import resource
import signal
import socket

import pytest

from tests.support.holds import ask
from tests.support.outside import ROOT
from tests.support.running import eventually

ALWAYS = """
import gateway.crowd

gateway.crowd.crowd.is_dense = True
gateway.crowd.Crowd.thin = lambda self: None
"""
# Long enough for a reload to fall into each of the waits.
SLOWLY = """
import asyncio

gateway.crowd.Crowd.regroup = lambda self: asyncio.sleep(0.05)
"""


async def crowded(gateways, folder, patch=ALWAYS, **policy):
    (folder / "sitecustomize.py").write_text(patch)
    return await gateways(env={"PYTHONPATH": f"{folder}:{ROOT}"}, **policy)


def assert_decided_under_the_policy_in_force(gateway):
    for record in gateway.records():
        if record["event"] == "policy.loaded":
            in_force = record["policy"]
        elif record["event"] == "call.decided":
            assert record["policy"] == in_force


def by_hand(gateway, wire, verb, **message):
    """A connection, and a request to send on it at a moment of the test's choosing."""
    body = json.dumps({"jsonrpc": "2.0", **message}) if message else ""
    headers = {"Host": f"127.0.0.1:{gateway.port}", "Content-Type": "application/json", "Content-Length": len(body)}
    lines = [f"{verb} /mcp HTTP/1.1", *(f"{name}: {value}" for name, value in (headers | wire.headers).items())]
    return socket.create_connection(("127.0.0.1", gateway.port), 20), "\r\n".join([*lines, "", body]).encode()


async def test_a_burst_is_judged_answered_and_recorded_call_by_call(gateways, mocks, era):
    mock = (await mocks("both", "http")).tool("echo")
    even = {"id": "even", "effect": "allow", "who": "*", "tools": "s/*", "when": "args.n % 2 == 0"}
    gateway = await gateways(servers={"s": mock.spec()}, authorization=[even])
    wire = await gateway.wire(era)
    answers = await asyncio.gather(*(wire.call("echo", {"n": n}) for n in range(200)))
    assert [json.loads(answer.text)["n"] for answer in answers[::2]] == list(range(0, 200, 2))
    assert {answer.mark["status"] for answer in answers[1::2]} == {"denied"}
    assert sorted(call.arguments["n"] for call in mock.calls) == list(range(0, 200, 2))
    assert (len(gateway.records("call.decided")), len(gateway.records("call.finished"))) == (200, 100)


async def test_a_response_that_ends_its_connection_arrives_whole(gateways, mocks, tmp_path):
    gateway = await crowded(gateways, tmp_path, servers={"s": (await mocks()).tool("echo").spec()})
    wire = await gateway.wire()
    for arguments in ({"text": "x"}, {"text": "x" * 100_000}):
        answer = await asyncio.wait_for(wire.call("echo", arguments, headers={"Connection": "close"}), 20)
        assert json.loads(answer.text) == arguments


async def test_a_reload_between_stages_loses_no_call_and_lets_none_by_on_the_old_policy(gateways, mocks, tmp_path):
    async def keep_calling(n):
        while not done:
            await asyncio.sleep(n * 0.02)
            assert (await wire.call("echo", {"n": n})).text == f'{{"n": {n}}}'

    mock, done = (await mocks()).tool("echo"), False
    gateway = await crowded(gateways, tmp_path, ALWAYS + SLOWLY, servers={"s": mock.spec()})
    wire = await gateway.wire()
    async with asyncio.TaskGroup() as group:
        for n in range(10):
            group.create_task(keep_calling(n))
        # Other settings are tried out beside the old server. Other isolation replaces it at once.
        shared = {"isolation": "shared"}
        for changes in ([{"env": {"N": "1"}}], [shared], [{}, shared, {}], [{"env": {"N": "2"}}], []):
            enough = len(mock.calls) + 30
            await eventually(lambda enough=enough: len(mock.calls) > enough)
            for change in changes:
                await gateway.reload(servers={"s": mock.spec(**change)})
        done = True
    assert_decided_under_the_policy_in_force(gateway)


async def test_a_call_is_not_denied_under_a_policy_that_went_while_it_waited(gateways, mocks, tmp_path):
    async def keep_calling():
        while not mock.calls:
            await wire.call("echo", {"n": 1})

    mock, rule = (await mocks()).tool("echo"), {"id": "large", "effect": "allow", "who": "*", "tools": "s/*"}
    policy = {"servers": {"s": mock.spec()}, "authorization": [rule | {"when": "args.n > 9"}]}
    gateway = await crowded(gateways, tmp_path, ALWAYS + SLOWLY, **policy)
    wire = await gateway.wire()
    calling = asyncio.create_task(keep_calling())
    for least in range(8, -1, -1):
        await asyncio.sleep(0.03)
        await gateway.reload(authorization=[rule | {"when": f"args.n > {least}"}])
    await calling
    assert_decided_under_the_policy_in_force(gateway)


async def test_a_cancellation_counts_though_its_sender_hangs_up_at_once(gateways, mocks, tmp_path):
    mock = (await mocks()).tool("slow", lambda call: asyncio.Event().wait())
    gateway = await crowded(gateways, tmp_path, servers={"s": mock.spec()})
    wire = await gateway.wire("legacy")
    calling = asyncio.create_task(wire.call("slow", id=77))
    await eventually(lambda: mock.calls)
    connection, request = by_hand(gateway, wire, "POST", method="notifications/cancelled", params={"requestId": 77})
    with connection:
        connection.sendall(request)
    await eventually(lambda: gateway.records("call.finished", outcome="cancelled"))
    await calling


async def test_a_call_whose_session_ends_between_stages_does_not_wait_on(gateways, mocks, tmp_path):
    mock, patch = (await mocks()).tool("pay"), ALWAYS + SLOWLY.replace("0.05", "0.5")
    gateway = await crowded(gateways, tmp_path, patch, servers={"s": mock.spec()}, approval=[ask(hold="1m")])
    wire = await gateway.wire("legacy")
    calling = asyncio.create_task(wire.call("pay"))
    await asyncio.sleep(0.5)
    assert (await gateway.http.delete(wire.url, headers=wire.headers)).status == 200
    await asyncio.wait_for(calling, 20)
    assert not any(held["waiting"] for held in await gateway.pending())
    assert mock.calls == []


async def test_a_call_that_arrives_during_shutdown_is_told_that_it_is_pending(gateways, mocks):
    mock = (await mocks()).tool("pay")
    gateway = await gateways(servers={"s": mock.spec()}, approval=[ask(hold="1m")])
    wire = await gateway.wire("legacy")
    await wire.tools()
    connection, request = by_hand(gateway, wire, "POST", id=5, method="tools/call", params={"name": "pay"})
    with connection:
        connection.sendall(request[:-5])
        await wire.tools()
        gateway.process.send_signal(signal.SIGINT)
        await asyncio.sleep(0.5)
        connection.sendall(request[-5:])
        await gateway.process.wait()
        assert b'"status":"pending"' in connection.makefile("rb").read()
    assert mock.calls == []


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux can limit a running process")
async def test_no_call_of_a_crowd_is_sent_if_its_shared_write_fails(gateways, mocks, tmp_path):
    mock = (await mocks()).tool("echo")
    gateway = await crowded(gateways, tmp_path, ALWAYS + SLOWLY, servers={"s": mock.spec()})
    wire = await gateway.wire()
    await wire.call("echo")
    limits = resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE)
    # Room for a few of the records, which must be taken back with the rest.
    resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (len(gateway.audit_text) + 2000, limits[1]))
    answers = await asyncio.gather(*(wire.call("echo", {"n": n}) for n in range(40)))
    resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, limits)
    refused = [answer for answer in answers if "did not run" in answer.text]
    (resumed,) = await eventually(lambda: gateway.records("audit.resumed"))
    assert resumed["refused"] == len(refused) >= 30
    assert len(mock.calls) == len(gateway.records("call.decided")) == 41 - len(refused)
    assert (await gateway.cli("audit", "verify")).returncode == 0


HELD_AT_THE_RECORD = """
import asyncio, os
import gateway.audit.batches

class Stopping:
    is_dense = False

    async def regroup(self):
        os.write(2, b"at the record")
        while not os.path.exists({go!r}):
            await asyncio.sleep(0.02)

gateway.audit.batches.crowd = Stopping()
"""


async def test_a_call_that_is_cancelled_at_its_record_is_recorded_refunded_and_not_sent(gateways, mocks, tmp_path):
    mock, patch = (await mocks()).tool("echo"), HELD_AT_THE_RECORD.format(go=str(tmp_path / "go"))
    once = {"id": "once", "tools": "s/*", "max": 1, "per": "24h"}
    gateway = await crowded(gateways, tmp_path, patch, servers={"s": mock.spec()}, limits=[once])
    wire = await gateway.wire("legacy")
    calling = asyncio.create_task(wire.call("echo", id=77))
    await eventually(lambda: "at the record" in gateway.log)
    connection, request = by_hand(gateway, wire, "POST", method="notifications/cancelled", params={"requestId": 77})
    with connection:
        connection.sendall(request)
    await calling
    decided, finished = (record for record in gateway.records() if record["event"].startswith("call."))
    assert (decided["decision"], finished["outcome"], mock.calls) == ("allow", "cancelled", [])
    (tmp_path / "go").touch()
    assert (await wire.call("echo", {"n": 1})).text == '{"n": 1}'


async def test_a_server_that_is_replaced_waits_for_a_call_that_was_allowed(gateways, mocks, tmp_path):
    mock, patch = (await mocks()).tool("echo"), HELD_AT_THE_RECORD.format(go=str(tmp_path / "go"))
    gateway = await crowded(gateways, tmp_path, patch, servers={"s": mock.spec()})
    calling = asyncio.create_task((await gateway.wire()).call("echo", {"n": 1}))
    await eventually(lambda: "at the record" in gateway.log)
    await gateway.reload(servers={"s": mock.spec(isolation="shared")})
    await eventually(lambda: len(gateway.records("server.ready")) == 2)
    (tmp_path / "go").touch()
    assert (await calling).text == '{"n": 1}'
    assert_decided_under_the_policy_in_force(gateway)


DYING = """
import os, gateway.endpoint.connections

def flush(self, real=gateway.endpoint.connections.Corked._flush):
    is_result = b"last words" in b"".join(self._unsent)
    real(self)
    if is_result:
        os._exit(9)

gateway.endpoint.connections.Corked._flush = flush
"""


@pytest.mark.parametrize(("size", "connection"), [(1, "keep-alive"), (1, "close"), (2000, "keep-alive")])
async def test_a_result_leaves_only_after_its_record(gateways, mocks, tmp_path, size, connection):
    gateway = await crowded(gateways, tmp_path, ALWAYS + DYING, servers={"s": (await mocks()).tool("echo").spec()})
    wire = await gateway.wire("legacy")
    wire.headers["Connection"] = connection
    params = {"name": "echo", "arguments": {"text": "last words" * size}}
    connection, request = by_hand(gateway, wire, "POST", id=5, method="tools/call", params=params)
    with connection:
        connection.sendall(request)
        assert await asyncio.wait_for(gateway.process.wait(), 20) == 9
    assert len(gateway.records("call.finished", outcome="ok")) == 1
