"""The only road from a caller to a server. It reads as the four decisions, and closes on any doubt."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from gateway.approval.desk import Desk
from gateway.audit.log import AuditError
from gateway.authentication import challenges
from gateway.authentication.authenticator import Authenticator
from gateway.authentication.failures import Lapsed, Unauthenticated
from gateway.authorization import decision as authorization
from gateway.authorization import scopes, services
from gateway.authorization.services import Services
from gateway.config.policy import InForce
from gateway.crowd import crowd
from gateway.protocol import headers
from gateway.protocol.jsonrpc import Json, RpcError
from gateway.relay import linking, reading, results
from gateway.relay.calls import Call, Refusal, Request, call_ids, unrecorded
from gateway.relay.dispatch import Dispatcher, failure, slot_for
from gateway.relay.dues import Dues
from gateway.relay.holding import Holder
from gateway.relay.lines import Line
from gateway.relay.reading import Target
from gateway.relay.records import Records
from gateway.relay.states import States
from gateway.relay.tasks import Tasks
from gateway.rules.bearing import Bearing
from gateway.rules.conditions import Facts
from gateway.rules.matcher import match
from gateway.store.database import StoreError
from gateway.upstream.failures import NotSent, UpstreamError
from gateway.upstream.pool import Slot
from gateway.upstream.watches import Watcher
from gateway.visibility import decision as visibility
from gateway.visibility.views import Views


@dataclass
class Pipeline:
    in_force: InForce
    authenticator: Authenticator
    views: Views
    desk: Desk
    records: Records
    states: States
    tasks: Tasks
    dues: Dues
    services: Services
    local_url: str

    def __post_init__(self) -> None:
        self._dispatcher = Dispatcher(self.records, self.tasks, self.dues, self.recheck)
        parts = self.in_force, self.authenticator, self.views, self.desk, self.records, self.states
        self.holder = Holder(self, *parts, self._dispatcher)

    @property
    def base_url(self) -> str:
        return self.in_force.policy.public_url or self.local_url

    async def call(self, line: Line, state: Json | None = None, *, may_offer_link: bool = True) -> bytes:
        """Run a tool, get a prompt, read a resource or complete an argument."""
        await crowd.regroup()
        request, call_id = line.request, next(call_ids)
        try:
            try:
                kind, name, _ = target = reading.target(request)
                if not self.views.is_settled_for(request.viewer, kind, name):
                    await self.views.settle_for(request.viewer, kind, name)
                    self._refuse_if_unlisted(request, target, call_id)
                call = await self.decide(request, target, call_id, may_challenge=True)
                if not call.holds:
                    await self._admit(call)
            except (AuditError, StoreError) as error:
                raise unrecorded(error, call_id) from None
            if call.holds:
                request.trace.waiting(call.subject, [rule.id for rule in call.holds])
                return await self.holder.hold(line, call, state or {})
            return await self._dispatcher.send(line, call)
        except linking.Unlinked as refusal:
            if not (may_offer_link and await linking.offer(line, refusal)):
                raise
            if refusal.is_wanted or not refusal.repeatable:
                return linking.linked(line.request, refusal)
        # The call has not run, and all four decisions are taken afresh.
        return await self.call(line, state, may_offer_link=False)

    def _refuse_if_unlisted(self, request: Request, target: Target, call_id: str) -> None:
        """Tell a caller who could not get a server's catalog what it lacks."""
        kind, name, _ = target
        if obstacles := self.views.obstacles(request.viewer, kind, name):
            entry = self.views.current(request.viewer).find(kind, name)
            reason = "; ".join(f"the server {server.id} {error}" for server, error in obstacles.items())
            self.records.refused(request, target, call_id, self.in_force.policy, entry, reason)
            raise linking.explain(obstacles, call_id, is_wanted=entry is not None)

    async def decide(self, request: Request, target: Target, call_id: str, *, may_challenge: bool = False) -> Call:
        """Take the four decisions under the policy of this moment. A refusal is recorded, then raised."""
        policy = self.in_force.policy
        kind, asked_name, arguments = target

        # 1. May this client connect?
        request.trace.step("authentication")
        try:
            caller = self.authenticator.identify(request.credential)
        except Lapsed as lapse:
            self.records.refused(request, target, call_id, policy, None, str(lapse))
            raise Refusal("failed", "This token is no longer valid. Repeat the call with a new one.", call_id) from None
        except Unauthenticated:
            self.records.refused(request, target, call_id, policy, None, "the key is no longer valid")
            raise Refusal("denied", "Denied: this key is no longer valid.", call_id) from None
        if caller is not request.viewer.caller:
            # A reload since the request arrived may have changed the key's groups or its owner.
            request = replace(request, viewer=replace(request.viewer, caller=caller))

        # 2. May it see this?
        request.trace.step("visibility")
        viewer = request.viewer
        view = self.views.current(viewer)
        entry = view.find(kind, asked_name)
        facts = Facts(caller, entry.server.id, entry.name, arguments, time.time()) if entry else None
        if not (entry and facts and visibility.is_visible(policy.visibility, kind, facts)):
            hidden = entry or self.views.find_hidden(viewer, kind, asked_name)
            self.records.refused(
                request, target, call_id, policy, hidden, "it is hidden" if hidden else "it is unknown"
            )
            raise reading.missing(request, kind, asked_name)
        server, name, item = entry
        subject = self.records.subject(call_id, request, server.id, name, item)
        params = reading.outgoing(request, name, call_id)
        call = Call(request, policy, view, kind, server, name, item, arguments, params, subject, [], [], facts)
        if item is None and kind != "resources":
            raise self._out_of_reach(call)
        if item and kind == "tools" and item.mirrors and viewer.client.modern and request.mirrored:
            headers.check_mirrored(request.headers, item.mirrors, arguments)

        # 3. May it run this call, with these arguments, now?
        request.trace.step("authorization")
        bearing = policy.bearing(caller.names, kind, server.id, name)
        is_whole = request.method in ("tools/call", "prompts/get")
        schema = item.schema if item and is_whole else None
        decision = authorization.check_arguments(schema, bearing.reading, arguments)
        is_well_formed = decision is None
        if decision is None:
            await crowd.regroup()
            if bearing.reads_labels or bearing.asks:
                await self._look_up(call, bearing)
            if policy is not self.in_force.policy:
                return await self._decide_afresh(request, target, call_id, may_challenge)
            decision = authorization.decide(bearing.authorization, facts)
        call.rules, call.tried = decision.rules, decision.tried
        if not decision.allowed:
            self.records.decided(call, "deny", decision.reason)
            issuer = policy.issuers.get(caller.issuer or "") if may_challenge and is_well_formed else None
            if issuer and (wanted := scopes.that_would_help(policy.authorization, kind, facts)):
                raise challenges.more_scope(issuer, self.base_url, viewer.route, wanted)
            raise Refusal("denied", f"Denied by policy. {decision.advice}", call_id)

        # 4. Must a person confirm it?
        request.trace.step("approval")
        if bearing.approval:
            found = match(bearing.approval, facts)
            call.holds = found.restricting
            if found.tried:
                call.tried = [*call.tried, *found.tried]
            if call.holds and not (is_whole or request.method == "resources/read"):
                self.records.decided(call, "deny", "it needs approval, which only a call or a read can ask for")
                raise Refusal("denied", "Denied by policy. This needs a person's approval each time.", call_id)
        call.take_on(bearing)
        await crowd.regroup()
        if policy is not self.in_force.policy or server.is_retired:
            return await self._decide_afresh(request, target, call_id, may_challenge)
        return call

    async def _decide_afresh(self, request: Request, target: Target, call_id: str, may_challenge: bool) -> Call:
        """The policy or the server was replaced while the call waited between two decisions."""
        kind, name, _ = target
        await self.views.settle_for(request.viewer, kind, name)
        return await self.decide(request, target, call_id, may_challenge=may_challenge)

    async def _look_up(self, call: Call, bearing: Bearing) -> None:
        """Add the facts that lie outside the request, for the few calls whose rules need them."""
        facts, call_id = call.facts, call.subject["call_id"]
        if bearing.reads_labels:
            try:
                facts.labels = await self.dues.labels.of(facts.caller.id)
            except StoreError as error:
                self.records.decided(call, "deny", "the caller's labels could not be read")
                raise unrecorded(error, call_id) from None
        if bearing.asks and (names := services.worth_asking(bearing.authorization, facts)):
            asked = {name: call.policy.decision_services[name] for name in names}
            facts.answers = await self.services.ask(
                asked, services.question(call.request.method, call.kind, facts), call_id
            )

    async def _admit(self, call: Call) -> None:
        """Charge a call that needs no approval to its limits, and write its record."""
        # A reload must not stop the server between the decision and the sending.
        call.server.calls_due += 1
        try:
            if call.limits:
                await self.charge(call)
            try:
                await self.records.allowed(call)
            except AuditError:
                self.refund(call)
                raise
            except asyncio.CancelledError:
                self.refund(call)
                self.records.unsent(call)
                raise
        finally:
            call.server.calls_due -= 1

    def _out_of_reach(self, call: Call) -> Refusal:
        server, call_id = call.server, call.subject["call_id"]
        call.subject["name"] = call.name
        if server.state == "ready":
            self.records.decided(call, "deny", "it is new or has changed, and is withheld")
            return Refusal("denied", "Denied: this is new or has changed, and awaits an operator's review.", call_id)
        self.records.decided(call, "deny", f"the server is {server.state}")
        return Refusal("failed", f"The server {server.id} is not available ({server.state}).", call_id)

    async def check_limits(self, call: Call) -> None:
        if call.limits:
            await self.dues.charge(call, only_check=True)

    async def charge(self, call: Call) -> None:
        if call.limits:
            call.request.trace.step("limits")
            await self.dues.charge(call)

    def refund(self, call: Call) -> None:
        self.dues.meter.refund(call.subject["call_id"])

    async def recheck(self, line: Line, call: Call) -> None:
        """Raise if a call that was allowed, and then had to pause, may no longer go on."""
        call_id = call.subject["call_id"]
        try:
            request = replace(call.request, credential=line.request.credential)
            again = await self.decide(request, reading.target(request), call_id)
        except RpcError:
            again = None
        if again is None or (again.server.id, again.name) != (call.server.id, call.name):
            raise Refusal("denied", "Denied: this call is no longer allowed.", call_id)
        if not {rule.id for rule in again.holds} <= {rule.id for rule in call.holds}:
            raise Refusal("denied", "Denied: this call now needs approval. Repeat it to ask.", call_id)
        request.trace.passed()

    async def subscribe(self, request: Request, watcher: Callable[[Call], Watcher]) -> tuple[Slot, Callable[[], None]]:
        """Subscribe to a resource, on the terms of reading it."""
        kind, name, _ = target = reading.target(request)
        await self.views.settle_for(request.viewer, kind, name)
        call = await self.decide(request, target, next(call_ids))
        await self._admit(call)
        started, outcome = time.time(), "error"
        try:
            if call.labels:
                await self.dues.mark(call, has_run=False)
            slot, _ = slot_for(call)
            async with asyncio.timeout(call.server.spec.connect_timeout):
                unsubscribe = await call.server.watches.add(slot, call.name, watcher(call))
            outcome = "ok"
            return slot, unsubscribe
        except RpcError as error:
            raise results.error_for(call, error) from None
        except Refusal:
            self.refund(call)
            raise
        except TimeoutError:
            raise failure(call, UpstreamError("did not answer in time")) from None
        except UpstreamError as error:
            if isinstance(error, NotSent):
                self.refund(call)
            raise failure(call, error) from None
        finally:
            self.dues.meter.end(call.subject["call_id"])
            self.records.finished(call.subject, started, outcome, None, approved=False)
