"""`/mcp` and `/mcp/{server}`: from an HTTP request to an authenticated MCP request of one era or the other."""

from collections.abc import Awaitable
from functools import partial

from starlette.types import Receive, Send

from gateway.authentication import challenges
from gateway.authentication.authenticator import Credential
from gateway.authentication.failures import Unauthenticated
from gateway.authentication.tokens import Token
from gateway.crowd import crowd
from gateway.endpoint.bodies import Bodies
from gateway.endpoint.hub import Hub
from gateway.endpoint.methods import Methods, log_level
from gateway.endpoint.passing import Passing, unreachable
from gateway.endpoint.replies import HttpReply
from gateway.endpoint.roaming import RoamingSessions, asker_of
from gateway.endpoint.sessions import Sessions
from gateway.pipeline import Pipeline
from gateway.protocol import eras, headers, jsonrpc
from gateway.protocol.eras import Client
from gateway.protocol.headers import Headers
from gateway.protocol.jsonrpc import INVALID_PARAMS, INVALID_REQUEST, Json, RpcError, mapping
from gateway.relay.calls import Request, Session
from gateway.relay.lines import Line
from gateway.relay.states import unknown_state
from gateway.relay.switchboard import Switchboard
from gateway.replicas.post import Elsewhere, Post
from gateway.rules.callers import Caller
from gateway.store.database import StoreError
from gateway.store.secret import Secret
from gateway.text import clip
from gateway.upstream.fleet import Fleet
from gateway.visibility.views import Viewer

_LEGACY_HEADERS = (None, *(version.encode() for version in eras.LEGACY))


def _refuse(status: int, text: str) -> RpcError:
    return RpcError(INVALID_REQUEST, text, status=status)


class McpEndpoint:
    def __init__(self, pipeline: Pipeline, switchboard: Switchboard, fleet: Fleet, secret: Secret) -> None:
        self._pipeline, self._switchboard, self._fleet = pipeline, switchboard, fleet
        database = fleet.around.database
        self._replica, self._has_peers = database.replica, database.is_shared
        post = Post(database, secret)
        self.passing = Passing(post, partial(self, "POST", was_passed=True))
        self.hub = hub = Hub(pipeline, fleet.around)
        self.sessions = (
            RoamingSessions(hub, self._session_ended, pipeline.views, fleet.around, post, secret)
            if self._has_peers
            else Sessions(hub, self._session_ended)
        )
        self._bodies = Bodies()
        self._methods = Methods(pipeline, hub, self.sessions, switchboard)

    async def __call__(
        self, verb: str, route: str | None, given: Headers, receive: Receive, send: Send, was_passed: bool = False
    ) -> None:
        reply = HttpReply(receive, send, given.get(b"accept", b"*/*"))
        reply.may_pass = self._has_peers and not was_passed
        try:
            caller, credential = await self._pipeline.authenticator.admit(given, route)
            if verb != "POST":
                return await self._other_verb(verb, caller, credential, route, given, reply)
            if (body := await self._bodies.read(caller.id, given, receive)) is None:
                return
            try:
                await crowd.gather(len(body))
                await self._post(jsonrpc.read_from_client(body), caller, credential, route, given, reply)
                if reply.elsewhere:
                    await self.passing.pass_on(reply.elsewhere, route, given, body, reply)
            finally:
                self._bodies.release(caller.id, len(body))
        except Unauthenticated as failure:
            policy, tried = self._pipeline.in_force.policy, b"authorization" in given
            base_url = policy.public_url or self._pipeline.local_url
            await reply.finish(challenges.not_let_in(policy, base_url, route, failure, tried=tried))
        except RpcError as error:
            await reply.finish(error)
        except StoreError as error:
            await reply.finish(unreachable(error))

    async def _post(
        self,
        message: Json,
        caller: Caller,
        credential: Credential,
        route: str | None,
        given: Headers,
        reply: HttpReply,
    ) -> None:
        method, params = message.get("method"), message.get("params") or {}
        meta, reply.id = mapping(params.get("_meta")), message.get("id") if method else None
        reply.modern = eras.VERSION in meta or given.get(b"mcp-protocol-version") not in _LEGACY_HEADERS
        session, level = None, None
        if reply.modern:
            if reply.id is None or method is None:
                return await reply.send_empty(202)
            client = _modern_client(given, method, params, meta)
            level = log_level(meta[eras.LOG_LEVEL]) if meta.get(eras.LOG_LEVEL) is not None else None
        elif method == "initialize" and reply.id is not None:
            client = _legacy_client(params)
        else:
            session = self.sessions.find(caller.id, route, given.get(b"mcp-session-id", b""))
            session = session or await self._session(caller, route, given)
            if reply.id is None or method is None:
                return await self._notice(caller, session, message, credential, given, reply)
            client, level = session.client, session.log_level
        if route and session is None:
            await self._check_route(Viewer(caller, client, route, None))
        if method == "initialize" and not reply.modern:
            session = self.sessions.start(caller.id, route, client)
            reply.headers = ((b"mcp-session-id", session.id.encode()),)
        viewer = Viewer(caller, client, route, session.id if session else None)
        await self._dispatch(Request(viewer, credential, session, reply.id, method, params, meta, given, level, reply))

    def _dispatch(self, request: Request) -> Awaitable[None]:
        modern = request.viewer.client.modern
        handler = (self._methods.modern if modern else self._methods.legacy).get(request.method)
        if handler is None:
            raise RpcError(jsonrpc.METHOD_NOT_FOUND, f"Method not found: {clip(request.method)}")
        if request.method == "tools/call" and self._pipeline.in_force.policy.search:
            request, handler = self._methods.for_search(request)
        if modern and handler == self._pipeline.call:
            if "inputResponses" in request.params:
                responses = request.params["inputResponses"]
                if type(responses) is not dict or any(type(given) is not dict for given in responses.values()):
                    raise RpcError(INVALID_PARAMS, "params.inputResponses must be an object of objects.")
            if request.params.get("requestState") is not None:
                state = self._pipeline.states.open(request)
                if "line" in state and state["replica"] != self._replica:
                    return request.reply.finish(Elsewhere(state["replica"], unknown_state()))
                if "line" in state:
                    return self._switchboard.resume(state["line"], request)
                handler = partial(self._pipeline.call, state=state)
        return self._switchboard.serve(request, handler)

    async def _check_route(self, viewer: Viewer) -> None:
        views = self._pipeline.views
        if not (views.current(viewer).servers or (await views.settled(viewer)).servers):
            raise _refuse(404, "There is no such server.")

    async def _session(self, caller: Caller, route: str | None, given: Headers) -> Session:
        id_ = given.get(b"mcp-session-id")
        if id_ is None:
            raise _refuse(400, "Send initialize first, and then its Mcp-Session-Id header with each request.")
        session = self.sessions.find(caller.id, route, id_) or await self.sessions.adopt(caller.id, route, id_)
        if session is None:
            raise _refuse(404, "Unknown session. Send initialize again.")
        return session

    async def _notice(
        self, caller: Caller, session: Session, message: Json, credential: Credential, given: Headers, reply: HttpReply
    ) -> None:
        """A legacy client's notification, or its answer to a question."""
        if self._hear(caller, session, message, credential) or not reply.may_pass:
            return await reply.send_empty(202)
        if "method" in message:
            await self.passing.copy_to_all(session.route, given, message)
        elif (asker := asker_of(message["id"])) and asker != self._replica:
            return await reply.finish(Elsewhere(asker, _refuse(400, "The call that asked has ended.")))
        await reply.send_empty(202)

    def _hear(self, caller: Caller, session: Session, message: Json, credential: Credential) -> bool:
        """Whether that is all there is to do, so that no other replica need hear of it."""
        method = message.get("method")
        if method is None:
            answer = session.questions.get(message["id"])
            if answer and not answer.done():
                # The call is checked again before it goes on, and a person may take longer than a token lasts.
                for line in self._switchboard.of(session):
                    if self._pipeline.authenticator.has_lapsed(line.request.credential):
                        line.request.credential = credential
                answer.set_result(message.get("result"))
            return answer is not None
        if method == "notifications/cancelled":
            wanted = mapping(message.get("params")).get("requestId")
            lines = self._switchboard.of(session) if wanted is not None else []
            found = [line for line in lines if (type(line.request.id), line.request.id) == (type(wanted), wanted)]
            for line in found:
                line.abort("cancelled")
            return bool(found)
        if method == "notifications/roots/list_changed":
            for server in self._fleet.servers.values():
                profile = server.profile(session.client)
                slot = server.pool.slots.get((server.owner(caller, session.id, profile), profile))
                if slot and slot.owner and slot.live and "roots" in profile.abilities and not profile.modern:
                    slot.background.start(slot.live.notify(method, {}))
            return False
        return True

    async def _other_verb(
        self,
        verb: str,
        caller: Caller,
        credential: Credential,
        route: str | None,
        given: Headers,
        reply: HttpReply,
    ) -> None:
        if verb not in ("GET", "DELETE") or b"mcp-session-id" not in given:
            reply.headers = ((b"allow", b"POST, GET, DELETE" if b"mcp-session-id" in given else b"POST"),)
            raise _refuse(405, "Send MCP messages by POST.")
        session = await self._session(caller, route, given)
        if verb == "DELETE":
            await self.sessions.end(session)
            return await reply.send_empty(200)
        if not reply.can_push:
            raise _refuse(406, "A GET must accept text/event-stream.")
        if b"last-event-id" in given:
            raise _refuse(400, "The gateway's streams cannot be resumed.")
        viewer = Viewer(caller, session.client, route, session.id)
        request = Request(viewer, credential, session, None, "GET", {}, {}, given, None, reply)
        await self._switchboard.serve(request, self._methods.stream)

    def _session_ended(self, session: Session) -> None:
        session.has_ended = True
        self.hub.session_ended(session)
        self._fleet.ended_sessions.add(session.id)
        for answer in session.questions.values():
            if not answer.done():
                answer.set_result(None)
        for line in self._switchboard.of(session):
            if line.attended:
                line.abort("cancelled")

    def cut_off_revoked(self) -> None:
        """End the streams and waits of keys that no longer work. Calls that were sent still finish."""
        for line in self._switchboard:
            if isinstance(token := line.request.credential, Token):
                self._pipeline.authenticator.tokens.keep_fresh(token)
                # Tokens expire all the time. A call is checked again before it goes on, so only a stream need end.
                if line.request.method not in ("GET", "subscriptions/listen"):
                    continue
            if (line.attended or line.parked) and not self._is_admitted(line):
                line.abort("revoked")

    def _is_admitted(self, line: Line) -> bool:
        try:
            return self._pipeline.authenticator.identify(line.request.credential).id == line.request.viewer.caller.id
        except Unauthenticated:
            return False


def _legacy_client(params: Json) -> Client:
    asked = params.get("protocolVersion")
    if not isinstance(asked, str):
        raise RpcError(INVALID_PARAMS, "initialize needs params.protocolVersion.")
    version, abilities = asked if asked in eras.LEGACY else eras.LEGACY[-1], params.get("capabilities")
    return Client(version, False, eras.abilities_of(abilities, modern=False))


def _modern_client(given: Headers, method: str, params: Json, meta: Json) -> Client:
    version, capabilities = meta.get(eras.VERSION), meta.get(eras.CAPABILITIES)
    if type(version) is not str or type(capabilities) is not dict:
        raise RpcError(INVALID_PARAMS, f"params._meta needs {eras.VERSION} and {eras.CAPABILITIES}.", status=400)
    if given.get(b"mcp-protocol-version", b"").strip() != version.encode():
        raise headers.mismatch("MCP-Protocol-Version")
    headers.check_routing(given, method, params)
    if version != eras.MODERN:
        versions = {"supported": [eras.MODERN], "requested": clip(version)}
        raise RpcError(jsonrpc.UNSUPPORTED_VERSION, "Unsupported protocol version.", versions)
    return eras.modern_client(capabilities)
