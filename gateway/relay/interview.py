"""What a server says during a call, on its way to that call's client."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gateway.audit.log import AuditError
from gateway.masking import rules as masking
from gateway.protocol import eras, jsonrpc
from gateway.protocol.eras import Profile
from gateway.protocol.jsonrpc import Json, RpcError, mapping
from gateway.relay import questions
from gateway.relay.calls import Call, Refusal
from gateway.relay.lines import Line
from gateway.relay.questions import DECLINED, KINDS, Declined
from gateway.relay.records import Records
from gateway.rules.matcher import Rule
from gateway.store.database import StoreError
from gateway.telemetry.trace import Trace

log = logging.getLogger("gateway")

MOST_QUESTIONS_AT_ONCE = 64


class Interview:
    # Turns a server's own task id into ours, where the call has become a task.
    public_task: Callable[[Any], str | None] | None = None
    round = 0

    def __init__(
        self,
        line: Line,
        call: Call,
        profile: Profile,
        records: Records,
        recheck: Callable[[Line, Call], Awaitable[None]],
    ) -> None:
        self.line, self.call, self.profile = line, call, profile
        self._records, self._recheck = records, recheck

    @property
    def burden(self) -> int:
        line = self.line
        # Only these three can be parked, and only a client that is there can be asked.
        unfit = line.request.reply.gone or line.request.method in ("completion/complete", "tasks/get")
        return 1_000_000 * unfit + 1000 * line.questions_open + line.questions_asked

    @property
    def trace(self) -> Trace:
        return self.line.request.trace

    @property
    def wants_progress(self) -> bool:
        return self.line.progress_token is not None

    def progress(self, params: Json) -> None:
        if masked := masking.in_passing(self.call.checks, eras.passing(params)):
            self.line.progress(masked)

    @property
    def _masks(self) -> Sequence[Rule]:
        return masking.of_server(self.call.policy.results, self.call.facts.caller.names, self.call.server.id)

    def wants_log(self, level: object) -> bool:
        return eras.is_logged(level, self.line.request.log_level)

    def log(self, params: Json) -> None:
        if self.wants_log(params.get("level")) and (masked := masking.in_passing(self._masks, eras.passing(params))):
            self.line.notify("notifications/message", masked)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.line.pauses += 1
        try:
            yield
        finally:
            self.line.pauses -= 1

    async def answer(self, method: str, params: Json) -> Json:
        """Answer a legacy server's own request."""
        if method not in KINDS:
            self._records.question(self.call.subject, "unknown", "decline", "there is no such kind of question")
            raise RpcError(jsonrpc.METHOD_NOT_FOUND, "Method not found.")
        self.line.questions_asked += 1
        key = f"question-{self.line.questions_asked}"
        try:
            answer = (await self.ask({key: {"method": method, "params": params}}))[key]
        except Refusal as refusal:
            self.line.abort(refusal)
            answer = DECLINED if method == "elicitation/create" else None
        if answer is None:
            raise RpcError(jsonrpc.INVALID_REQUEST, "The request was declined.")
        related = mapping(params.get("_meta")).get(eras.RELATED_TASK)
        return answer | {"_meta": answer.get("_meta", {}) | {eras.RELATED_TASK: related}} if related else answer

    async def ask(self, asked: Json, early: Json | None = None) -> dict[str, Json | None]:
        """Answers by key. Sampling and roots have no way to say "declined", so theirs is None.

        `early` holds answers that the client sent before it was asked.
        """
        shown, answers = self.screen(asked)
        given = {key: early.pop(key) for key in shown if early and key in early}
        if open_ := {key: question for key, question in shown.items() if key not in given}:
            self.line.asking = self.call
            try:
                given |= await self.line.ask(open_)
                if self.line.cause is None:
                    # A person can take minutes, and the call goes on only if it is still allowed.
                    await self.recheck()
            except asyncio.CancelledError:
                self.record(shown, "cancel", "it was withdrawn, or its call ended, before it was answered")
                raise
            except Refusal:
                self.record(shown, "decline", "its call may no longer go on")
                raise
            finally:
                if not self.line.questions_open:
                    self.line.asking = None
        return answers | {key: self.check(shown[key], given[key]) for key in shown}

    async def recheck(self) -> None:
        """Raise a refusal unless the call is known to be allowed still."""
        try:
            await self._recheck(self.line, self.call)
        except (AuditError, StoreError) as error:
            log.error("%s", error)
            text = "The gateway cannot write its records, so the call was stopped."
            raise Refusal("failed", text, self.call.subject["call_id"]) from None

    def record(self, shown: Json, action: str, reason: str = "") -> None:
        for question in shown.values():
            self._records.question(self.call.subject, KINDS[question["method"]], action, reason)

    def screen(self, asked: Json, *, record: bool = True) -> tuple[Json, dict[str, Json | None]]:
        """The questions to show, and our own answers to the rest."""
        shown: Json = {}
        answers: dict[str, Json | None] = {}
        request, spec = self.line.request, self.call.server.spec
        for key, question in asked.items():
            method, params = str(mapping(question).get("method")), mapping(mapping(question).get("params"))
            try:
                if len(shown) + self.line.questions_open >= MOST_QUESTIONS_AT_ONCE:
                    raise Declined("too many questions are open")
                if request.method == "completion/complete":
                    raise Declined("a completion may ask nothing")
                screened = questions.screen(spec, self.profile, request.viewer.client, method, params)
                related = mapping(mapping(params.get("_meta")).get(eras.RELATED_TASK)).get("taskId")
                if related and self.public_task and (task_id := self.public_task(related)):
                    screened["_meta"][eras.RELATED_TASK] = {"taskId": task_id}
                shown[key] = {"method": method, "params": masking.masked(self._masks, screened)}
            except Exception as error:
                answers[key] = self._decline(method, error, record)
        return shown, answers

    def check(self, question: Json, given: Any) -> Json | None:
        method = question["method"]
        try:
            answer = questions.checked(method, question["params"], given)
        except Exception as error:
            return self._decline(method, error, True)
        action = answer["action"] if method == "elicitation/create" else "accept"
        self._records.question(self.call.subject, KINDS[method], action)
        return answer

    def _decline(self, method: str, error: Exception, record: bool) -> Json | None:
        """Whatever went wrong, the server hears a plain no and its connection lives."""
        if not isinstance(error, Declined):
            log.error("A question could not be handled", exc_info=error)
        if record:
            reason = str(error) if isinstance(error, Declined) else "the gateway failed"
            self._records.question(self.call.subject, KINDS.get(method, "unknown"), "decline", reason)
        return DECLINED if method == "elicitation/create" else None

    def responses(self, asked: Json, answers: dict[str, Json | None]) -> Json:
        """Answers for a modern server, which has no error to take in place of one."""
        for key in [key for key, answer in answers.items() if answer is None]:
            if mapping(asked[key]).get("method") != "roots/list":
                text = f"The server {self.call.server.id} asked for input that could not be given to it."
                raise Refusal("failed", text, self.call.subject["call_id"])
            answers[key] = {"roots": []}
        return answers
