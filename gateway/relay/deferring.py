"""A held call that waits as a task. It moves on only when its caller asks after it, under that request's credential."""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from gateway.approval.desk import Desk
from gateway.approval.ledger import MOVED, Approval, Ledger
from gateway.approval.lifecycle import OPEN, SENT
from gateway.protocol.jsonrpc import INTERNAL_ERROR, RpcError
from gateway.relay import offering, waiting
from gateway.relay.calls import Call, Refusal, Request
from gateway.relay.held_tasks import HeldTask, HeldTasks
from gateway.relay.lines import Line
from gateway.relay.runs import Run
from gateway.relay.switchboard import Switchboard
from gateway.store.database import StoreError

Release = Callable[[Line, HeldTask], Awaitable[bytes]]

# For so long after a poll its caller counts as waiting, and an identical call is a second call.
PATIENCE = 30.0
# How long after its approval expires a task can still say what became of it.
AFTERLIFE = 24 * 3600
RETRY_AFTER = 1.0


class Deferrer:
    def __init__(self, desk: Desk, held: HeldTasks, release: Release) -> None:
        self._desk, self.held, self._release = desk, held, release
        held.database.subscribe(MOVED, held.wakeups.wake)

    async def defer(self, call: Call, approval: Approval) -> HeldTask:
        task = HeldTask.for_call(call, approval.expires_at + AFTERLIFE)
        task.offers_link = offering.is_due(call)

        def work(ledger: Ledger) -> None:
            self.held.add(ledger.db, task)
            _keep(ledger, ledger.get(approval.call_id), ledger.now + PATIENCE)

        await self._desk.transact(work)
        return task

    async def _change[T](self, task: HeldTask, step: Callable[[Ledger, HeldTask], T]) -> T | None:
        """Take a step with the task as the store has it. None if it is gone."""

        def work(ledger: Ledger) -> T | None:
            stored = self.held.get(ledger.db, task.subject["caller"], task.id)
            return step(ledger, stored) if stored else None

        return await self._desk.transact(work)

    async def advance(self, request: Request, task: HeldTask, switchboard: Switchboard) -> HeldTask | None:
        """The task once it has caught up with its approval. If that has been given, the call has been started."""

        def step(ledger: Ledger, task: HeldTask) -> tuple[HeldTask, bool]:
            approval = self._catch_up(ledger, task)
            if approval and approval.kept_until < ledger.now + PATIENCE * 2 / 3:
                _keep(ledger, approval, ledger.now + PATIENCE)
            if is_due := bool(approval and approval.status == "approved"):
                task.status, task.offers_link = "running", False
                self.held.save(ledger.db, task)
            return task, is_due

        async def work() -> HeldTask | None:
            now, is_due = await self._change(task, step) or (None, False)
            if now and is_due:
                run = self.held.runs[now.id] = Run(now.created_at, lambda: self.held.wakeups.wake(now.id))
                self.held.background.start(self._run(request, now, run, switchboard))
            return now

        # A poll that gives up must not leave the task marked as running with nothing to run it.
        return await self.held.background.see_through(work, StoreError)

    def _catch_up(self, ledger: Ledger, task: HeldTask) -> Approval | None:
        """The task's approval while the task waits for it. Ends a task whose approval has closed."""
        was_running, call_id = task.status == "running", task.subject["call_id"]
        if task.has_ended or (was_running and task.replica in self.held.database.living(ledger.db)):
            return None
        approval = ledger.get(call_id)
        if approval and approval.status in OPEN:
            if was_running:
                task.status = "waiting"
                self.held.save(ledger.db, task)
            return approval
        if approval is None or approval.status not in SENT:
            refusal = waiting.closed(call_id, approval)
            if approval and approval.status == "rejected":
                ledger.change(approval, reported=True, kept_until=0)
        elif was_running:
            text = "The gateway stopped before this call was answered. It may have run, so check before repeating it."
            refusal = Refusal("failed", text, call_id)
        else:
            text = "An identical call of yours took this approval over and was sent. This task did not send it again."
            refusal = Refusal("failed", text, call_id)
        self.held.end(ledger.db, task, refusal)
        return None

    async def _run(self, poll: Request, task: HeldTask, run: Run, switchboard: Switchboard) -> None:
        viewer = replace(poll.viewer, client=task.client, route=task.route)
        meta = {key: poll.meta[key] for key in ("traceparent", "tracestate") if key in poll.meta}
        request = replace(poll, viewer=viewer, session=None, method="tools/call", params=task.params, meta=meta)
        refusal: Refusal | None = None

        async def release(line: Line) -> bytes | None:
            nonlocal refusal
            run.line = line
            try:
                return None if run.is_cancelled else await self._release(line, task)
            except Refusal as error:
                refusal = error
                return None

        try:
            await switchboard.serve(replace(request, reply=run, log_level=None, mirrored=False), release)
        except RpcError as error:
            refusal = Refusal("pending", error.message, task.subject["call_id"])
        is_cut_off = bool(run.line and run.line.cause in ("shutdown", "revoked"))
        is_put_off = bool(refusal and refusal.status == "pending")
        if is_put_off and not is_cut_off:
            # Whatever stood in its way is given time to pass, since a blocked `tasks/result` tries again at once.
            await asyncio.sleep(RETRY_AFTER)

        def conclude(ledger: Ledger, task: HeldTask) -> None:
            approval = ledger.get(task.subject["call_id"])
            if task.status != "running" or task.replica != self.held.database.replica:
                return
            if run.is_cancelled and (is_put_off or is_cut_off or not (refusal or run.outcome)):
                self._cancel(ledger, task, approval)
            elif is_put_off or (is_cut_off and not (approval and approval.status in SENT)):
                task.status = "waiting"
                self.held.save(ledger.db, task)
            else:
                # An approval that was not spent is left to a repeat, as after any held call.
                _keep(ledger, approval, 0)
                self.held.end(ledger.db, task, refusal or run.outcome or RpcError(INTERNAL_ERROR, "No answer came."))

        def work(ledger: Ledger) -> None:
            if stored := self.held.get(ledger.db, task.subject["caller"], task.id):
                conclude(ledger, stored)
            else:
                self.held.remove(ledger.db, task.id)

        while True:
            try:
                await self._desk.transact(work)
                break
            except StoreError:
                if self.held.is_closing:
                    break
                await asyncio.sleep(RETRY_AFTER)
        if self.held.runs.get(task.id) is run:
            del self.held.runs[task.id]
        run.over.set()

    async def withdraw_offer(self, task: HeldTask) -> bool:
        """Whether the link was still on offer. It is offered once."""

        def step(ledger: Ledger, task: HeldTask) -> bool:
            if was_offered := task.offers_link and task.status == "waiting":
                task.offers_link = False
                self.held.save(ledger.db, task)
            return was_offered

        return bool(await self._change(task, step))

    async def cancel(self, task: HeldTask) -> HeldTask | None:
        """End a wait together with its approval. A call that is running is left to its replica."""

        def step(ledger: Ledger, task: HeldTask) -> HeldTask:
            if approval := self._catch_up(ledger, task):
                self._cancel(ledger, task, approval)
            return task

        return await self._change(task, step)

    def _cancel(self, ledger: Ledger, task: HeldTask, approval: Approval | None) -> None:
        if approval and approval.status in OPEN:
            ledger.take(approval, "cancel", reason="its caller cancelled the task")
        was_sent = approval and approval.status in SENT
        task.status = "cancelled"
        task.message = "Cancelled. The call may have run." if was_sent else "Cancelled, so the call did not run."
        self.held.save(ledger.db, task)


def _keep(ledger: Ledger, approval: Approval | None, until: float) -> None:
    if approval and approval.status in OPEN:
        ledger.change(approval, kept_until=until)
