"""A request as it arrived, the call that it names, and the ways that we turn one down."""

import asyncio
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from msgspec import Raw, Struct

from gateway.authentication.authenticator import Credential
from gateway.config.policy import Policy
from gateway.protocol import eras, jsonrpc
from gateway.protocol.downgrades import text_block
from gateway.protocol.eras import Client
from gateway.protocol.headers import Headers
from gateway.protocol.jsonrpc import Json, RpcError
from gateway.rules.bearing import Bearing
from gateway.rules.conditions import Facts
from gateway.rules.matcher import Kind, Rule, match
from gateway.telemetry.trace import UNTRACED, Trace
from gateway.upstream.catalog import Item
from gateway.upstream.server import Server
from gateway.visibility.view import View
from gateway.visibility.views import Viewer

log = logging.getLogger("gateway")


def _random_ids() -> Iterator[str]:
    while True:
        # One system call serves many.
        yield from os.urandom(12 * 256).hex(" ", 12).split()


call_ids = _random_ids()


class Reply(Protocol):
    """The response to one HTTP request. It becomes a stream only if something is pushed before the end."""

    gone: bool

    @property
    def can_push(self) -> bool: ...

    def push(self, message: bytes) -> bool:
        """Queue a message. False if it was dropped, because the client has gone or has stopped reading."""

    def keep_alive(self, *, as_stream: bool) -> None: ...

    def watch(self, on_gone: Callable[[], None]) -> None: ...

    def end(self, outcome: bytes | RpcError | None) -> None: ...

    async def finish(self, outcome: bytes | RpcError | None) -> None: ...

    async def ended(self) -> None: ...


@dataclass(eq=False)
class Session:
    """What a legacy client settled at its handshake. It identifies nobody: every request is authenticated."""

    id: str
    caller: str
    route: str | None
    client: Client
    log_level: str | None = None
    has_ended: bool = False
    last_seen: float = field(default_factory=time.monotonic)
    questions: dict[str, asyncio.Future[Any]] = field(default_factory=dict)
    question_ids: Iterator[object] = field(default_factory=itertools.count)


class Request(Struct):
    viewer: Viewer
    credential: Credential
    session: Session | None
    id: int | str | None
    method: str
    params: Json
    meta: Json
    headers: Headers
    log_level: str | None
    reply: Reply
    mirrored: bool = True  # whether its headers describe its arguments
    trace: Trace = UNTRACED


class Call(Struct):
    """A request that the first three decisions have let through, with the approval rules that hold it."""

    request: Request
    policy: Policy
    view: View
    kind: Kind
    server: Server
    name: str  # the server's own name or URI
    item: Item | None
    arguments: Json
    params: Json  # what is sent
    subject: Json  # how every audit record names it, starting with its call_id
    rules: list[str]
    holds: list[Rule]
    facts: Facts
    approvers: list[str] | None = None
    tried: Sequence[Rule] = ()  # those on trial that would have denied or held it
    limits: Sequence[Rule] = ()
    labels: Sequence[Rule] = ()
    checks: Sequence[Rule] = ()  # from `results`
    evidence: str = "unchecked"

    def take_on(self, bearing: Bearing) -> None:
        """Find the rules that follow from a call's being allowed."""
        if bearing.limits:
            self.limits = match(bearing.limits, self.facts).restricting
            if self.request.method in ("completion/complete", "resources/subscribe"):
                # These spend nothing, and do not have a call's arguments.
                self.limits = [rule for rule in self.limits if rule.limit and not rule.limit.sum]
        if bearing.labels:
            self.labels = match(bearing.labels, self.facts).restricting
        if bearing.results:
            self.checks = match(bearing.results, self.facts).restricting


class Refusal(Exception):
    def __init__(
        self,
        status: Literal["denied", "limited", "pending", "rejected", "expired", "failed"],
        text: str,
        call_id: str,
        **more: str | int,
    ) -> None:
        super().__init__(text)
        self.status, self.call_id, self._more = status, call_id, more

    def outcome(self, request: Request) -> bytes | RpcError:
        """A model can read a tool's error result. Other methods have only JSON-RPC errors."""
        if request.method != "tools/call" or "task" in request.params:
            return RpcError(jsonrpc.REFUSED, str(self), self._mark)
        return self.result(request.viewer.client)

    def result(self, client: Client) -> bytes:
        result = {"content": [text_block(str(self))], "isError": True, "_meta": self._mark}
        return jsonrpc.encode(complete(result, client))

    @property
    def _mark(self) -> Json:
        return {f"{eras.OURS}call": {"id": self.call_id, "status": self.status, **self._more}}


def unrecorded(error: Exception, call_id: str) -> Refusal:
    log.error("%s", error)
    return Refusal("failed", "The gateway cannot write its records, so the call did not run.", call_id)


_OUR_META = {eras.SERVER_INFO: Raw(jsonrpc.encode(eras.IDENTITY))}


def complete(result: Json, client: Client) -> Json:
    """Add what every modern result carries."""
    if client.modern:
        result.setdefault("resultType", "complete")
        result["_meta"] = result["_meta"] | _OUR_META if "_meta" in result else _OUR_META
    return result
