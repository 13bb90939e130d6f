"""A client may never come back to its parked call, which must not keep old policies and servers meanwhile."""

from msgspec.structs import replace

from gateway.authentication.authenticator import Authenticator
from gateway.authentication.failures import Unauthenticated
from gateway.config.policy import Policy
from gateway.relay import reading
from gateway.relay.dispatch import failure
from gateway.relay.lines import Line
from gateway.upstream.failures import Unanswered
from gateway.visibility.views import Views


def tend(line: Line, policy: Policy, authenticator: Authenticator, views: Views) -> None:
    """This decides nothing: the call is decided again when its answers come."""
    if not line.parked or (call := line.asking) is None:
        return
    if call.server.state == "stopped":
        line.abort(failure(call, Unanswered("was stopped")))
    elif call.policy is not policy and call.request.method in reading.CALLS:
        try:
            viewer = replace(call.request.viewer, caller=authenticator.identify(line.request.credential))
        except Unauthenticated:
            return
        kind, name, _ = reading.target(call.request)
        view = views.current(viewer)
        entry = view.find(kind, name)
        # All three or none, and only if they know the server, or a result could be judged by rules meant for another.
        if entry and entry.server is call.server and views.is_settled_for(viewer, kind, name):
            call.policy, call.view, call.facts = policy, view, replace(call.facts, caller=viewer.caller)
