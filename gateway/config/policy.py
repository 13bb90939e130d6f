"""A policy as the gateway uses it: checked, compiled and never changed. Times are in seconds."""

import hashlib
import ipaddress
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from ssl import SSLContext
from typing import Literal

from gateway.config.audit import Keeping
from gateway.config.auth import Grant, OAuth, Tls, TokenExchange
from gateway.rules.bearing import Bearing
from gateway.rules.callers import Caller, issuer_in
from gateway.rules.matcher import LONGEST_CACHED_NAME, MOST_CACHED, Kind, RuleSet


@dataclass(frozen=True)
class Restart:
    """How often a server that fails is tried again. The delay doubles each time."""

    attempts: int = 10
    delay: float = 0.5
    max_delay: float = 30

    def pause(self, failures: int) -> float:
        return float(min(self.delay * 2 ** min(failures - 1, 32), self.max_delay))


@dataclass(frozen=True)
class Sandbox:
    read: tuple[Path, ...] = ()
    write: tuple[Path, ...] = ()
    network: bool = False


@dataclass(frozen=True)
class Launch:
    """A server that we start, and talk to over its standard streams."""

    command: str
    args: tuple[str, ...] = field(default=(), repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: Path | None = None  # None: an empty private folder
    sandbox: Sandbox | None = None


@dataclass(frozen=True)
class Remote:
    """A server at a URL. Fixed credentials, from `auth` or written into the URL, are among its headers."""

    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    grant: Grant | None = None
    tls: Tls | None = None


@dataclass(frozen=True)
class ServerSpec:
    id: str
    reach: Launch | Remote
    isolation: Literal["caller", "session", "shared"] = "caller"
    timeout: float = 300
    connect_timeout: float = 30
    idle_timeout: float = 600
    max_connections: int | None = None  # None: 64 processes, or 1,024 upstream sessions
    restart: Restart = Restart()
    may_ask: frozenset[str] = frozenset({"elicitation"})  # also sampling, roots, secrets
    link_hosts: tuple[str, ...] = ()  # lower-case globs: where URL elicitation may send a person
    prefix: str | None = None  # `prefix: true` is the server's id
    rename: Mapping[str, str] = field(default_factory=dict)  # the server's name to ours
    pin: bool = True
    at: str = field(default="", compare=False)  # file:line

    @property
    def is_personal(self) -> bool:
        """Whether each caller reaches it with a token of its own."""
        return isinstance(self.reach, Remote) and isinstance(self.reach.grant, TokenExchange | OAuth)


@dataclass(frozen=True)
class Key:
    sha256: str = field(repr=False)
    kind: Literal["agent", "person"]
    holder: Caller
    expires: float = math.inf


@dataclass(frozen=True)
class Issuer:
    id: str
    url: str
    audiences: tuple[str, ...]  # empty: the gateway's own URL
    scopes: tuple[str, ...]  # what a client is told to ask for at first
    scope_prefix: str  # how a scope is asked for differs from how a token spells it
    subject_claims: tuple[str, ...]  # the first that a token has
    groups_claims: tuple[str, ...]
    require: tuple[tuple[str, tuple[str, ...]], ...]  # claims, each with the values that will do
    client_id: str | None  # the gateway's own client, for people's sign-in and for introspection
    client_secret: str | None = field(repr=False)
    introspect: bool

    @cached_property
    def mark(self) -> str:
        """Changes with whatever decides who a person is, so that their sign-in and their votes end with it."""
        settings = self.url, self.client_id, self.subject_claims, self.groups_claims, self.require
        return f"{self.id}/{hashlib.sha256(repr(settings).encode()).hexdigest()[:16]}"


@dataclass(frozen=True)
class Receiver:
    """Where notifications go."""

    id: str
    url: str = field(repr=False)
    keys: tuple[bytes, ...] = field(repr=False)  # to sign with; a Slack webhook has none
    rules: frozenset[str]  # empty: any
    approvers: frozenset[str]  # empty: any


@dataclass(frozen=True)
class DecisionService:
    url: str = field(repr=False)
    bearer: str = field(repr=False)
    tls: Tls | None
    timeout: float = 2


@dataclass(frozen=True)
class ListenerTls:
    digest: str = field(repr=False)  # of the certificate and its key
    context: SSLContext = field(compare=False)


@dataclass(frozen=True, eq=False, slots=True)
class Policy:
    path: Path
    files: tuple[Path, ...]  # the file itself, its includes and its ${file:} values
    include_patterns: tuple[str, ...]  # absolute globs, so that a new file can be noticed
    revision: str  # a short digest of the policy files' text, before substitution
    host: str
    port: int
    public_url: str | None
    tls: ListenerTls | None
    state: Path
    database: str | None = field(repr=False)  # a PostgreSQL URL; None: SQLite in the state folder
    servers: Mapping[str, ServerSpec]
    keys: Mapping[str, Key]  # by lower-case sha256
    issuers: Mapping[str, Issuer]  # by id, in the file's order
    anonymous: bool
    search: bool  # list a find tool and a call tool in place of every tool
    admins: frozenset[str]  # the people who may use the console's other pages
    visibility: RuleSet
    authorization: RuleSet
    approval: RuleSet
    limits: RuleSet
    labels: RuleSet
    results: RuleSet
    reveal: RuleSet
    keeping: Keeping
    notifications: Mapping[str, Receiver]  # by id
    decision_services: Mapping[str, DecisionService]
    secrets: frozenset[str] = field(repr=False)  # the credentials that we hold for servers
    _bearings: dict[tuple[object, ...], Bearing] = field(default_factory=dict, init=False, repr=False)

    def bearing(self, names: frozenset[str], kind: Kind, server: str, name: str) -> Bearing:
        if (found := self._bearings.get(key := (names, kind, server, name))) is None:
            found = Bearing.of(*(rules.select(*key) for rules in self._on_calls))
            if len(self._bearings) >= MOST_CACHED:
                self._bearings.clear()
            if len(name) <= LONGEST_CACHED_NAME:
                self._bearings[key] = found
        return found

    @property
    def _on_calls(self) -> tuple[RuleSet, ...]:
        return self.authorization, self.approval, self.limits, self.labels, self.results

    def forget(self) -> None:
        """Drop what was looked up. A call that waits may keep its policy for minutes after a reload."""
        self._bearings.clear()
        for rules in (self.visibility, *self._on_calls, self.reveal):
            rules.forget()

    def local_url(self, port: int | None = None) -> str:
        """Where the gateway answers on its own machine."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"{'https' if self.tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port or self.port}"

    def person(self, credential: str, id_: str, groups: Sequence[str]) -> Caller | None:
        """Who someone that was let in earlier is today, if their key or their issuer's mark still stands."""
        if key := self.keys.get(credential):
            return key.holder if key.kind == "person" and time.time() < key.expires else None
        issuer = self.issuers.get(issuer_in(credential))
        if issuer is None or issuer.mark != credential:
            return None
        theirs = {key.holder.id for key in self.keys.values() if key.kind == "person" and key.holder.person == id_}
        return Caller(id_, tuple(groups), id_, aliases=tuple(sorted(theirs)))


@dataclass(slots=True)
class InForce:
    """The policy of this moment. A reload replaces it whole."""

    policy: Policy


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
