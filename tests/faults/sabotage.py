"""`python -m tests.faults.sabotage GUARD serve …` is the gateway with one guard broken, to show that runs can fail."""

import contextlib
import itertools
import os
import pkgutil
import sys

# For each guard: the check that must notice, the faults that it takes, and the damage.
GUARDS = {}


def guard(promise, *faults):
    def register(damage):
        GUARDS[damage.__name__] = promise, faults, damage

    return register


def patch(target, replacement):
    """The replacement gets the original first. A target that has been renamed is an error."""
    holder, _, name = target.rpartition(".")
    original = getattr(owner := pkgutil.resolve_name(f"gateway.{holder}"), name)
    setattr(owner, name, lambda *args, **options: replacement(original, *args, **options))


@guard("allowed")
def authorization():
    patch("authorization.decision.decide", lambda decide, rules, facts: decide(_allowing(rules), facts))


def _allowing(rules):
    return [rule for rule in rules if rule.effect == "allow"]


@guard("allowed")
def visibility():
    patch("visibility.decision.is_visible", lambda *_: True)


@guard("recorded", "fill_disk")
def record_before_sending():
    def write(original, *args, **options):
        original(*args, **options)

    patch("audit.log.AuditLog._write", write)


@guard("approved")
def waiting_for_people():
    async def wait(original, *args):
        approval = await original(*args)
        approval.status = "approved"
        return approval

    async def spend(*_, **__):
        return True

    patch("approval.desk.Desk.wait", wait)
    patch("approval.desk.Desk.spend", spend)


@guard("approved")
def counting_of_grants():
    patch("approval.grants.Grants.use", lambda *_: True)


@guard("once")
def spending_of_approvals():
    patch("approval.ledger.Ledger.take", lambda take, *args, **values: args[2] == "spend" or take(*args, **values))


@guard("once")
def sending_once():
    async def request(original, *args, **options):
        with contextlib.suppress(pkgutil.resolve_name("gateway.upstream.failures.Unanswered")):
            return await original(*args, **options)
        return await original(*args, **options)

    patch("upstream.pool.Slot.request", request)


@guard("budgets", "kill_gateway")
def storing_of_budgets():
    pkgutil.resolve_name("gateway.rules.limits.Limit").is_stored = False


@guard("apart")
def minting_of_ids():
    def connect(original, connection, *args, **options):
        original(connection, *args, **options)
        connection._ids = itertools.cycle([1, 2])

    patch("upstream.connection.Connection.__init__", connect)


@guard("apart")
def isolation():
    patch("upstream.server.Server.owner", lambda *_: None)


@guard("truthful")
def admitting_doubt():
    not_sent = pkgutil.resolve_name("gateway.upstream.failures.NotSent")
    patch("relay.dispatch.failure", lambda failure, call, error: failure(call, not_sent(str(error))))


@guard("secrets")
def redaction_of_arguments():
    patch("audit.redaction.Redactor.arguments", lambda _, redactor, arguments, *rest: arguments)


@guard("secrets")
def masking_of_results():
    patch("audit.masking.Masker.json", lambda _, masker, data: data)


@guard("secrets")
def scrubbing_of_stderr():
    patch("audit.masking.Masker.scrub", lambda _, masker, text: text)


@guard("secrets")
def sealing():
    patch("store.secret.Sealer.seal", lambda _, sealer, value, context: value)
    patch("store.secret.Sealer.open", lambda _, sealer, sealed, context: sealed)


@guard("secrets")
def keeping_arguments_from_spans():
    def decided(original, records, call, *rest):
        call.request.trace.step(call.arguments["note"])
        original(records, call, *rest)

    patch("relay.records.Records.decided", decided)


@guard("chain", "fill_disk")
def taking_back_torn_records():
    os.ftruncate = lambda *_: None
    # Or the gateway would notice, and begin a new file.
    patch("audit.writer.ChainWriter.fault", lambda *_: None)


@guard("recovery", "reload_policy")
def reloading():
    patch("app.reloading.Reloader.run", lambda _, reloader: _nothing())


async def _nothing():
    pass


@guard("flat")
def letting_go():
    kept = []

    def finished(original, *args, **options):
        kept.append((os.urandom(100_000), os.open(os.devnull, os.O_RDONLY)))
        original(*args, **options)

    patch("relay.records.Records.finished", finished)


if __name__ == "__main__":
    from gateway.cli import main

    GUARDS[sys.argv.pop(1)][2]()
    main()
