"""Sending a call that has been allowed and recorded, and recording how it ended."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from msgspec import Raw

from gateway.protocol import jsonrpc
from gateway.protocol.eras import Profile
from gateway.protocol.jsonrpc import RpcError
from gateway.relay import polling, results, rounds, task_book
from gateway.relay.calls import Call, Refusal, complete
from gateway.relay.dues import Dues
from gateway.relay.interview import Interview
from gateway.relay.lines import Line
from gateway.relay.linking import Unlinked
from gateway.relay.records import Records
from gateway.relay.tasks import Tasks
from gateway.upstream.credentials.source import NeedsAccount
from gateway.upstream.failures import AtCapacity, NotSent, UpstreamError
from gateway.upstream.pool import Slot

_TRUE = Raw(b"true")


def slot_for(call: Call) -> tuple[Slot, Profile]:
    viewer, server = call.request.viewer, call.server
    profile = server.profile(viewer.client)
    return server.pool.slot(server.owner(viewer.caller, viewer.session, profile), profile), profile


def failure(call: Call, error: UpstreamError) -> Refusal:
    if isinstance(error, NeedsAccount):
        return Unlinked(call.server, error.link, call.subject["call_id"])
    call.server.doubt()
    if isinstance(error, NotSent):
        text = f"The server {call.server.id} {error}. The call did not run."
    else:
        text = f"The server {call.server.id} {error}. The call may have run, so check before repeating it."
    return Refusal("limited" if isinstance(error, AtCapacity) else "failed", text, call.subject["call_id"])


def _expects_task(call: Call) -> bool:
    """Whether a legacy client asked for a task that the gateway offered, and has yet to get one."""
    is_offered = "tasks" in call.request.viewer.client.abilities or bool(call.holds)
    return call.kind == "tools" and rounds.wants_task(call) and is_offered and "task_id" not in call.subject


class Dispatcher:
    def __init__(
        self, records: Records, tasks: Tasks, dues: Dues, recheck: Callable[[Line, Call], Awaitable[None]]
    ) -> None:
        self._records, self._tasks, self._dues, self._recheck = records, tasks, dues, recheck

    async def send(self, line: Line, call: Call) -> bytes:
        started, sent = time.time(), False
        outcome: str | None = "unknown"
        body, reason = None, ""
        try:
            slot, profile = slot_for(call)
            with slot:
                if not slot.live:
                    await slot.connect()
                if call.labels:
                    await self._dues.mark(call, has_run=False)
                sent, line.deadline = True, time.monotonic() + call.server.spec.timeout
                interview = Interview(line, call, profile, self._records, self._recheck)
                result, is_task = await rounds.run(interview, slot)
                if is_task:
                    made = polling.task_in(result, interview.profile)
                    client_follows = "tasks" in profile.abilities if profile.modern else rounds.wants_task(call)
                    if client_follows and call.kind == "tools":
                        task = await self._tasks.adopt(call, slot, profile, made, started)
                        outcome = None
                        described = task_book.masked(call.checks, task.described)
                        shown = described | {"resultType": "task"} if profile.modern else {"task": described}
                        return jsonrpc.encode(complete(shown, call.request.viewer.client))
                    result = await polling.follow(interview, slot, made)
            failed = result.get("isError")
            if call.checks and results.is_large(result):
                # Masking it could take seconds, which other calls must not wait for.
                result = await asyncio.to_thread(results.shape, call, call.request.method, result)
            else:
                result = results.shape(call, call.request.method, result)
            body = jsonrpc.encode(result)
            line.tool_failed = failed is True or failed == _TRUE
            outcome = "error" if line.tool_failed else "ok"
            if call.labels:
                # A label's time runs from the answer, however long that took.
                await self._dues.mark(call, has_run=True)
            if "task" in call.request.params and _expects_task(call):
                return await self._tasks.held.wrap(call, body)
            return body
        except RpcError as error:
            outcome, body = "error", jsonrpc.encode(error.body())
            if call.labels:
                await self._dues.mark(call, has_run=True)
            raise results.error_for(call, error) from None
        except polling.Cancelled:
            outcome, reason = "cancelled", "the server cancelled the task"
            raise
        except Refusal as refusal:
            if body is None:
                outcome, reason = "error", f"it was {refusal.status} midway" if sent else "it could not be sent"
            raise
        except UpstreamError as error:
            outcome, reason = "error" if isinstance(error, NotSent) else "unknown", f"the server {error}"
            failed_as = failure(call, error)
            sent = sent and bool(interview.round or not isinstance(error, NotSent))
            if isinstance(failed_as, Unlinked):
                failed_as.repeatable = not (call.approvers or sent)
            raise failed_as from None
        except asyncio.CancelledError:
            cause = line.cause
            outcome = "unknown" if sent and cause in (None, "timeout", "shutdown") else "cancelled"
            reason = f"it was {cause.status} midway" if isinstance(cause, Refusal) else cause or "shutdown"
            if isinstance(cause, Refusal):
                raise cause from None
            if cause in ("timeout", "shutdown"):
                late = f"did not answer within {call.server.spec.timeout:g} s"
                stopped = UpstreamError(late if cause == "timeout" else "was cut off as the gateway stopped")
                raise failure(call, stopped) from None
            raise
        finally:
            if outcome:
                if call.limits:
                    (self._dues.meter.end if sent else self._dues.meter.refund)(call.subject["call_id"])
                self._records.finished(
                    call.subject,
                    started,
                    outcome,
                    body,
                    approved=bool(call.approvers),
                    reason=reason,
                    evidence=call.evidence,
                )
