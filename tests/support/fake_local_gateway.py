"""The gateway of Hermes 0.23, written from its source. No frame of a real one was captured.

It has a control socket, one-use tickets that bind a connection to a profile, a roster and an outbox
per profile, and `deliver` with receipts. A bot that replies "?" leaves an ambiguous receipt.
"""

import asyncio
import json
import secrets
import tempfile
from pathlib import Path

from tests.support.fake_gateway import FakeGateway
from tests.support.gateway_calls import CONNECTION_PROFILE, RpcError

SUBPROTOCOL = "hermes-gateway-v1"
TICKET_PREFIX = "hermes-gateway-ticket."
DELIVERY_PARAMS = {"id", "profile", "message", "author"}
RELAY_PARAMS = {
    "bot_relay.roster.sync": {"agents"},
    "bot_relay.outbox.drain": set(),
    "bot_relay.reply": {"id", "reply", "error", "reason"},
    "bot_relay.deliver": DELIVERY_PARAMS,
    "bot_relay.settle": DELIVERY_PARAMS,
    "bot_relay.cancel": {"id", "profile", "author_id"},
}


def create_rejection(reason):
    return RpcError(4001, reason, reason)


class FakeLocalGateway(FakeGateway):
    def __init__(self, *profiles, **options):
        super().__init__(*profiles, dialect="receipts", **options)
        self._directory = tempfile.TemporaryDirectory()  # Short enough for a socket's path.
        self.home = Path(self._directory.name).resolve()
        self.socket_path = self.home / "gateway.sock"
        self.unserved_profiles = set()
        self.missing_methods = set()
        self.rejections = {}  # The reason with which each method is rejected.
        self.identity_overrides = {}
        self._next_url = self._add_listener()
        self._instance_id = secrets.token_hex()
        self._ticket_profiles, self._deliveries, self._envelope_owners = {}, {}, {}

    def __exit__(self, *_):
        super().__exit__()
        self._directory.cleanup()

    def restart(self):
        """Close every connection, and serve on another port as another instance."""
        self.url, self._next_url = self._next_url, self.url
        self._instance_id = secrets.token_hex()
        self._ticket_profiles.clear()
        self.drop_connections()

    async def _serve(self):
        async with await asyncio.start_unix_server(self._handle_control, self.socket_path):
            await super()._serve()

    def _get_outbox_owner(self, profile):
        return profile

    def _get_features(self):
        return super()._get_features() | {"session_authority": True}

    async def _handle_control(self, reader, writer):
        request = json.loads(await reader.readline())
        served_profiles = {
            str(self.get_profile_home(name)): name
            for name in self.profiles
            if name not in self.unserved_profiles
        }
        params = request.get("params", {})
        if request["verb"] == "identify":
            result = {
                "state": "ready" if self.available else "draining",
                "api_origin": self.url,
                "instance_id": self._instance_id,
                "runtime_protocol": 1,
                "capabilities": ["session-authority-v1"],
                "code_version": "0.23.fake",
                "served_profiles": [{"profile_id": home, "home": home} for home in served_profiles],
            }
            response = {"ok": True, "result": result | self.identity_overrides}
        elif params["instance_id"] != self._instance_id:
            response = {"ok": False, "error": "PermissionError: stale runtime instance"}
        elif params["profile_id"] not in served_profiles or params["purpose"] != "interactive":
            response = {"ok": False, "error": "PermissionError: bootstrap binding rejected"}
        else:
            ticket = secrets.token_urlsafe()
            self._ticket_profiles[ticket] = served_profiles[params["profile_id"]]
            response = {"ok": True, "result": {"ticket": ticket}}
        writer.write(json.dumps({"protocol": 1, "id": request["id"], **response}).encode() + b"\n")
        writer.close()

    async def _handle_websocket(self, client):
        subprotocols = client.scope["subprotocols"]
        if not subprotocols:
            await super()._handle_websocket(client)
            return
        profile = self._ticket_profiles.pop(subprotocols[-1].removeprefix(TICKET_PREFIX), None)
        is_current_port = self.url.endswith(f":{client.scope['server'][1]}")
        if profile and is_current_port and subprotocols[0] == SUBPROTOCOL:
            await client.accept(SUBPROTOCOL)
            await self._serve_client(client, profile)
        else:
            await client.close()

    async def _call(self, method, params):
        if method in self.missing_methods:
            raise RpcError(-32601, f"unknown method: {method}")
        if method in self.rejections:
            raise create_rejection(self.rejections[method])
        if method not in RELAY_PARAMS:
            return await super()._call(method, params)
        if set(params) - RELAY_PARAMS[method]:
            raise create_rejection("invalid_params")
        # A token's connection is bound to `default`, but has host scope.
        allowed_profiles = self.profiles if self._is_token_in_use() else [CONNECTION_PROFILE.get()]
        if "profile" in RELAY_PARAMS[method] and params.get("profile") not in allowed_profiles:
            raise create_rejection("profile_mismatch")
        return await getattr(self, "_rpc_" + method.replace(".", "_"))(**params)

    def _is_token_in_use(self):
        return any("token" in client.query_params for client in self._sockets)

    async def _rpc_bot_relay_outbox_drain(self):
        profile = CONNECTION_PROFILE.get()
        envelopes = [item for item in self.outboxes[profile] if item["id"] not in self.replies]
        self._envelope_owners |= {envelope["id"]: profile for envelope in envelopes}
        return {"envelopes": envelopes}

    async def _rpc_bot_relay_reply(self, id, **outcome):
        if self._envelope_owners.get(id) != CONNECTION_PROFILE.get():
            return {"ok": True}  # Written to another profile's directory, where no bot waits.
        return await super()._rpc_bot_relay_reply(id, **outcome)

    async def _rpc_bot_relay_deliver(self, **params):
        if params["id"] not in self._deliveries:
            turn = self._spawn(self._run_turn(params["profile"], params["message"]))
            self._deliveries[params["id"]] = params, turn
        return self._get_receipt(params)

    async def _rpc_bot_relay_settle(self, **params):
        self._deliveries.setdefault(params["id"], (params, None))
        return self._get_receipt(params)

    async def _rpc_bot_relay_cancel(self, id, profile, author_id):
        params, turn = self._deliveries[id]
        if params["author"]["id"] != author_id:
            raise create_rejection("permission_denied")
        return {"delivery_id": id, "status": "stopping" if turn.cancel() else "finished"}

    def _get_receipt(self, params):
        first_params, turn = self._deliveries[params["id"]]
        if params != first_params:
            raise create_rejection("admission_conflict")
        if turn is None:
            return {"status": "failed", "refused": True, "reason": "runtime_coordination_required"}
        if not turn.done():
            return {"status": "claimed", "reply": ""}
        if turn.cancelled():
            return {"status": "failed", "error": "interrupted", "reason": "unknown"}
        if error := turn.exception():
            return {"status": "failed", "error": str(error), "reason": "provider_auth_or_access"}
        reply = turn.result()
        return {"status": "ambiguous" if reply == "?" else "settled", "reply": reply}
