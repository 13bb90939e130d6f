"""News for clients outside their calls, by a legacy GET stream or a modern `subscriptions/listen`."""

import asyncio
import contextlib
import hashlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from gateway.authentication.failures import Unauthenticated
from gateway.authorization.resources import may_read
from gateway.background import Background
from gateway.masking import rules as masking
from gateway.pipeline import Pipeline
from gateway.protocol import eras, jsonrpc
from gateway.protocol.jsonrpc import Json, RpcError
from gateway.relay.calls import Call, Refusal, Request, Session
from gateway.relay.lines import Line
from gateway.relay.questions import KINDS, public_link_id
from gateway.relay.task_book import Task
from gateway.rules.callers import Caller
from gateway.rules.conditions import Facts
from gateway.upstream.pool import Slot
from gateway.upstream.surroundings import News, Surroundings
from gateway.upstream.watches import Watcher
from gateway.visibility.view import View

MOST_STREAMS_PER_CALLER = 1024
MOST_SUBSCRIPTIONS_PER_CALLER = 256
STREAM_LIFETIME = 24 * 3600
# How long a legacy session keeps its subscriptions with no stream to hear them on.
UNHEARD_LIMIT = 600
RENEWAL_PAUSE = 5
_LONGEST_TRACEPARENT = 128
_SECTIONS = {"tools": ("tools",), "prompts": ("prompts",), "resources": ("resources", "templates")}


@dataclass(eq=False)
class Subscription:
    slot: Slot | None = None  # None while it is being made
    end: Callable[[], None] = lambda: None
    renew_after: float = math.inf  # never, while it is being made
    is_shared: bool = False  # whether other replicas know of it

    @property
    def is_broken(self) -> bool:
        return self.slot.closed if self.slot else self.is_shared


@dataclass(eq=False)
class Subscriber:
    request: Request  # the latest, for its viewer and credential; without its params or reply
    seen: dict[str, bytes]  # a digest of each kind of list, as its client last had it
    kinds: tuple[str, ...] = eras.LIST_KINDS
    subscriptions: dict[str, Subscription] = field(default_factory=dict)
    line: Line | None = None
    # Only while it has a line. A view holds servers and catalogs, and most sessions are abandoned without a word.
    view: View | None = None
    may_be_behind: bool = False  # whether it may have missed a change to its lists

    def tell(self, method: str, params: Json) -> None:
        if self.line is None:
            return
        params = eras.passing(params)
        if self.request.session is None:
            params.setdefault("_meta", {})[eras.SUBSCRIPTION] = self.request.id
        # A client that has stopped reading loses its stream, which tells it that it has missed something.
        if not self.line.notify(method, params):
            self.line.abort("cancelled")


class Hub:
    def __init__(self, pipeline: Pipeline, around: Surroundings) -> None:
        self._pipeline, self._around = pipeline, around
        self._by_caller: dict[str, set[Subscriber]] = {}
        self.of_session: dict[Session, Subscriber] = {}
        self._review_is_due = False
        self._digests: WeakKeyDictionary[View, dict[str, bytes]] = WeakKeyDictionary()
        self.background = Background()
        around.on_change.append(self._review_soon)
        around.on_news.append(self.hear)

    def join(self, request: Request) -> Subscriber:
        """A listen request's own subscriber, or the one of a legacy session."""
        subscriber = self.of_session.get(request.session) if request.session else None
        if subscriber is None:
            subscriber = Subscriber(request, self._digests_of(self._pipeline.views.current(request.viewer)))
            self._by_caller.setdefault(request.viewer.caller.id, set()).add(subscriber)
            if request.session:
                self.of_session[request.session] = subscriber
        # A session lasts a day, and must not keep a body that may be megabytes long, nor a closed connection.
        trace = str(request.meta.get("traceparent", ""))[:_LONGEST_TRACEPARENT]
        subscriber.request = replace(request, params={}, meta={"traceparent": trace}, reply=None)
        return subscriber

    def _digests_of(self, view: View) -> dict[str, bytes]:
        if view not in self._digests:
            lists = {kind: b"".join(map(view.encoded, sections)) for kind, sections in _SECTIONS.items()}
            self._digests[view] = {kind: hashlib.sha256(text).digest() for kind, text in lists.items()}
        return self._digests[view]

    def leave(self, subscriber: Subscriber) -> None:
        self._by_caller[subscriber.request.viewer.caller.id].discard(subscriber)
        for uri in list(subscriber.subscriptions):
            self.unsubscribe(subscriber, uri)
        if subscriber.line:
            subscriber.line.abort("cancelled")

    def session_ended(self, session: Session) -> None:
        if subscriber := self.of_session.pop(session, None):
            self.leave(subscriber)

    async def stream(self, subscriber: Subscriber, line: Line, acknowledgement: Json | None = None) -> None:
        """Deliver news until the client goes, or the stream's time is up."""
        mine = self._by_caller[line.request.viewer.caller.id]
        if subscriber.line:
            # A client opens a second stream when it takes the first for dead.
            subscriber.line.abort("cancelled")
        elif sum(other.line is not None for other in mine) >= MOST_STREAMS_PER_CALLER:
            raise RpcError(jsonrpc.REFUSED, f"This caller has {MOST_STREAMS_PER_CALLER} streams open.", status=429)
        view = self._pipeline.views.current(subscriber.request.viewer)
        subscriber.line, subscriber.view = line, view
        try:
            line.attend()
            if acknowledgement is None:
                line.keep_alive()
            else:
                subscriber.tell("notifications/subscriptions/acknowledged", {"notifications": acknowledgement})
            for kind in subscriber.kinds if subscriber.may_be_behind else ():
                if kind in view.capabilities:
                    subscriber.tell(f"notifications/{kind}/list_changed", {})
            self._review(subscriber)
            await asyncio.sleep(STREAM_LIFETIME)
        finally:
            if subscriber.line is line:
                subscriber.line = subscriber.view = None

    async def subscribe(self, subscriber: Subscriber, uri: str) -> None:
        if uri in subscriber.subscriptions:
            return
        mine = self._by_caller[subscriber.request.viewer.caller.id]
        if sum(len(other.subscriptions) for other in mine) >= MOST_SUBSCRIPTIONS_PER_CALLER:
            raise RpcError(jsonrpc.REFUSED, f"This caller has {MOST_SUBSCRIPTIONS_PER_CALLER} subscriptions.")
        subscription = subscriber.subscriptions[uri] = Subscription()
        try:
            await self._establish(subscriber, uri, subscription)
            subscription.renew_after = 0
        except BaseException:
            if subscriber.subscriptions.get(uri) is subscription:
                del subscriber.subscriptions[uri]
            raise

    async def _establish(self, subscriber: Subscriber, uri: str, subscription: Subscription) -> None:
        request = replace(subscriber.request, method="resources/subscribe", params={"uri": uri})
        watcher = partial(self._watcher, subscriber, uri)
        subscription.slot, subscription.end = await self._pipeline.subscribe(request, watcher)
        if subscriber.subscriptions.get(uri) is not subscription:
            subscription.end()

    async def _renew(self, subscriber: Subscriber, uri: str, subscription: Subscription) -> None:
        """The client believes that it is subscribed, so only the policy's refusal ends the trying."""
        subscription.end()
        try:
            await self._establish(subscriber, uri, subscription)
        except (Refusal, RpcError) as error:
            denied = isinstance(error, Refusal) and error.status == "denied"
            if denied and subscriber.subscriptions.get(uri) is subscription:
                self.unsubscribe(subscriber, uri)
        finally:
            subscription.renew_after = time.monotonic() + RENEWAL_PAUSE

    async def follow(self, subscriber: Subscriber, uris: set[str]) -> None:
        """Take over the subscriptions that a session made on other replicas."""
        for uri, subscription in list(subscriber.subscriptions.items()):
            if uri not in uris and subscription.is_shared:
                self.unsubscribe(subscriber, uri)
        new = {uri: Subscription() for uri in uris - subscriber.subscriptions.keys()}
        subscriber.subscriptions |= new
        for uri in uris:
            subscriber.subscriptions[uri].is_shared = True
        if renewals := [self.background.start(self._renew(subscriber, *pair)) for pair in new.items()]:
            await asyncio.wait(renewals, timeout=RENEWAL_PAUSE)

    def unsubscribe(self, subscriber: Subscriber, uri: str) -> None:
        if subscription := subscriber.subscriptions.pop(uri, None):
            subscription.end()

    def _watcher(self, subscriber: Subscriber, known_as: str, call: Call) -> Watcher:
        def updated(params: Json) -> None:
            uri, request, view = params["uri"], subscriber.request, subscriber.view
            if view is None:
                return
            with contextlib.suppress(Unauthenticated):
                caller = self._pipeline.authenticator.identify(request.credential)
                if may_read(self._pipeline.in_force.policy, Facts(caller, call.server.id, uri, {}, time.time())):
                    public = known_as if uri == call.name else view.public_uri(call.server, uri)
                    # As in a listing, the URI stays, since the client must send it back.
                    words = self._masked(caller, call.server.id, params) or {}
                    subscriber.tell("notifications/resources/updated", words | {"uri": public})

        return updated

    def _masked(self, caller: Caller, server: str, params: Json) -> Json | None:
        rules = masking.of_server(self._pipeline.in_force.policy.results, caller.names, server)
        return masking.in_passing(rules, eras.passing(params))

    def _pass_log(self, subscriber: Subscriber, news: News) -> None:
        with contextlib.suppress(Unauthenticated):
            caller = self._pipeline.authenticator.identify(subscriber.request.credential)
            if params := self._masked(caller, news.server, news.params):
                subscriber.tell(news.method, params)

    def _streaming(self, caller: str | None = None) -> list[Subscriber]:
        groups = self._by_caller.values() if caller is None else [self._by_caller.get(caller, set())]
        return [subscriber for group in groups for subscriber in group if subscriber.line]

    def _review_soon(self) -> None:
        if not self._review_is_due:
            self._review_is_due = True
            asyncio.get_running_loop().call_later(0.02, self._review_all)

    def _review_all(self) -> None:
        self._review_is_due = False
        for subscriber in self._streaming():
            self._review(subscriber)

    def _review(self, subscriber: Subscriber) -> None:
        """Tell a client of each list that now reads differently for it, and of no other."""
        try:
            caller = self._pipeline.authenticator.identify(subscriber.request.credential)
        except Unauthenticated:
            return
        subscriber.view = view = self._pipeline.views.current(replace(subscriber.request.viewer, caller=caller))
        before, subscriber.seen = subscriber.seen, self._digests_of(view)
        for kind in subscriber.kinds:
            if subscriber.seen[kind] != before[kind]:
                subscriber.tell(f"notifications/{kind}/list_changed", {})

    def hear(self, news: News) -> None:
        if kind := KINDS.get(news.method):
            who = {"caller": news.owner.caller} if news.owner else {}
            reason = "it belongs to no call in progress"
            return self._around.note("question.asked", news.server, reason, **who, kind=kind, action="decline")
        for subscriber in self._streaming(news.owner.caller if news.owner else None):
            session = subscriber.request.session
            if not (subscriber.view and news.server in subscriber.view.servers):
                continue
            if news.owner and news.owner.session not in (None, session and session.id):
                continue
            if news.method in (f"notifications/{kind}/list_changed" for kind in subscriber.kinds):
                subscriber.tell(news.method, {})
            # The rest can only be attributed on a caller's own connection, and has no place in the modern era.
            elif news.owner is None or session is None:
                continue
            elif news.method == "notifications/message" and eras.is_logged(news.params.get("level"), session.log_level):
                self._pass_log(subscriber, news)
            elif news.method == "notifications/elicitation/complete" and "url" in session.client.abilities:
                link_id = public_link_id(news.server, news.params.get("elicitationId"))
                subscriber.tell(news.method, {"elicitationId": link_id})

    def task_changed(self, task: Task, describe: Callable[[Request], Json]) -> None:
        for subscriber in self._streaming(task.subject["caller"]):
            request = subscriber.request
            with contextlib.suppress(RpcError):
                if request.session:
                    subscriber.tell("notifications/tasks/status", describe(request))

    def tend(self) -> None:
        """Follow rules that depend on the time, renew subscriptions whose server was replaced, and end the unheard."""
        now = time.monotonic()
        for subscriber in [subscriber for group in self._by_caller.values() for subscriber in group]:
            session = subscriber.request.session
            if subscriber.line:
                self._review(subscriber)
                if session:
                    session.last_seen = now
            for uri, subscription in list(subscriber.subscriptions.items()):
                if session and now > session.last_seen + UNHEARD_LIMIT:
                    self.unsubscribe(subscriber, uri)
                elif subscriber.view and subscription.is_broken:
                    entry = subscriber.view.find("resources", uri)
                    if entry and entry.server.state == "ready" and now > subscription.renew_after:
                        subscription.renew_after = math.inf
                        self.background.start(self._renew(subscriber, uri, subscription))

    async def try_to_subscribe(self, subscriber: Subscriber, uri: str) -> bool:
        try:
            await self.subscribe(subscriber, uri)
        except Refusal, RpcError:
            return False
        return True
