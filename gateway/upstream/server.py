"""One server: kept alive by a supervisor, and presented to each client in the era that suits both."""

import asyncio
import contextlib
import hashlib
import logging
import time
from functools import cached_property
from typing import Any, Literal

from gateway.background import Background, first_of
from gateway.config.policy import Launch, ServerSpec
from gateway.protocol import eras, jsonrpc
from gateway.protocol.eras import Client, Profile
from gateway.protocol.jsonrpc import Json
from gateway.rules.callers import Caller
from gateway.upstream.catalog import Catalog, fetch
from gateway.upstream.connection import Connection
from gateway.upstream.credentials.source import NoCredentials
from gateway.upstream.dialer import Dialer
from gateway.upstream.failures import NotSent, UpstreamError
from gateway.upstream.greeting import WrongEra
from gateway.upstream.pool import SHORT_WAIT, Pool, Slot
from gateway.upstream.shelf import PATIENCE, Shelf
from gateway.upstream.surroundings import News, Owner, Surroundings
from gateway.upstream.watches import Watches

log = logging.getLogger("gateway.servers")

State = Literal["starting", "ready", "restarting", "down", "failed", "disabled", "stopped"]
HEALTH_INTERVAL = 30.0
# A process that lived this long starts its count of failures afresh.
_STABLE_AFTER = 30.0
_GRANTS = {"elicitation": {"form"}, "sampling": eras.SAMPLING, "roots": {"roots"}}


class Server:
    def __init__(self, spec: ServerSpec, around: Surroundings) -> None:
        self.id, self.spec, self._around = spec.id, spec, around
        self.longest_timeout = spec.timeout  # a call in flight keeps the one that it was sent with
        self.is_local = isinstance(spec.reach, Launch)
        self.state: State = "starting"
        self.is_retired = False  # it was removed or replaced, and is in no current view
        self.calls_due = 0  # allowed, and about to take a connection
        self.last_error: UpstreamError | None = None
        self.last_error_at = 0.0
        self.version: str | None = None
        self.tried = asyncio.Event()
        self.awaited_until = time.monotonic() + PATIENCE
        self.dialer = Dialer(spec, around)
        self.pool = Pool(self.dialer, around, self._hear, self._ended, self.blame)
        self.shelf = Shelf(self.dialer, self.pool, around)
        self.watches = Watches()
        self._modern_only = self._attributes = False
        self._profiles: dict[Client, Profile] = {}
        self._supervision = Background()
        self._nudge = asyncio.Event()
        self._attempt: asyncio.Future[None] = asyncio.Future()
        self._next_attempt = 0.0

    @cached_property
    def identity(self) -> str:
        """Changes when the id comes to mean another program or URL, and not when a credential is rotated."""
        reach = self.spec.reach
        where = [reach.command, reach.args, str(reach.cwd)] if isinstance(reach, Launch) else reach.url
        return hashlib.sha256(jsonrpc.encode([self.id, where])).hexdigest()

    def profile(self, client: Client) -> Profile:
        if (profile := self._profiles.get(client)) is None:
            profile = self._profiles[client] = self._profile(client)
        return profile

    def _profile(self, client: Client) -> Profile:
        spec = self.spec
        granted = {ability for kind in spec.may_ask for ability in _GRANTS.get(kind, ())}
        if spec.link_hosts and "form" in granted:
            granted.add("url")
        abilities = client.abilities - (eras.QUESTIONS - granted)
        unattributable = spec.isolation == "shared" and not self._attributes
        if self.version == eras.MODERN and (client.modern or self._modern_only or unattributable):
            return Profile(True, abilities if client.modern else abilities - {"tasks"})
        if spec.isolation == "shared":
            # Servers remember roots, so even a question that can be attributed would serve the next caller.
            abilities -= eras.QUESTIONS if unattributable else {"roots"}
        return Profile(False, abilities - {"tasks"})

    def owner(self, caller: Caller, session: str | None, profile: Profile) -> Owner | None:
        # A modern HTTP server holds nothing for a connection, so there is nothing to keep apart.
        if self.spec.isolation == "shared" or (profile.modern and not self.is_local):
            return None
        return Owner(caller.id, session if self.spec.isolation == "session" else None)

    def catalog(self, client: Client, caller: Caller, session: str | None) -> Catalog:
        profile = self.profile(client)
        return self.shelf.catalog(self.owner(caller, session, profile), profile)

    def obstacle(self, caller: Caller, session: str | None) -> UpstreamError | None:
        """What kept this caller, in particular, from the catalog."""
        return None

    def needs_catalog(self, client: Client, caller: Caller | None = None, session: str | None = None) -> bool:
        return self.state == "ready" and self.shelf.is_missing(self.profile(client))

    async def fetch_catalog(self, client: Client, caller: Caller | None = None, session: str | None = None) -> None:
        profile = self.profile(client)
        task = self.shelf.load(None, profile).task
        await asyncio.wait([task])
        # Only trying shows whether a modern server speaks the old era too.
        error = None if task.cancelled() else task.result()
        if isinstance(error, WrongEra) and self.version == eras.MODERN and not profile.modern:
            self._modern_only = True
            if slot := self.pool.slots.get((None, profile)):
                self.pool.reclaim(slot)
            self.adjust(self.spec)
            await self.fetch_catalog(client)

    async def settle(self, client: Client, caller: Caller, session: str | None) -> None:
        """Wait until catalogs that are on their way have come, or have kept us waiting too long."""
        while not self.tried.is_set() and time.monotonic() < self.awaited_until:
            await asyncio.sleep(0.02)
        for _ in ("the caller's era", "the other, if the server refuses that one"):
            profile = self.profile(client)
            waiting: list[asyncio.Task[Any]] = []
            if self.needs_catalog(client):
                self.shelf.load(None, profile)
                waiting.append(self.shelf.background.start(self.fetch_catalog(client)))
            owners = {None, self.owner(caller, session, profile)}
            loads = [load for owner in owners if (load := self.shelf.loads.get((owner, profile)))]
            patience = max((load.awaited_until for load in loads), default=0) - time.monotonic()
            if patience > 0:
                await asyncio.wait(waiting + [load.task for load in loads], timeout=patience)
            if self.profile(client) == profile:
                return

    async def fullest_catalogs(self) -> list[Catalog]:
        """What it would offer a client that can do everything. These are neither pinned nor served."""
        found = []
        for modern in {False, self.version == eras.MODERN}:
            profile = Profile(modern, eras.QUESTIONS | {"apps"} | ({"tasks"} if modern else set()))
            slot = Slot(None, profile, lambda slot: self.dialer.dial(slot.profile, lambda *_: None))
            try:
                with contextlib.suppress(UpstreamError, TimeoutError):
                    slot.connection = await slot.connect()
                    found.append(await asyncio.wait_for(fetch(slot, profile, 0), self.spec.connect_timeout))
            finally:
                await slot.close()
        return found

    def adjust(self, spec: ServerSpec) -> None:
        """Take on settings that need no restart."""
        self.spec = self.dialer.spec = spec
        self.longest_timeout = max(self.longest_timeout, spec.timeout)
        self._profiles.clear()
        self._around.changed()

    def doubt(self) -> None:
        """A call could not get through, so check on a remote server now."""
        if not self.is_local:
            self._nudge.set()

    def tend(self, ended_sessions: set[str]) -> None:
        self.pool.sweep(ended_sessions)

    def _ended(self, slot: Slot) -> None:
        self.shelf.ended(slot)

    def _hear(self, slot: Slot, method: str, params: Json) -> None:
        if method.endswith("/list_changed"):
            self.shelf.announced(slot, method)
        elif method == "notifications/resources/updated":
            self.watches.updated(slot, params)
        else:
            self._around.publish(News(self.id, slot.owner, method, params))

    def start(self) -> None:
        """A server is started once. A restart that an operator asks for makes a new one."""
        self.awaited_until = time.monotonic() + PATIENCE
        self._around.note("server.starting", self.id)
        self._supervision.start(self._supervise())

    async def stop(self, why: str, grace: float = 0) -> None:
        """End every connection, once calls in flight have had `grace` seconds to finish."""
        deadline = time.monotonic() + grace
        while time.monotonic() < deadline and (self.calls_due or any(s.calls for s in self.pool.slots.values())):
            await asyncio.sleep(0.05)
        self.pool.refusal = "was stopped"
        if self.state != "disabled":
            self._become("stopped", why)
        self._attempted()
        await self._supervision.stop()
        await self.shelf.background.stop()
        await self.pool.empty()
        self.pool.resident = None
        if self.is_retired:
            # A call that waits for an answer keeps its server for minutes yet.
            self.shelf.empty()
        await self.dialer.close()

    def blame(self, error: UpstreamError) -> None:
        """Keep an error for the operator, whichever of the server's connections met it."""
        # Being refused in one era is how we learn to use the other.
        if (isinstance(error, WrongEra) and self.state == "ready") or isinstance(error, NoCredentials):
            return
        if str(error) != str(self.last_error or "") or time.time() > self.last_error_at + 2 * HEALTH_INTERVAL:
            detail = error.detail.rpartition("\n")[2]
            log.warning("%s %s%s", self.id, error, f": {detail}" if detail else "")
        self.last_error, self.last_error_at = error, time.time()

    def _become(self, state: State, why: UpstreamError | str = "") -> None:
        changed, self.state = state != self.state, state
        if isinstance(why, UpstreamError):
            self.blame(why)
        if changed:
            self._around.note(f"server.{state}", self.id, str(why))
            self._around.changed()

    def _attempted(self) -> None:
        self.tried.set()
        self._attempt.set_result(None)
        self._attempt = asyncio.Future()

    async def _supervise(self) -> None:
        failures = 0
        while True:
            was_ready, began = False, time.monotonic()
            try:
                connection = await self._connect()
                self._become("ready")
                self._attempted()
                was_ready = True
                await self._attend(connection)
            except UpstreamError as error:
                if was_ready and not self.is_local:
                    # Most often a session has expired. The server is down only if a new handshake fails too.
                    failures = 0
                    await asyncio.sleep(max(0, began + 0.5 - time.monotonic()))
                    continue
                failures = 1 if was_ready and time.monotonic() - began > _STABLE_AFTER else failures + 1
                if self.is_local and failures > self.spec.restart.attempts:
                    self.pool.refusal = "has failed, and is not restarted until an operator asks"
                    self._become("failed", error)
                    log.error("%s is not tried again until `mcp-gateway servers restart %s`", self.id, self.id)
                    return self._attempted()
                self._become("restarting" if self.is_local else "down", error)
                if not was_ready:
                    self._attempted()
                await self._rest(self.spec.restart.pause(failures))

    async def _rest(self, seconds: float) -> None:
        self._next_attempt = time.monotonic() + seconds
        self._nudge.clear()
        # However many calls ask for it, a check comes no sooner than this.
        await asyncio.sleep(min(seconds, 0.25))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._nudge.wait(), max(0, self._next_attempt - time.monotonic()))

    async def _connect(self) -> Connection:
        def hear(method: str, params: Json) -> None:
            if self.pool.resident and self.pool.resident.live:
                self._hear(self.pool.resident, method, params)

        connection = await self.dialer.dial(None, hear)
        connection.ended.add_done_callback(lambda _: self._around.background.start(connection.close()))
        base = Profile(connection.modern)
        resident = self.pool.resident
        if resident is None or resident.profile != base:
            for slot in list(self.pool.slots.values()):
                self.pool.reclaim(slot)
            resident = self.pool.resident = self.pool.slots[None, base] = Slot(None, base, self._await_supervisor)
        resident.connection, self.shelf.base = connection, base
        self.version, self._attributes = connection.version, connection.transport.attributes
        self._profiles.clear()
        await self._check(connection, quietly=False)
        return connection

    async def _check(self, connection: Connection, *, quietly: bool) -> None:
        """Fetch the catalog, which also shows that the server is well."""
        refresh = asyncio.ensure_future(self.shelf.refresh(None, Profile(connection.modern), quietly=quietly))
        refresh.add_done_callback(lambda _: refresh.cancelled() or refresh.exception())
        try:
            await first_of(refresh, connection.ended)
        finally:
            refresh.cancel()
        if refresh.done() and (error := refresh.exception()):
            connection.lost(error if isinstance(error, UpstreamError) else NotSent("could not be checked"))
        if connection.ended.done():
            raise connection.ended.result()

    async def _attend(self, connection: Connection) -> None:
        """Raise when the connection has ended."""
        if self.is_local:
            raise await asyncio.shield(connection.ended)
        connection.ended.add_done_callback(lambda _: self._nudge.set())
        while True:
            await self._rest(HEALTH_INTERVAL)
            if connection.ended.done():
                raise connection.ended.result()
            await self._check(connection, quietly=True)

    async def _await_supervisor(self, slot: Slot) -> Connection:
        """Only the supervisor reconnects the resident slot, so that calls cannot defeat its back-off."""
        self.doubt()
        soon = not self.is_local or self._next_attempt - time.monotonic() < SHORT_WAIT
        deadline = time.monotonic() + self.spec.connect_timeout
        attempt = self._attempt
        while soon and not (self.pool.refusal or slot.live or attempt.done()) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        if connection := slot.live:
            return connection
        raise NotSent(self.pool.refusal or str(self.last_error or "is not available"))
