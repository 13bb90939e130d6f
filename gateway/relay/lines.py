"""A line is the client's end of one piece of work. It outlives its HTTP request when a call is parked.

A legacy client is asked questions on the open stream. A modern one gets them as an `input_required` result, while
the work stays parked in the first request's task, and its retry lends the line a new reply.
"""

import asyncio
import math
import secrets
import time
from typing import Any, Literal

from msgspec import Struct, field

from gateway.protocol import jsonrpc
from gateway.protocol.jsonrpc import Json, RpcError, mapping
from gateway.relay.calls import Call, Refusal, Request
from gateway.relay.states import LIFETIME, States

Cause = Literal["cancelled", "timeout", "unanswered", "revoked", "shutdown"] | Refusal
KEEP_ALIVE_INTERVAL = 3.0
MOST_PARKED_PER_CALLER = 256


class Parking:
    """Parked lines by caller and single-use token."""

    def __init__(self, states: States) -> None:
        self.states = states
        self.lines: dict[str, dict[str, Line]] = {}


class Line(Struct, eq=False):
    request: Request
    _parking: Parking
    quiet_since: float
    _task: asyncio.Task[Any] | None = field(default_factory=asyncio.current_task)
    cause: Cause | None = None
    deadline: float = math.inf
    # Whether the work stops when the client hangs up, and when its key is revoked. A legacy call that has been
    # sent does neither.
    attended: bool = False
    held: bool = False
    over: bool = False
    tool_failed: bool = False  # whether the result has isError
    questions_asked: int = 0
    # Open questions that went with another call, and may be this one's.
    pauses: int = 0
    _hold_ticks: int = 0
    _progress: float = -math.inf
    parked: str | None = None  # the token that resumes it
    asking: Call | None = None  # the call whose questions are open
    _open: dict[str, tuple[Json, asyncio.Future[Any]]] | None = None
    _outcome: bytes | RpcError | None = None

    def abort(self, cause: Cause) -> None:
        # A client that is still expected back must learn how its call ended, or it would send it again.
        if cause != "timeout" and not isinstance(cause, Refusal):
            self._unpark()
        if self.cause is None:
            self.cause = cause
            for _, answer in (self._open or {}).values():
                if not answer.done():
                    answer.set_result(None)
            if self._task and not self.over:
                self._task.cancel()

    def attend(self) -> None:
        """Notice at once, rather than at the next tick, if the client hangs up."""
        self.attended = True
        self.request.reply.watch(self._hung_up)
        if self.request.reply.gone:
            self._hung_up()
        if self.request.session and self.request.session.has_ended:
            self.abort("cancelled")

    def _hung_up(self) -> None:
        if self.request.reply.gone and not self.parked and (self.attended or self.request.viewer.client.modern):
            self.abort("cancelled")

    @property
    def questions_open(self) -> int:
        return len(self._open or ())

    @property
    def progress_token(self) -> object:
        return self.request.meta.get("progressToken")

    def tick(self, now: float, elapsed: float) -> None:
        if self._open or self.pauses:
            # The time that a person takes to answer is not the server's.
            self.deadline += elapsed
        if now > self.deadline and not (self.over or self.cause):
            self.abort("timeout")
        elif self.parked:
            if now > self.quiet_since + LIFETIME:
                self.abort("unanswered")
        else:
            self.request.reply.watch(self._hung_up)
            if now >= self.quiet_since + KEEP_ALIVE_INTERVAL:
                self.quiet_since = now
                self.keep_alive()

    def keep_alive(self) -> None:
        request, client = self.request, self.request.viewer.client
        if self.held and self.progress_token is not None and request.reply.can_push:
            # Some clients extend their deadline for progress, and for nothing else.
            self.progress({"progress": 0, "message": "Waiting for a person to approve this call."})
            self._hold_ticks += 1
            return
        may_be_asked = bool(client.abilities) and not client.modern
        more_may_come = self.attended or may_be_asked or bool(request.log_level) or self.progress_token is not None
        request.reply.keep_alive(as_stream=more_may_come)

    def notify(self, method: str, params: Json) -> bool:
        return not self.parked and self.request.reply.push(jsonrpc.notification(method, params))

    def progress(self, params: Json) -> None:
        """Progress must increase, so the server's counts on from what was sent while the call was held."""
        numbers = {
            k: params[k] + self._hold_ticks for k in ("progress", "total") if type(params.get(k)) in (int, float)
        }
        if self.progress_token is not None and numbers.get("progress", -math.inf) > self._progress:
            self._progress = numbers["progress"]
            self.notify("notifications/progress", params | numbers | {"progressToken": self.progress_token})

    async def ask(self, questions: dict[str, Json]) -> dict[str, Any]:
        """Put `{"method", "params"}` questions to the client. An answer is None where it could not be had."""
        self.questions_asked += len(questions)
        self._open = self._open or {}
        session = self.request.session
        ids = {key: f"gateway-{next(session.question_ids)}" if session else key for key in questions}
        answers: dict[str, asyncio.Future[Any]] = {key: asyncio.Future() for key in questions}
        self._open.update({ids[key]: (questions[key], answers[key]) for key in questions})
        try:
            if self._put(list(ids.values())):
                await asyncio.wait(answers.values(), timeout=LIFETIME)
                if not all(answer.done() for answer in answers.values()):
                    self.abort("unanswered")
            return {key: answer.result() if answer.done() else None for key, answer in answers.items()}
        finally:
            for key, id_ in ids.items():
                (self._open or {}).pop(id_, None)
                if session and session.questions.pop(id_, None) and not answers[key].done():
                    self.notify("notifications/cancelled", {"requestId": id_})

    def _put(self, ids: list[str]) -> bool:
        assert self._open
        if self.cause or (self.over and not self.parked):
            return False
        session = self.request.session
        if session is None:
            return bool(self.parked) or self._park()
        for id_ in ids:
            question, session.questions[id_] = self._open[id_]
            if not self.request.reply.push(jsonrpc.request(id_, question["method"], question["params"])):
                return False
        return True

    def _park(self) -> bool:
        parked = self._parking.lines.setdefault(self.request.viewer.caller.id, {})
        if len(parked) >= MOST_PARKED_PER_CALLER:
            return False
        self.parked, self.quiet_since = secrets.token_urlsafe(16), time.monotonic()
        parked[self.parked] = self
        self.request.reply.end(
            self._parking.states.input_required(self.request, {"line": self.parked}, self._unanswered())
        )
        return True

    def _unpark(self) -> None:
        if self.parked:
            del self._parking.lines[self.request.viewer.caller.id][self.parked]
            self.parked = None

    def _unanswered(self) -> Json:
        return {key: question for key, (question, answer) in (self._open or {}).items() if not answer.done()}

    def resume(self, retry: Request) -> None:
        """Take a modern client's answers, and its new reply."""
        self._unpark()
        self.request, self.quiet_since = retry, time.monotonic()
        self._hold_ticks, self._progress = 0, -math.inf
        for key, given in mapping(retry.params.get("inputResponses")).items():
            if key in self._unanswered() and self._open:
                self._open[key][1].set_result(given)
        if self._unanswered():
            self._park()
        elif self.over:
            retry.reply.end(self._outcome)

    async def deliver(self, outcome: bytes | RpcError | None) -> None:
        """Send the outcome, or keep it for the retry of a parked client."""
        self.over = True
        if self.parked:
            self._outcome = outcome
            for error in (outcome, self.cause):
                if isinstance(error, Exception):
                    # These lead to the call and all that it holds.
                    error.__traceback__ = error.__context__ = None
        else:
            await self.request.reply.finish(outcome)
