"""Agents and messages, in the shapes that Deskbrid's clients expect."""

import time
from functools import cache, partial

from msgspec import Raw

from conduit.model.cards import DirectoryEntry
from conduit.model.message import MessageRecord, UnreadKind
from conduit.node.adapters.deskbrid.names import (
    DEFAULT_SESSION,
    get_label,
    get_mailbox_label,
    get_registration,
)
from conduit.node.runtime import Runtime
from conduit.node.serializer import Json
from conduit.platform.user_session import get_user_id
from conduit.protocol.engine import Engine
from conduit.store.queries import WITH_ID_STEM

FROM_DEFAULT_SESSION = "default_session"
"""The extra field that marks a message which an agent of the default session sent."""


def _to_milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def is_from_default_session(message: MessageRecord) -> bool:
    return (message.envelope.extra or {}).get(FROM_DEFAULT_SESSION) is True


def create_agent_view(engine: Engine, entry: DirectoryEntry) -> Json:
    """Return `entry` in the form of Deskbrid's agent record."""
    card, registration = entry.card, get_registration(entry.card)
    name = session = get_label(engine, entry)
    if registration and registration.session != card.name:
        session = get_mailbox_label(engine, entry.node, registration.session)
    is_online = card.online and engine.is_node_online(entry.node)
    since_ms = registration.since_ms if registration else 0
    # Heartbeats do not cross the network, so for a remote agent only their outcome is known.
    seen_at = None if entry.node else engine.get_heartbeat_time(card.name)
    return {
        "name": name,
        "agent_type": card.agent_type,
        "capabilities": card.capabilities,
        "metadata": card.metadata,
        "session_id": session,
        "uid": registration.uid if registration else get_user_id(),
        "connected_at": since_ms,
        "last_seen": max(_to_milliseconds(seen_at or (time.time() if is_online else 0)), since_ms),
        "last_action": None,
        "heartbeat_interval_ms": _to_milliseconds(card.heartbeat) or None,
        "heartbeat_timed_out": bool(card.heartbeat) and not is_online,
        "subscriptions": 0,
        "terminals": [],
        "locked_resources": [],
        "address": entry.address,
        "online": is_online,
    }


class DeskbridSerializer:
    """Builds the messages of one response, in which the same few names recur."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._get_label = cache(partial(get_mailbox_label, runtime.engine))

    def get_number(self, message: MessageRecord) -> int:
        """Return Deskbrid's integer id: the row id, which for a broadcast is its first copy's."""
        envelope = message.envelope
        if envelope.is_broadcast:
            identity = (message.source_node_id, envelope.sender, len(envelope.id))
            for copy in self._runtime.storage.iter_matches(
                WITH_ID_STEM, envelope.id.rpartition("-")[0]
            ):
                if (copy.source_node_id, copy.envelope.sender, len(copy.envelope.id)) == identity:
                    return copy.row_id
        return message.row_id

    def create_unread(self, message: MessageRecord) -> Json:
        """Return an unread request or reply in the form of Deskbrid's message record."""
        envelope, engine = message.envelope, self._runtime.engine
        is_reply, subject = (
            message.unread_kind == UnreadKind.REPLY,
            (envelope.extra or {}).get("subject"),
        )
        source = (message.source_node_id, envelope.sender)
        destination = (message.destination_node_id, envelope.recipient)
        attachments = message.reply_attachments if is_reply else envelope.attachments
        view = {
            "request_id": envelope.id,
            "from": engine.get_address(*(destination if is_reply else source)),
            "kind": "answer" if is_reply else "request",
            "verified": envelope.verified,
            "attachments": self._runtime.serializer.list_files(attachments),
            "redelivered": message.delivery_count > 0,
            "subject": subject if isinstance(subject, str) else envelope.method,
            "body": Raw(engine.get_unread_payload(message)),
        }
        sender_mailbox = DEFAULT_SESSION if is_from_default_session(message) else envelope.sender
        sender, recipient = (
            self._get_label(source[0], sender_mailbox),
            self._get_label(*destination),
        )
        if is_reply:
            return view | {
                "id": message.row_id,
                "from_session": recipient,
                "to_session": sender,
                "reply_to": str(self.get_number(message)),
                "received_at": _to_milliseconds(message.history[-1][1]),
                "ttl_ms": None,
            }
        return view | {
            "id": self.get_number(message),
            "from_session": sender,
            "to_session": None if envelope.is_broadcast else recipient,
            "reply_to": self._get_reply_to(message),
            "received_at": _to_milliseconds(message.history[0][1]),
            "ttl_ms": None if envelope.ttl is None else _to_milliseconds(envelope.ttl),
        }

    def create_outcome(self, message: MessageRecord) -> Json:
        view = {
            "to": self._get_label(message.destination_node_id, message.envelope.recipient),
            "request_id": message.envelope.id,
            "state": message.state,
        }
        return view | ({"error": message.error} if message.error else {})

    def _get_reply_to(self, message: MessageRecord) -> str | None:
        """Numbers differ between nodes, so a reference travels as an id, and is numbered here."""
        envelope = message.envelope
        if not envelope.reply_to:
            return None
        earlier = self._runtime.storage.list_messages_with_id(envelope.reply_to)
        earlier.sort(key=lambda m: not m.outbound or m.envelope.sender != envelope.recipient)
        return str(self.get_number(earlier[0])) if earlier else envelope.reply_to
