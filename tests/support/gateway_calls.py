"""The JSON-RPC methods of fake_gateway.py. The handler of `a.b` is `_rpc_a_b`."""

import asyncio
import re
import secrets
from contextvars import ContextVar

HANDLE = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_-]{0,63}")
CONNECTION_PROFILE = ContextVar("the profile to which the current connection is bound")


class RpcError(Exception):
    def __init__(self, code, message, reason=None):
        self.body = {"code": code, "message": message}
        if reason:
            self.body["data"] = {"reason": reason}


class ModelError(Exception):
    pass


class GatewayCalls:
    home = None  # If set, profiles are listed with their paths.

    def get_profile_home(self, profile):
        return self.home if profile == "default" else self.home / "profiles" / profile

    def _list_profiles(self):
        rows = [{"name": name, "description": f"Test bot {name}"} for name in self.profiles]
        if self.home:
            rows = [row | {"path": str(self.get_profile_home(row["name"]))} for row in rows]
        if self.dialect != "chat":
            rows = [row | {"ui_meta": self.profiles[row["name"]]} for row in rows]
        return {"profiles": rows}

    async def _rpc_profiles_list(self, include_sessions):
        return self._list_profiles()

    async def _rpc_profiles_configure(self, name, ui_meta):
        self.profiles[name] = ui_meta
        return {"ok": True}

    # The relay.

    async def _rpc_bot_relay_roster_sync(self, agents=()):
        keys = ("profile", "handle", "connection_id")
        valid = [row for row in agents if all(HANDLE.fullmatch(row[key]) for key in keys)]
        roster = list({(row["connection_id"], row["profile"]): row for row in valid}.values())
        self.rosters[CONNECTION_PROFILE.get()] = roster
        return {"count": len(roster)}

    async def _rpc_bot_relay_outbox_drain(self):
        envelopes = self.outboxes.pop(CONNECTION_PROFILE.get(), [])
        self._claimed += [envelope for envelope in envelopes if envelope not in self._claimed]
        return {"envelopes": envelopes}

    async def _rpc_bot_relay_reply(self, id="", **outcome):
        if not id:
            raise RpcError(4093, "id required")
        if not re.fullmatch(r"[0-9a-f]{32}", id):
            raise RpcError(4094, "invalid envelope id")
        self.replies.setdefault(id, outcome)
        self._release_events[id].set()
        return {"ok": True}

    async def _rpc_bot_relay_deliver(self, profile="", message="", **sender):
        if not profile or not message:
            raise RpcError(4090, "profile and message required")
        if len(message) > 16_200:
            raise RpcError(4091, "message too long")
        profile = "default" if profile == "hermes" else profile
        if profile not in self.profiles:
            raise RpcError(4092, f"no profile '{profile}' on this gateway")
        if sender and self.refuses_sender_fields:
            raise RpcError(4095, "sender fields are not accepted from a signed-in client")
        if sender and not self.get_roster_row(
            full := f"{sender['from_handle']}@{sender['from_connection']}"
        ):
            message = re.sub(r"^(Message from 🤖 .+? \(@)[\w-]+\): ", rf"\g<1>{full}): ", message)
        if profile in self.receipt_only:
            await self._run_turn(profile, message)
            where = f"@{profile}'s open Bot Chat"
            return {"reply": f"Delivered into {where}; the reply will appear there."}
        try:
            await asyncio.wait_for(self._locks[profile].acquire(), self.lock_timeout)
        except TimeoutError:
            raise RpcError(5096, "target_busy", "target_busy") from None
        try:
            reply = await self._run_turn(profile, message)
        except ModelError:
            raise RpcError(5092, "delivery turn failed", "provider_auth_or_access") from None
        finally:
            self._locks[profile].release()
        return {"reply": "" if reply == "NO_REPLY" else reply}

    # Ordinary chats.

    async def _rpc_session_create(self, profile, title):
        self._stored_chats.add(stored := secrets.token_hex(8))
        self._live_chats[stored] = {"profile": profile, "turn": None}
        return {"session_id": stored, "stored_session_id": stored}

    async def _rpc_session_resume(self, session_id, profile):
        if session_id not in self._stored_chats:
            raise RpcError(4007, "session not found")
        turn = self._live_chats.setdefault(session_id, {"profile": profile, "turn": None})["turn"]
        return {"session_id": session_id, "running": bool(turn and not turn.done())}

    async def _rpc_prompt_submit(self, session_id, text, queued=False):
        if not (chat := self._live_chats.get(session_id)):
            raise RpcError(4001, "session not found")
        interrupted = chat["turn"] and chat["turn"].cancel()
        if interrupted:
            await self._emit("message.complete", session_id, status="interrupted")
        chat["turn"] = self._spawn(self._run_chat_turn(session_id, chat["profile"], text))
        return {"status": "queued" if interrupted else "streaming"}

    async def _rpc_session_interrupt(self, session_id):
        self._live_chats[session_id]["turn"].cancel()
        await self._emit("message.complete", session_id, status="interrupted")
        return {"status": "interrupted"}

    async def _rpc_approval_respond(self, session_id, choice, **_):
        self._release_events[session_id].set()
        return {"resolved": 1}

    async def _run_chat_turn(self, session_id, profile, text):
        await self._emit("message.start", session_id)
        if "APPROVE" in text:
            await self._emit("approval.request", session_id, command="make clean")
            await self._release_events[session_id].wait()
        try:
            payload = {"text": await self._run_turn(profile, text), "status": "complete"}
        except ModelError as error:
            payload = {"text": str(error), "status": "error"}
        await self._emit("message.complete", session_id, **payload)
        await self._emit("session.info", session_id)
