"""All the servers, kept in step with the policy and with operators' orders. None waits for another."""

import asyncio
import socket
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from sqlalchemy import Connection

from gateway.background import Background
from gateway.config.policy import Launch, ServerSpec
from gateway.protocol import eras
from gateway.protocol.jsonrpc import Json
from gateway.store.database import DEPARTED
from gateway.upstream import orders, pins
from gateway.upstream.catalog import Catalog
from gateway.upstream.failures import NotSent
from gateway.upstream.orders import Standing
from gateway.upstream.personal import PersonalServer
from gateway.upstream.server import Server
from gateway.upstream.surroundings import Surroundings

_HOST = socket.gethostname()


def _containment(spec: ServerSpec) -> object:
    return spec.isolation, spec.is_personal, spec.reach.sandbox if isinstance(spec.reach, Launch) else None


def _needs_restart(old: ServerSpec, new: ServerSpec) -> bool:
    return (old.reach, old.isolation) != (new.reach, new.isolation)


class Fleet:
    def __init__(self, around: Surroundings) -> None:
        self.around = around
        self.servers: dict[str, Server] = {}
        self.ended_sessions: set[str] = set()
        self._specs: Mapping[str, ServerSpec] = {}
        self._replacing: dict[str, tuple[Server, asyncio.Task[None]]] = {}
        self._retiring: set[Server] = set()
        self._chores = Background()
        self._standings = around.database.transact(partial(orders.begin, around.database))
        self._pin_versions = around.database.transact(pins.versions)
        self._reported: dict[str, Json] = {}
        # What is on record as withheld may be what the other replica's copy of a server offered.
        around.database.subscribe(DEPARTED, lambda _: self._pin_versions.update(dict.fromkeys(self.servers, -1)))

    def recall(self, specs: Mapping[str, ServerSpec]) -> dict[str, Catalog]:
        """The names of the servers that `apply` will start. This can fail, and `apply` must not."""
        new = [n for n, spec in specs.items() if n not in self.servers or _needs_restart(self.servers[n].spec, spec)]
        return self.around.database.transact(lambda db: {n: pins.remembered(db, n) for n in new}) if new else {}

    def apply(self, specs: Mapping[str, ServerSpec], recalled: dict[str, Catalog]) -> None:
        self._specs = specs
        for name, (candidate, _) in list(self._replacing.items()):
            if specs.get(name) != candidate.spec:
                self._abandon_replacement(name)
        for name in self.servers.keys() - specs.keys():
            self._retire(self.servers.pop(name), "it was removed")
        for name, spec in specs.items():
            old = self.servers.get(name)
            if old and not _needs_restart(old.spec, spec):
                self._adjust(old, spec)
            # A change of sandbox or isolation is never rolled back: the old server is what it forbids.
            elif old and old.state == "ready" and _containment(old.spec) == _containment(spec):
                self._adjust(old, replace(spec, reach=old.spec.reach))
                if name not in self._replacing:
                    new = self._make(spec, recalled[name])
                    new.start()
                    self._replacing[name] = new, self._chores.start(self._replace(old, new))
            else:
                self._abandon_replacement(name)
                new = self.servers[name] = self._make(spec, recalled[name])
                if old:
                    self._retire(old, "it was replaced")
                if new.state == "starting":
                    new.start()
        self.around.changed()

    def _adjust(self, server: Server, spec: ServerSpec) -> None:
        if server.spec.pin != spec.pin:
            self._chores.start(server.shelf.screen_again())
        server.adjust(spec)

    def _make(self, spec: ServerSpec, claims: Catalog) -> Server:
        server = (PersonalServer if spec.is_personal else Server)(spec, self.around)
        server.shelf.fallback = claims
        if self._standings.get(spec.id, Standing()).disabled:
            server.state, server.pool.refusal = "disabled", "is disabled"
            server.tried.set()
            self.around.note("server.disabled", spec.id)
        return server

    async def _replace(self, old: Server, new: Server) -> None:
        """The old server carries on until the new one is ready, and for good if it fails to start."""
        await new.tried.wait()
        del self._replacing[new.id]
        # With the old one down as well, there is nothing to go back to.
        if new.state == "ready" or old.state != "ready":
            self.servers[new.id] = new
            self._retire(old, "it was replaced")
            self.around.changed()
            return
        self._retire(new, "it failed as a replacement")
        what = f"runs on as it was, since its replacement {new.last_error}"
        old.blame(NotSent(what, detail=new.last_error.detail if new.last_error else ""))
        self.around.note("server.rolled_back", new.id, f"its replacement {new.last_error}")

    def _abandon_replacement(self, name: str) -> None:
        if name in self._replacing:
            candidate, task = self._replacing.pop(name)
            task.cancel()
            self._retire(candidate, "it was no longer wanted as a replacement")

    def _retire(self, server: Server, why: str) -> None:
        async def retire() -> None:
            await server.stop(why, grace=server.longest_timeout)
            self._retiring.discard(server)

        self._set_aside(server)
        self._chores.start(retire())

    def _set_aside(self, server: Server) -> None:
        server.is_retired = True
        self._retiring.add(server)

    async def tend(self) -> None:
        """One round of housekeeping: reclaim idle connections, obey new orders, and report each server's state."""
        ended, self.ended_sessions = self.ended_sessions, set()
        for server in self.servers.values():
            server.tend(ended)
        standings, versions, claims = await self.around.database.run(self._read)
        self._standings = standings
        for name, server in list(self.servers.items()):
            if name in claims:
                self._obey(server, claims[name])
            elif versions.get(name, 0) != self._pin_versions.get(name, 0):
                self._chores.start(server.shelf.screen_again())
            else:
                server.shelf.catch_up()
        self._pin_versions = versions
        await self._report()

    def _read(self, db: Connection) -> tuple[dict[str, Standing], dict[str, int], dict[str, Catalog]]:
        """The orders, the pins' versions, and the names of each server that has a new order."""
        standings = orders.read(db)
        ordered = [name for name, now in standings.items() if now.order != self._standings.get(name, Standing()).order]
        return standings, pins.versions(db), {name: pins.remembered(db, name) for name in ordered}

    def _obey(self, old: Server, claims: Catalog) -> None:
        """The successor takes the place at once, so that calls wait for it, and starts when the old one has gone."""
        self._abandon_replacement(old.id)
        self._set_aside(old)
        leaving = [server for server in self._retiring if server.id == old.id]
        new = self.servers[old.id] = self._make(self._specs[old.id], claims)
        self.around.changed()

        async def succeed() -> None:
            await asyncio.gather(*(server.stop("an operator asked") for server in leaving))
            self._retiring.difference_update(leaving)
            if new.state == "starting" and self.servers.get(new.id) is new:
                new.start()

        self._chores.start(succeed())

    async def _report(self) -> None:
        now = {name: self._status(server) for name, server in self.servers.items()}
        database = self.around.database
        # Other replicas drop the reports of one that was cut off.
        filed = {name for name, standing in self._standings.items() if orders.reporter(database) in standing.status}
        news = {name: status for name, status in now.items() if status != self._reported.get(name) or name not in filed}
        if (gone := self._reported.keys() - now.keys()) or news:
            scrub = self.around.redactor.masker.scrub
            clean = {
                n: s | {k: s[k] and scrub(s[k])[-5000:] for k in ("last_error", "detail")} for n, s in news.items()
            }
            await database.run(partial(orders.report, database, statuses=clean | {name: {} for name in gone}))
        self._reported = now

    def _status(self, server: Server) -> Json:
        error = server.last_error
        return {
            "host": _HOST,
            "state": server.state,
            "era": server.version and ("modern" if server.version == eras.MODERN else "legacy"),
            "version": server.version,
            "tools": len(server.shelf.fallback.items["tools"]) if server.shelf.known else None,
            "connections": sum(slot.live is not None for slot in server.pool.slots.values()),
            "last_error": error and str(error),
            "last_error_at": error and time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(server.last_error_at)),
            "detail": error and error.detail,
            "obeyed": self._standings.get(server.id, Standing()).order,
        }

    async def close(self) -> None:
        await self._chores.stop()
        everyone = [*self.servers.values(), *self._retiring, *(new for new, _ in self._replacing.values())]
        await asyncio.gather(*(server.stop("the gateway stopped") for server in everyone))
        await self.around.background.finish()
        self.around.groups.close()
