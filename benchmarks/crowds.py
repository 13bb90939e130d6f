"""`python -m benchmarks.crowds`: many connections, many callers, and small calls beside a large one."""

import asyncio
import multiprocessing
import resource
import secrets
from contextlib import ExitStack
from dataclasses import replace
from time import perf_counter

import uvloop

from benchmarks import turns
from benchmarks.client.http import HttpChannel
from benchmarks.client.session import Session
from benchmarks.workloads import WORKLOADS

CALLERS = 1000
LARGE_CALLS = 10


async def _connections(stack: ExitStack) -> None:
    front = await turns.gateway(stack)
    counts = (32, 1, 10, 100, 1000)
    await turns.compare("Connections", {f"{n:,}": await turns.contender(front, connections=n) for n in counts}, 7)


async def _callers(stack: ExitStack) -> None:
    keys = [secrets.token_urlsafe() for _ in range(CALLERS)]
    front = await turns.gateway(stack, {"url": turns.http_echo(stack)}, more_agents=keys)
    contenders = {
        "1": await turns.contender(front, connections=CALLERS),
        f"{CALLERS:,}": await turns.contender(*(replace(front, bearer=key) for key in keys), connections=1),
    }
    await turns.compare(f"Callers on {CALLERS:,} connections, HTTP server", contenders, 7)


def _call_large(name: str, port: int, bearer: str) -> None:
    """In a process of its own, or building and checking the large calls would delay the small ones."""

    async def call() -> None:
        session = Session(await HttpChannel.open(port, bearer), "modern")
        for number in range(LARGE_CALLS):
            await WORKLOADS[name].call(session, f"This is large call {number}. ")

    uvloop.run(call())


async def _stalls(stack: ExitStack) -> None:
    print("| Small calls beside another caller's | Calls | Median | p99 | Slowest |\n| --- |" + " --: |" * 4)
    other = secrets.token_urlsafe()
    for label, settings in {"": {}, ", masked": {"results": [{"id": "m", "tools": "*/*", "mask": "secrets"}]}}.items():
        front = await turns.gateway(stack, more_agents=[other], **settings)
        [channel] = await front.connect(1)
        session = Session(channel, "modern")
        await WORKLOADS["echo"].call(session, "This is the first call.")
        for name in ["arguments-20mb"] * (not settings) + ["result-20mb"]:
            large = multiprocessing.get_context("spawn").Process(target=_call_large, args=(name, front.port, other))
            large.start()
            times = []
            while large.is_alive():
                start = perf_counter()
                await WORKLOADS["echo"].call(session, f"This is small call {len(times)}.")
                times.append((perf_counter() - start) * 1e3)
                await asyncio.sleep(0.001)
            if large.exitcode:
                raise SystemExit(f"{name} failed")
            times.sort()
            median, p99 = times[len(times) // 2], times[len(times) * 99 // 100]
            print(f"| `{name}`{label} | {len(times):,} | {median:.1f} ms | {p99:.0f} ms | {times[-1]:.0f} ms |")


async def _measure(_: ExitStack) -> None:
    for part in (_connections, _callers, _stalls):
        with ExitStack() as stack:
            await part(stack)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    turns.main(_measure)
