"""The gateway's parts, put together, kept tidy, and taken down in order."""

import asyncio
import logging
import time
from functools import partial
from typing import TYPE_CHECKING

from gateway.approval.desk import Desk
from gateway.approval.inbox import Inbox
from gateway.audit.log import AuditLog
from gateway.audit.maskers import Maskers
from gateway.audit.redaction import FINGERPRINTS, Redactor
from gateway.authentication.authenticator import Authenticator
from gateway.authoring import memos
from gateway.authoring.marks import marks
from gateway.authorization.labels import Labels
from gateway.authorization.meter import Meter
from gateway.authorization.services import Services
from gateway.background import Background
from gateway.config.auth import OAuth
from gateway.config.policy import InForce, Policy, Remote
from gateway.console import api
from gateway.console.parts import Parts
from gateway.console.signin import SignIn
from gateway.endpoint.mcp import McpEndpoint
from gateway.pipeline import Pipeline
from gateway.relay import filing, parked
from gateway.relay.dues import Dues
from gateway.relay.records import Records
from gateway.relay.states import States
from gateway.relay.switchboard import Switchboard
from gateway.relay.tasks import Tasks
from gateway.store.database import Database, StoreError
from gateway.store.secret import Secret
from gateway.telemetry.settings import from_environment
from gateway.telemetry.station import Telemetry
from gateway.upstream.fleet import Fleet
from gateway.upstream.surroundings import Surroundings
from gateway.visibility.views import Views

if TYPE_CHECKING:
    from gateway.notifications.notifier import Notifier
    from gateway.upstream.accounts.keeper import Keeper

log = logging.getLogger("gateway")

READY_AFTER = 10.0
LINGER = 5.0
SHUTDOWN_GRACE = 10.0
TIDY_INTERVAL = 0.5


def surroundings(policy: Policy, secret: Secret, database: Database) -> Surroundings:
    maskers = Maskers(policy.secrets)
    redactor = Redactor(secret.key(FINGERPRINTS), maskers.for_logs)
    audit = AuditLog(database.state, secret, database)
    return Surroundings(audit, redactor, maskers, database, [policy.state, *policy.files])


class Gateway:
    _accounts: Keeper | None
    _notifier: Notifier | None = None

    def __init__(self, policy: Policy, local_url: str) -> None:
        self.in_force = in_force = InForce(policy)
        exports = from_environment()  # before anything is opened, since it can fail
        database = Database(policy.state, policy.database)
        secret = Secret.load(database, create=True)
        database.join()
        self.around = around = surroundings(policy, secret, database)
        around.audit.adopt(policy.keeping)  # so that a copy starts with the first record
        self.telemetry = Telemetry(exports, around.audit, around.redactor, around.database.replica)
        self._local_url = local_url
        self.fleet = Fleet(around)
        self._authenticator = authenticator = Authenticator(in_force, around.audit)
        around.token_of = authenticator.token_of
        self._desk = desk = Desk(in_force, around.database, around.audit, around.redactor, secret)
        records, states = Records(around.audit, around.redactor, desk), States(secret, database.replica)
        self._tasks = tasks = Tasks(self.fleet, records, secret)
        self._views = views = Views(in_force, self.fleet)
        self._labels = labels = Labels(around.database, around.audit)
        self._meter, self._services = Meter(around.database), Services()
        dues = Dues(self._meter, labels, records)
        pipeline = Pipeline(
            in_force, authenticator, views, desk, records, states, tasks, dues, self._services, local_url
        )
        self._switchboard = Switchboard(states, self.telemetry)
        self.mcp = McpEndpoint(pipeline, self._switchboard, self.fleet, secret)
        self.signin = SignIn(in_force, authenticator, around, secret, local_url)
        self._secret, self._accounts = secret, None
        self.api = api.build(
            Parts(in_force, around, self.signin, Inbox(desk), labels, lambda: self._accounts, lambda: self._stopping)
        )
        self.background = Background()
        self._started, self._stopping = time.monotonic(), False
        self.telemetry.metrics.watch_servers(lambda: {id_: server.state for id_, server in self.fleet.servers.items()})
        self.telemetry.metrics.gauge("ready", "Whether /readyz answers 200.", lambda: int(self.is_ready))
        self.adopt(policy)
        for loop in (around.audit.run, self._switchboard.run, self._keep_tidy):
            self.background.start(loop())

    def adopt(self, policy: Policy) -> None:
        """Put a policy in force. There is no await here, so no call meets half of it."""
        grants = [spec.reach.grant for spec in policy.servers.values() if isinstance(spec.reach, Remote)]
        if self._accounts is None and any(isinstance(grant, OAuth) for grant in grants):
            # This brings in the SDK and Authlib, which no other gateway should pay for.
            from gateway.upstream.accounts.keeper import Keeper

            self._accounts = Keeper(self.in_force, self.around, self._secret, lambda: self.signin.base_url)
            self.around.accounts = self._accounts.source
        if self._notifier is None and policy.notifications:
            from gateway.notifications.notifier import Notifier

            self._notifier = Notifier(self.in_force, self.around.audit, lambda: self.base_url)
            self._desk.listen(self._notifier.hear)
        recalled = self.fleet.recall(policy.servers)
        # A full disk must not keep a revoked key alive. No call runs until this record has been written.
        self.around.audit.note({"event": "policy.loaded", "policy": policy.revision, "marks": marks(policy)})
        self.around.audit.adopt(policy.keeping)
        self.around.maskers.adopt(policy.secrets)
        self.around.private_paths[:] = policy.state, *policy.files
        self.in_force.policy.forget()
        self.in_force.policy = policy
        self._authenticator.tokens.adopt(policy, self.base_url)
        self.fleet.apply(policy.servers, recalled)
        self.mcp.cut_off_revoked()
        memos.forget()

    @property
    def base_url(self) -> str:
        """Never taken from a request: `Host` and forwarding headers are the client's to choose."""
        return self.in_force.policy.public_url or self._local_url

    @property
    def is_ready(self) -> bool:
        tried = all(server.tried.is_set() for server in self.fleet.servers.values())
        if tried:
            # A server that is added later does not take a working gateway out of service.
            self._started = -READY_AFTER
        return not self._stopping and self.around.audit.is_writable and time.monotonic() >= self._started + READY_AFTER

    async def _keep_tidy(self) -> None:
        reported = None
        while True:
            try:
                self._authenticator.failures.flush()
                self._authenticator.tokens.tend()
                self.mcp.cut_off_revoked()
                for line in self._switchboard:
                    parked.tend(line, self.in_force.policy, self._authenticator, self._views)
                self.mcp.hub.tend()
                self.mcp.sessions.tidy()
                if self._accounts:
                    await self._accounts.tend()
                await self.fleet.tend()
                await self._desk.tidy(self._tasks.running_calls, partial(filing.is_outdated, self.fleet))
                await self._tasks.tidy()
                await self._meter.tidy()
                await self._labels.tidy()
                reported = None
            except Exception as error:
                if reported != (reported := str(error)):
                    log.error("Housekeeping failed: %s", error, exc_info=not isinstance(error, StoreError))
            await asyncio.sleep(TIDY_INTERVAL)

    async def linger(self) -> None:
        """Fail readiness and serve on, so that a load balancer turns away before the listener closes."""
        self._stopping, until = True, time.monotonic() + LINGER
        # A gateway that runs alone has nobody to hand over to, and stays only for calls in flight.
        while time.monotonic() < until and (
            self.around.database.is_shared or not all(line.attended or line.parked for line in self._switchboard)
        ):
            await asyncio.sleep(0.02)

    async def drain(self, serving: asyncio.Task[None]) -> None:
        """End streams and waits at once, and give calls that have been sent some time to finish."""
        self._stopping, deadline = True, time.monotonic() + SHUTDOWN_GRACE
        # While it serves, a request whose body was still arriving can become a line.
        while ((lines := list(self._switchboard)) or not serving.done()) and time.monotonic() < deadline + 1:
            for line in lines:
                # With the listener closed, the answer to a question can come only through another replica.
                is_stranded = line.parked and not self.around.database.is_shared
                if line.attended or is_stranded or time.monotonic() > deadline:
                    line.abort("shutdown")
            await asyncio.sleep(0.02)

    async def close(self) -> None:
        for background in (self.background, self.mcp.hub.background, self._authenticator.tokens.background):
            await background.stop()
        await self.mcp.passing.close()
        await self._tasks.close()
        await self.fleet.close()
        await self._desk.close()
        if self._notifier:
            await self._notifier.close()
        await self._meter.background.finish()
        await self._labels.background.finish()
        await self._services.close()
        if self._accounts:
            await self._accounts.background.finish()
        self._authenticator.failures.flush(now=True)
        self.around.audit.close()
        self.around.database.close()
        await self.telemetry.close()
