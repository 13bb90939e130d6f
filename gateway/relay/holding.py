"""A call that needs approval, from its filing to its sending."""

import asyncio
import math
import time
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from gateway.approval import display
from gateway.approval.desk import Desk, Ticket, TooManyWaiting
from gateway.approval.lifecycle import OPEN
from gateway.audit.log import AuditError
from gateway.authentication.authenticator import Authenticator
from gateway.config.policy import InForce
from gateway.protocol.jsonrpc import Json, RpcError, encode, mapping
from gateway.relay import filing, offering, reading, rounds, waiting
from gateway.relay.calls import Call, Refusal, Request, complete, unrecorded
from gateway.relay.deferring import Deferrer
from gateway.relay.dispatch import Dispatcher, failure, slot_for
from gateway.relay.held_tasks import HeldTask
from gateway.relay.lines import Line
from gateway.relay.reading import Target
from gateway.relay.records import Records
from gateway.relay.states import States
from gateway.relay.tasks import Tasks
from gateway.store.database import StoreError
from gateway.upstream.failures import UpstreamError
from gateway.visibility.views import Views


class Road(Protocol):
    """The pipeline, to which a held call goes back for every decision. A refusal is recorded, then raised."""

    tasks: Tasks

    @property
    def base_url(self) -> str: ...

    async def decide(self, request: Request, target: Target, call_id: str) -> Call: ...

    async def recheck(self, line: Line, call: Call) -> None: ...

    async def check_limits(self, call: Call) -> None:
        """Refuse a call that its limits would stop now, so that nobody is asked in vain."""

    async def charge(self, call: Call) -> None: ...

    def refund(self, call: Call) -> None:
        """Take back the charge, if there is one, of a call that was not sent."""


@dataclass
class Holder:
    road: Road
    in_force: InForce
    authenticator: Authenticator
    views: Views
    desk: Desk
    records: Records
    states: States
    dispatcher: Dispatcher

    def __post_init__(self) -> None:
        self.deferrer = Deferrer(self.desk, self.road.tasks.held, self._resume)

    async def hold(self, line: Line, call: Call, state: Json) -> bytes:
        ticket = filing.ticket_for(self.desk, call)
        if call.policy.notifications:
            # `reveal` rules judge the caller too, of whom an approval keeps only the id.
            ticket.content["summary"] = self.records.arguments(call.policy, call.kind, call.facts, call.item)
        # A server could otherwise pass this off as the answer to a question of its own.
        mapping(call.request.params.get("inputResponses")).pop(offering.KEY, None)
        return await self._see_through(line, call, ticket, state, None)

    async def _resume(self, line: Line, task: HeldTask) -> bytes:
        """Run the call that a task stands for, under that approval and no other."""
        call_id = task.subject["call_id"]
        line.attend()
        try:
            if (ticket := await self.desk.claim(call_id)) is None:
                raise waiting.pending(call_id, self.road.base_url)
            try:
                params = {"arguments": ticket.content["params"].get("arguments"), **task.params}
                line.request = request = replace(line.request, params=params)
                await self.views.settle_for(request.viewer, "tools", params["name"])
                call = await self._decide_again(request, ticket)
            except BaseException:
                await self.desk.leave(ticket, sent=False)
                raise
        except (AuditError, StoreError) as error:
            raise unrecorded(error, call_id) from None
        return await self._see_through(line, call, ticket, {"round": math.inf}, task.id)

    async def _file(self, call: Call, ticket: Ticket, state: Json) -> bool:
        """Whether people are now being asked about this call for the first time."""
        fresh = call.subject["call_id"]
        await self.road.check_limits(call)
        await self.desk.enter(ticket, state.get("held"))
        approval = ticket.approval
        call.subject["call_id"] = approval.call_id
        if approval.call_id != state.get("held") and not approval.grant_id:
            self.records.decided(call, "hold")
        return approval.call_id == fresh and not approval.grant_id

    async def _as_task(self, call: Call, ticket: Ticket) -> bytes | None:
        """A task in place of the wait, if the client takes one."""
        client, approval = call.request.viewer.client, ticket.approval
        is_wanted = client.modern and "tasks" in client.abilities and approval.status == "pending"
        # A legacy client that asks for a task expects one even when the approval has been given.
        is_wanted |= rounds.wants_task(call) and approval.status in OPEN and not approval.grant_id
        if call.kind != "tools" or not is_wanted:
            return None
        task = await self.deferrer.defer(call, approval)
        self.records.audit.note({"event": "task.created", **task.subject})
        shown = self.deferrer.held.described(task, self.road.base_url)
        return encode(complete(shown | {"resultType": "task"} if client.modern else {"task": shown}, client))

    async def _see_through(self, line: Line, call: Call, ticket: Ticket, state: Json, task_id: str | None) -> bytes:
        """Wait for people, then decide everything again, spend the approval, and send the call that they saw."""
        hold, sent, is_offered = 0 if task_id else waiting.hold_time(call), False, False
        until = time.monotonic() + hold
        line.attend()
        try:
            if task_id is None:
                is_new = await self._file(call, ticket, state)
                if task := await self._as_task(call, ticket):
                    return task
                if is_offered := is_new and hold > 0 and offering.is_due(call):
                    link = display.link(ticket.approval.call_id, self.road.base_url)
                    if call.request.viewer.client.modern:
                        return waiting.with_link(call, ticket.approval, state, self.states, link)
                    offering.open_for(line, call.subject, link)
            while True:
                line.held = True
                approval = await self.desk.wait(ticket, until)
                line.held = False
                if is_offered and approval.status != "pending":
                    is_offered = False
                    offering.close_for(line, call.subject)
                if approval.status != "approved":
                    return waiting.still_waiting(call, approval, hold, state, self.states, self.road.base_url)
                if await self._was_replaced(call):
                    call = await self._decide_again(call.request, ticket)
                slot, profile = slot_for(call)
                with slot:
                    # The tool is compared as the very connection that will run it describes it.
                    await call.server.shelf.refresh(slot.owner, profile)
                    if self.authenticator.has_lapsed(call.request.credential):
                        return waiting.needs_new_token(call, state, self.states)
                    call = await self._decide_again(call.request, ticket)
                    await slot_for(call)[0].connect()
                    await self.road.charge(call)
                    if await self.desk.spend(ticket, call.holds, call.request.viewer.caller.person):
                        break
                    self.road.refund(call)
            filing.release(call, ticket)
            if task_id:
                call.subject["task_id"] = task_id
            self.records.decided(call, "allow")
            await self.records.audit.sync()
            if call.policy is not self.in_force.policy:
                # It was reloaded while the disk was busy.
                await self.road.recheck(line, call)
            line.attended, sent = False, True
            return await self.dispatcher.send(line, call)
        except TooManyWaiting:
            self.records.decided(call, "deny", "too many of this caller's calls are waiting for approval")
            text = "Too many of your calls are waiting for approval, or were cancelled lately. Try again later."
            raise Refusal("limited", text, call.subject["call_id"]) from None
        except UpstreamError as error:
            raise failure(call, error) from None
        except (AuditError, StoreError) as error:
            if sent:
                raise
            raise unrecorded(error, ticket.approval.call_id) from None
        except asyncio.CancelledError:
            if sent or line.cause != "shutdown" or ticket.spent:
                raise
            raise waiting.pending(ticket.approval.call_id, self.road.base_url) from None
        finally:
            if call.approvers and not sent:
                self.records.unsent(call)
            if not sent:
                self.road.refund(call)
            left = self.desk.leave(ticket, sent=sent)
            if not sent:
                # Or a quick repeat at another replica would find the call still claimed.
                await left

    async def _was_replaced(self, call: Call) -> bool:
        """Whether a reload or a restart has retired the call's server while people thought."""
        viewer, (kind, name, _) = call.request.viewer, reading.target(call.request)
        await self.views.settle_for(viewer, kind, name)
        entry = self.views.current(viewer).find(kind, name)
        return entry is None or entry.server is not call.server

    async def _decide_again(self, request: Request, ticket: Ticket) -> Call:
        call_id = ticket.approval.call_id
        try:
            call = await self.road.decide(request, reading.target(request), call_id)
            if filing.digest(self.desk, call) != ticket.approval.digest:
                self.records.decided(call, "deny", "the tool or its server changed after it was approved")
                text = "Denied: the tool changed after this call was approved. Repeat the call to ask again."
                raise Refusal("denied", text, call_id)
        except (Refusal, RpcError) as error:
            # A server that is down for a moment is no reason to ask people again.
            if not (isinstance(error, Refusal) and error.status == "failed"):
                self.desk.withdraw(ticket, "the call was no longer allowed when it came to run")
            raise
        return call
