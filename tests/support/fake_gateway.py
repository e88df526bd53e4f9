"""A Hermes server in a thread. test_fake_gateway.py checks it against captured frames.

`dialect` is "chat" (the official 0.19.0), "blocking" (the relay as captured) or "forwarding" (the
`hermes serve` of 0.23, from its source). fake_local_gateway.py adds the gateway of 0.23.

Bots follow the rules of interop/rig/mock_model.py. They also take `HOLD name`, which blocks until
`release_turn("name")`, and `APPROVE`, which requests permission.
"""

import asyncio
import collections
import contextlib
import json
import re
import secrets
import socket
import threading
import time

import uvicorn
from starlette.applications import Starlette
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocketDisconnect

from interop.rig.mock_model import TELL, solve_arithmetic
from tests.support.gateway_calls import CONNECTION_PROFILE, GatewayCalls, ModelError, RpcError

WORKER_COUNT = 8
SENDER_FIELDS = {"from_profile", "from_handle", "from_connection"}
RELAY_PARAMS = {
    "roster.sync": {"agents"},
    "outbox.drain": set(),
    "deliver": {"profile", "message", *SENDER_FIELDS},
    "reply": {"id", "reply", "error", "reason"},
}


def create_event(kind, session_id=None, **payload):
    params = {"type": kind, "session_id": session_id, "payload": payload}
    return {"method": "event", "params": {key: value for key, value in params.items() if value}}


class FakeGateway(GatewayCalls):
    def __init__(
        self, *profiles, dialect="blocking", bot_mode=True, password=None, certificate_path=None
    ):
        self._certificate_path = certificate_path  # With its key, for HTTPS.
        self.dialect = dialect
        self.token = secrets.token_urlsafe()
        self.password = password  # Of the user "admin". With one, the token is refused.
        self.profiles = {
            name: {"hermes-bots": {"title": name.title()}} if bot_mode else {}
            for name in ("default", *profiles)
        }
        self.open_chats = set()  # Bots whose turn does not wait for replies to its messages.
        self.receipt_only = set()  # Bots whose open chat keeps the answer.
        self.fixed_instructions = {}  # The instruction that a bot follows in place of any message.
        self.refuses_sender_fields = False
        self.emits_outbox_event = True
        self.available = True
        self.lock_timeout = 0.1
        self.calls, self.turns = [], []
        # By the profile that owns them. Before 0.23, all bots share those of `default`.
        self.rosters, self.outboxes = collections.defaultdict(list), collections.defaultdict(list)
        self.replies = {}
        self.peak_worker_count = self._worker_count = 0
        self._sockets, self._tasks, self._tickets = set(), set(), set()
        self._cookie = secrets.token_hex()
        self._claimed, self._live_chats, self._stored_chats = [], {}, set()
        self._release_events = collections.defaultdict(asyncio.Event)
        self._locks = collections.defaultdict(asyncio.Lock)
        self._pool = asyncio.Semaphore(WORKER_COUNT)
        self._changed = threading.Condition()
        self._listeners = []
        self.url = self._add_listener()

    def __enter__(self):
        routes = [
            WebSocketRoute("/api/ws", self._handle_websocket),
            Route("/{path:path}", self._handle_http, methods=["GET", "POST"]),
        ]
        config = uvicorn.Config(
            Starlette(routes=routes),
            log_config=None,
            lifespan="off",
            ssl_certfile=self._certificate_path,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve()])
        self._thread.start()
        self.wait_until(lambda: hasattr(self, "_loop"))
        return self

    def __exit__(self, *_):
        self._server.should_exit = self._server.force_exit = True
        self._thread.join()

    # Methods for the test's thread.

    def wait_until(self, condition, timeout=30):
        with self._changed:
            value = self._changed.wait_for(condition, timeout)
        assert value, f"timed out; the last calls were: {self.calls[-8:]}"
        return value

    def get_calls(self, method):
        return [params for name, params in self.calls if name == method]

    def get_roster_row(self, target, profile="default"):
        """Return the row for `handle@connection` in the roster that `profile` reads, or None."""
        roster = self.rosters[self._get_outbox_owner(profile)]
        rows = {f"{row['handle']}@{row['connection_id']}": row for row in roster}
        return rows.get(target)

    def message_agent(self, profile, target, text, **changes):
        """Send as the bot `profile`, outside any delivered turn, and return the envelope's id."""
        self.wait_until(lambda: self.get_roster_row(target, profile))
        return self._run_on_loop(self._enqueue(profile, target, text, **changes))

    def wait_for_reply(self, envelope_id):
        return self.wait_until(lambda: self.replies.get(envelope_id))

    def release_turn(self, name):
        self._loop.call_soon_threadsafe(lambda: self._release_events[name].set())

    def reoffer_envelopes(self):
        for envelope in self._claimed:
            self.outboxes[self._get_outbox_owner(envelope["from_profile"])].append(envelope)
        self._run_on_loop(self._emit("bot_relay.outbox.pending"))

    def drop_connections(self):
        for client in list(self._sockets):
            self._run_on_loop(client.close())

    def add_stored_chat(self, chat_id):
        self._stored_chats.add(chat_id)

    def delete_chats(self):
        self._live_chats.clear()
        self._stored_chats.clear()

    def _run_on_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    # The server.

    async def _serve(self):
        self._loop = asyncio.get_running_loop()
        self._notify()
        await self._server.serve(self._listeners)

    def _add_listener(self):
        self._listeners.append(listener := socket.create_server(("127.0.0.1", 0)))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        scheme = "https" if self._certificate_path else "http"
        return f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"

    def _get_outbox_owner(self, profile):
        return "default"

    def _notify(self):
        with self._changed:
            self._changed.notify_all()

    def _spawn(self, coroutine):
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        return task

    async def _handle_http(self, request):
        path = request.url.path
        if not self.available:
            return Response(status_code=503)
        if path == "/api/status":
            return JSONResponse({"version": "0.0.fake", "auth_required": bool(self.password)})
        if path == "/" and self.dialect != "chat" and not self.password:
            return HTMLResponse(f'<script>window.__HERMES_SESSION_TOKEN__="{self.token}"</script>')
        if path == "/auth/password-login":
            account = {"provider": "basic", "username": "admin", "password": self.password}
            if await request.json() != account:
                return Response(status_code=401)
            response = JSONResponse({"ok": True})
            response.set_cookie("hermes_session_at", self._cookie)
            return response
        if path not in ("/api/profiles", "/api/auth/ws-ticket"):
            return Response(status_code=404)
        if self.password:
            allowed = request.cookies.get("hermes_session_at") == self._cookie
        else:
            allowed = request.headers.get("Authorization") == f"Bearer {self.token}"
        if not allowed:
            return Response(status_code=401)
        if path == "/api/profiles":
            return JSONResponse(self._list_profiles())
        self._tickets.add(ticket := secrets.token_hex())
        return JSONResponse({"ticket": ticket, "ttl_seconds": 30})

    async def _handle_websocket(self, client):
        query = client.query_params
        if self.password:
            allowed = query.get("ticket") in self._tickets
            self._tickets.discard(query.get("ticket"))
        else:
            allowed = query.get("token") == self.token
        if not allowed or "origin" in client.headers:
            await client.close()
            return
        await client.accept()
        await self._serve_client(client, "default")

    def _get_features(self):
        return {} if self.dialect == "chat" else {"change_events": self.emits_outbox_event}

    async def _serve_client(self, client, profile):
        CONNECTION_PROFILE.set(profile)
        self._sockets.add(client)
        features = self._get_features()
        await self._send(client, create_event("gateway.ready", **features))
        with contextlib.suppress(RuntimeError):
            async for text in client.iter_text():
                self._spawn(self._handle_request(client, text))
        self._sockets.discard(client)

    async def _send(self, client, frame):
        with contextlib.suppress(RuntimeError, WebSocketDisconnect):
            await client.send_text(json.dumps({"jsonrpc": "2.0", **frame}))

    async def _emit(self, kind, session_id=None, **payload):
        if self.emits_outbox_event or kind != "bot_relay.outbox.pending":
            for client in list(self._sockets):
                await self._send(client, create_event(kind, session_id, **payload))

    async def _handle_request(self, client, text):
        request = {"id": None}
        try:
            try:
                request = json.loads(text)
            except ValueError:
                raise RpcError(-32700, "parse error") from None
            self.calls.append((request["method"], request["params"]))
            self._notify()
            response = {"result": await self._call(request["method"], request["params"])}
        except RpcError as error:
            response = {"error": error.body}
        await self._send(client, {"id": request["id"], **response})
        self._notify()

    async def _call(self, method, params):
        handler = getattr(self, "_rpc_" + method.replace(".", "_"), None)
        family, _, verb = method.partition(".")
        if not handler or (self.dialect == "chat" and family in ("bot_relay", "profiles")):
            raise RpcError(-32601, f"unknown method: {method}")
        if family != "bot_relay":
            return await handler(**params)
        if set(params) - RELAY_PARAMS[verb]:
            raise RpcError(4000, f"invalid params for {method}")
        if self.dialect == "forwarding" and verb == "deliver":
            raise RpcError(4090, "id, profile and message required", "invalid_params")
        async with self._pool:
            self._worker_count += 1
            self.peak_worker_count = max(self.peak_worker_count, self._worker_count)
            try:
                return await handler(**params)
            finally:
                self._worker_count -= 1

    # The bots.

    async def _run_turn(self, profile, message):
        self.turns.append((profile, message))
        self._notify()
        text = self.fixed_instructions.get(profile, message)
        tell = TELL.search(text)
        own_text = text[: tell.start()] if tell else text
        if hold := re.search(r"(?:HOLD|SLEEP) (\w+)", own_text):
            await self._release_events[hold[1]].wait()
        if tell:
            envelope_id = await self._enqueue(profile, tell[1], tell[2])
            if profile in self.open_chats:
                return "Tool result: "
            await self._release_events[envelope_id].wait()
            reply = self.replies[envelope_id]
            return f"Noted: {reply.get('error') or reply['reply']}"
        if failure := re.search(r"FAIL (\d+)", text):
            raise ModelError(f"HTTP {failure[1]}: the mock model fails on request")
        if literal := re.search(r"SAY (.+)", text, re.S):
            return literal[1]
        return solve_arithmetic(text) or f"Echo: {text}"

    async def _enqueue(self, profile, target, text, **changes):
        row = self.get_roster_row(target, profile)
        handle = "hermes" if profile == "default" else profile
        envelope = {
            "id": secrets.token_hex(16),
            "created_at": int(time.time()),
            "from_profile": profile,
            "from_handle": handle,
            "target_connection": row["connection_id"],
            "target_profile": row["profile"],
            "target_handle": row["handle"],
            "message": f"Message from 🤖 {profile.title()} (@{handle}): {text}",
        } | changes
        self.outboxes[owner := self._get_outbox_owner(profile)].append(envelope)
        # As on a real gateway, the event follows the turn, and covers only the default outbox.
        if owner == "default":
            self._loop.call_later(0.02, lambda: self._spawn(self._emit("bot_relay.outbox.pending")))
        return envelope["id"]
