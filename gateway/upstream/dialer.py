"""Making a new, greeted connection to one server."""

import asyncio
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from gateway.config.policy import Launch, ServerSpec
from gateway.protocol.eras import Profile
from gateway.protocol.jsonrpc import Json
from gateway.upstream import greeting
from gateway.upstream.connection import Connection
from gateway.upstream.credentials.bearer import Bearer, source_for
from gateway.upstream.credentials.source import NoCredentials, Source
from gateway.upstream.failures import NotSent, Unanswered, UpstreamError
from gateway.upstream.greeting import WrongEra
from gateway.upstream.stdio import Stdio
from gateway.upstream.surroundings import Owner, Surroundings
from gateway.upstream.transport import Transport

if TYPE_CHECKING:
    from gateway.upstream.web import Origin

Notice = Callable[[str, Json], None]


class Dialer:
    def __init__(self, spec: ServerSpec, around: Surroundings) -> None:
        self.spec, self._around = spec, around
        self._origin: Origin | None = None
        self._deprecated = False

    @cached_property
    def source(self) -> Source | None:
        return source_for(self.spec, self._around)

    def bearer(self, owner: Owner | None) -> Bearer | None:
        caller = owner.principal if owner and self.spec.is_personal else None
        if self.spec.is_personal and caller is None:
            raise NoCredentials("is reached only on behalf of a caller")
        return Bearer(self.source, caller) if self.source else None

    async def dial(self, profile: Profile | None, on_notice: Notice, *, owner: Owner | None = None) -> Connection:
        """With no profile, find out the era and transport. Whatever goes wrong, no call has been sent."""
        if bearer := self.bearer(owner):
            # Before the clock starts, since a slow authorization server has a timeout of its own.
            await bearer.source.header(bearer.caller)
        try:
            async with asyncio.timeout(self.spec.connect_timeout):
                return await (self._attempt(profile, on_notice, owner) if profile else self._explore(on_notice, owner))
        except TimeoutError:
            raise NotSent(f"did not answer within {self.spec.connect_timeout:g} s of connecting") from None
        except Unanswered as error:
            raise NotSent(str(error), detail=error.detail) from error

    async def _explore(self, on_notice: Notice, owner: Owner | None) -> Connection:
        self._deprecated = False
        try:
            return await self._attempt(None, on_notice, owner)
        except greeting.SpeaksBoth:
            return await self._attempt(Profile(modern=True), on_notice, owner)
        except UpstreamError as error:
            # Some old servers crash on a first message other than `initialize`.
            crashed = isinstance(error, Unanswered) and error.status is None
            self._deprecated = isinstance(error, WrongEra) and error.status in (400, 404, 405)
            if not (crashed or self._deprecated):
                raise
            return await self._attempt(Profile(modern=False), on_notice, owner)

    async def _attempt(self, profile: Profile | None, on_notice: Notice, owner: Owner | None) -> Connection:
        around, transport, private = self._around, self._transport(owner), owner is not None
        connection = Connection(self.spec.id, transport, around.maskers, private=private, on_notice=on_notice)
        try:
            await connection.transport.open(connection)
            await (greeting.greet(connection, profile) if profile else greeting.probe(connection))
        except BaseException:
            around.background.start(connection.close())
            raise
        return connection

    def _transport(self, owner: Owner | None) -> Transport:
        reach = self.spec.reach
        if isinstance(reach, Launch):
            return Stdio(self.spec.id, reach, self._around.groups, self._around.private_paths)
        # aiohttp takes a while to import, and a gateway with only local servers never needs it.
        from gateway.upstream import http, web

        self._origin = self._origin or web.Origin(reach, self.spec.connect_timeout)
        transport = http.DeprecatedSse if self._deprecated else http.StreamableHttp
        return transport(self._origin, reach, self.bearer(owner))

    async def close(self) -> None:
        origin, self._origin = self._origin, None
        if origin:
            await origin.close()
