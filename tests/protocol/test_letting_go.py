"""What a reload replaces must be freed, though sessions from before it last a day."""

import signal

import pytest

from tests.protocol import asking
from tests.protocol.listening import listening
from tests.support.running import eventually

CENSUS = """
import gc, os, signal

def count(*_):
    gc.collect()
    kinds = [type(each).__name__ for each in gc.get_objects()]
    os.write(2, b"alive: %d " % sum(map(kinds.count, os.environ["COUNTED"].split())))

signal.signal(signal.SIGUSR1, count)
"""


async def start_counting(gateways, folder, kinds, **policy):
    (folder / "sitecustomize.py").write_text(CENSUS)
    return await gateways(env={"PYTHONPATH": str(folder), "COUNTED": kinds}, **policy)


async def alive(gateway):
    before = gateway.log.count("alive:")
    gateway.process.send_signal(signal.SIGUSR1)
    await eventually(lambda: gateway.log.count("alive:") > before)
    return int(gateway.log.rpartition("alive:")[2].split()[0])


async def test_an_idle_session_keeps_no_old_catalog_and_still_hears_what_changed(gateways, mocks, tmp_path):
    async def replace_server(n):
        await gateway.reload(servers={"s": mock.tool(f"tool{n}").spec(pin=False, env={"N": str(n)})})
        wire = await gateway.wire("legacy")

        async def is_new():
            return f"tool{n}" in await wire.tools()

        await eventually(is_new)
        return await gateway.wire("legacy")

    mock, gateway = await mocks(), await start_counting(gateways, tmp_path, "Catalog")
    first = await replace_server(0)
    usual = await alive(gateway)
    for n in range(1, 9):
        await replace_server(n)

    async def is_as_usual():
        return await alive(gateway) <= usual + 3

    await eventually(is_as_usual)
    async with listening(first) as (news, *_):
        assert (await anext(news))["method"] == "notifications/tools/list_changed"


async def test_no_cache_keeps_the_rules_of_replaced_policies(gateways, mocks, tmp_path):
    async def reload_and_call(n):
        allowed = {"id": "small", "effect": "allow", "who": "*", "tools": "s/*", "when": f"args.n <= {n}"}
        await gateway.reload(authorization=[allowed], results=[{"id": "hide", "tools": "s/*", "mask": "secrets"}])
        assert (await (await gateway.wire()).call("echo", {"n": n})).text == f'{{"n": {n}}}'
        assert (await gateway.api(f"/../explain/{gateway.records('call.decided')[-1]['call_id']}"))[0] == 200

    mock = (await mocks()).tool("echo")
    mock.instructions = "These pass through the masks."
    gateway = await start_counting(
        gateways, tmp_path, "Rule Condition", servers={"s": mock.spec()}, admins="group:approvers"
    )
    for n in range(4):
        await reload_and_call(n)
    usual = await alive(gateway)
    for n in range(4, 12):
        await reload_and_call(n)

    # The survey of rules keeps the policy before this one until its next look.
    async def is_as_usual():
        return 0 < await alive(gateway) <= usual + 4

    await eventually(is_as_usual)


async def park(gateway):
    """Returns what goes on with the call."""
    wire, questions = await gateway.wire(capabilities=asking.ABLE), {"q": asking.form()}
    parked = (await wire.call("ask", questions)).result
    answers = dict.fromkeys(parked["inputRequests"], asking.accept(name="Ann"))
    return lambda: wire.call("ask", questions, requestState=parked["requestState"], inputResponses=answers)


@pytest.mark.parametrize("server_era", ["legacy", "modern"])
async def test_parked_calls_keep_no_old_policy_and_still_go_on(gateways, mocks, tmp_path, server_era):
    mock, parked = (await mocks(server_era, "http")).tool("ask", asking.ask), []
    gateway = await start_counting(gateways, tmp_path, "Policy", servers={"s": mock.spec()})
    for n in range(7):
        parked.append(await park(gateway))
        await gateway.reload(admins=f"group:{n}")

    async def are_few():
        return 0 < await alive(gateway) <= 3

    await eventually(are_few)
    for go_on in parked:
        assert asking.heard((await go_on()).result) == {"q": asking.accept(name="Ann")}


@pytest.mark.parametrize("server_era", ["legacy", "modern"])
async def test_parked_calls_end_with_their_server_and_say_so(gateways, mocks, tmp_path, server_era):
    mock, parked = (await mocks(server_era)).tool("ask", asking.ask), []
    gateway = await start_counting(gateways, tmp_path, "Policy", servers={"s": mock.spec(timeout="2s")})
    for n in range(1, 7):
        parked.append(await park(gateway))
        await gateway.reload(servers={"s": mock.spec(timeout="2s", env={"N": str(n)})})
        await eventually(lambda n=n: len(gateway.records("server.stopped")) == n, 30)

    async def are_few():
        return 0 < await alive(gateway) <= 3

    await eventually(are_few)
    received = len(mock.calls)
    for go_on in parked:
        assert "may have run" in (await go_on()).text
    assert len(mock.calls) == len(gateway.records("call.finished")) == received
