"""The audit records of a call."""

import time
from collections.abc import Callable

from gateway.approval.desk import Desk
from gateway.audit import batches
from gateway.audit.log import AuditLog
from gateway.audit.redaction import Redactor
from gateway.config.policy import Policy
from gateway.protocol.jsonrpc import Json
from gateway.relay.calls import Call, Request
from gateway.relay.reading import Target
from gateway.rules.callers import Caller
from gateway.rules.conditions import Facts
from gateway.rules.matcher import Kind, match
from gateway.telemetry.trace import trace_id
from gateway.upstream.catalog import Item
from gateway.visibility.decision import rules_for
from gateway.visibility.view import Entry

_NOTHING: frozenset[str] = frozenset()


class Records:
    def __init__(self, audit: AuditLog, redactor: Redactor, desk: Desk) -> None:
        self.audit, self.redactor, self._desk = audit, redactor, desk
        self.on_task_end: Callable[[str], None] = lambda call_id: None

    def subject(self, call_id: str, request: Request, server: str | None, name: str, item: Item | None) -> Json:
        """A name that no server declared was chosen by the caller, and could hold anything."""
        return {
            "call_id": call_id,
            "caller": request.viewer.caller.id,
            "server": server,
            "method": request.method,
            "name": item.name if item else self.redactor.fingerprint(name),
        }

    def arguments(self, policy: Policy, kind: Kind, facts: Facts, item: Item | None) -> object:
        reveal = _NOTHING
        if policy.reveal.rules and facts.server:
            rules = match(policy.reveal.select(facts.caller.names, kind, facts.server, facts.name), facts).granting
            reveal = _NOTHING.union(*(rule.arguments for rule in rules))
        if kind == "resources":
            return self.redactor.arguments(facts.args | {"uri": facts.name}, ("uri",), reveal)
        return self.redactor.arguments(facts.args, item.schema.declared if item else (), reveal)

    def decided(self, call: Call, decision: str, reason: str = "") -> None:
        """Raises if the record cannot be written, and then the call must not be sent."""
        self._write(call.request, self._decision(call, decision, reason))

    async def allowed(self, call: Call) -> None:
        """The same, for a call that needs no approval, and may share its write with others."""
        record = _traced(call.request, self._decision(call, "allow"))
        await batches.write(self.audit, record)
        call.request.trace.decided(record)

    def _decision(self, call: Call, decision: str, reason: str = "") -> Json:
        facts = call.facts
        record = {
            "event": "call.decided",
            **call.subject,
            "decision": decision,
            "rules": call.rules + [rule.id for rule in call.holds] if call.holds else call.rules,
            "policy": call.policy.revision,
            "arguments": self.arguments(call.policy, call.kind, facts, call.item),
        }
        if facts.caller.issuer:
            record["token"] = _token(facts.caller)
        if reason:
            record["reason"] = reason
        if facts.labels:
            record["labels"] = facts.labels
        if facts.answers:
            record["answers"] = facts.answers
        if call.tried:
            record["trial"] = [rule.id for rule in call.tried]
        if call.approvers:
            record["approvers"] = call.approvers
        return record

    def _write(self, request: Request, record: Json) -> None:
        self.audit.write(_traced(request, record))
        request.trace.decided(record)

    def refused(
        self, request: Request, target: Target, call_id: str, policy: Policy, entry: Entry | None, reason: str
    ) -> None:
        """Record a request that got no further than the second decision."""
        kind, name, arguments = target
        server, name, item = (entry.server.id, entry.name, entry.item) if entry else ("", name, None)
        facts = Facts(request.viewer.caller, server, name, arguments, time.time())
        hiding = rules_for(policy.visibility, kind, facts).restricting if entry else []
        self._write(
            request,
            {
                "event": "call.decided",
                **self.subject(call_id, request, server or None, name, item),
                "decision": "deny",
                "reason": reason,
                "rules": [rule.id for rule in hiding],
                "policy": policy.revision,
                "arguments": self.arguments(policy, kind, facts, item),
                **({"token": _token(facts.caller)} if facts.caller.issuer else {}),
            },
        )

    def finished(
        self,
        subject: Json,
        started: float,
        outcome: str,
        result: bytes | None,
        *,
        approved: bool,
        reason: str = "",
        evidence: str = "unchecked",
    ) -> None:
        record = {
            "event": "call.finished",
            **subject,
            "outcome": outcome,
            "evidence": evidence,
            "duration_ms": round((time.time() - started) * 1000, 2),
        }
        if result is not None:
            record["result"] = self.redactor.result(result)
        if reason:
            record["reason"] = reason
        batches.note(self.audit, record)
        if approved:
            self._desk.finish(subject["call_id"], outcome, evidence)
        if "task_id" in subject:
            self.on_task_end(subject["call_id"])

    def unsent(self, call: Call) -> None:
        reason = "it was stopped before it was sent"
        self.finished(call.subject, time.time(), "cancelled", None, approved=False, reason=reason)

    def question(self, subject: Json, kind: str, action: str, reason: str = "") -> None:
        why = {"reason": reason} if reason else {}
        self.audit.note({"event": "question.asked", **subject, "kind": kind, "action": action, **why})


def _traced(request: Request, record: Json) -> Json:
    if trace := trace_id(request.trace, request.meta, request.headers):
        record["trace_id"] = trace
    return record


def _token(caller: Caller) -> Json:
    """What rules know a token's holder by. A key's groups are in the policy."""
    return {"groups": caller.groups, "scopes": caller.scopes, "client": caller.client}
