"""A blocking client for Deskbrid's seven agent actions."""

from _thread import allocate_lock
lazy import os
lazy from collections.abc import Sequence
lazy from typing import Any, Self

from conduit import limits
from conduit.client.connection import Connection
from conduit.client.requests import generate_id
from conduit.home import Home


def add_delivery_fields(action: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` with conduit's extensions: an id for safe retries, and leased collection."""
    is_send = action in ("agent.message", "agent.broadcast")
    id_field = {"request_id": generate_id()} if is_send else {}
    return {"most_bytes": 16 * limits.MIB, **id_field, **fields, "lease": True}


class _SessionConnection(Connection):
    """Restores its session and its registered names whenever it reconnects."""

    def __init__(self, home: Home) -> None:
        super().__init__(home, exact_numbers=False)
        self._session_requests: dict[str, dict[str, Any]] = {}

    def add_session_request(self, key: str, request: dict[str, Any]) -> None:
        self._session_requests[key] = request

    def get_session_requests(self) -> list[dict[str, Any]]:
        return list(self._session_requests.values())


class Deskbrid:
    """Acts as `session`, or as the shared session "default". It is thread-safe."""

    def __init__(
        self, session: str | None = None, *, home: str | os.PathLike[str] | None = None
    ) -> None:
        self._connection = _SessionConnection(Home(home))
        self._lock = allocate_lock()
        if session is None:
            self._call("ping", {})
        else:
            self._call_and_record("connect", "", {"session": session})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_connection"):
            self.close()

    def close(self) -> None:
        self._connection.close()

    def agent_message(
        self,
        to_session: str,
        subject: str = "",
        body: Any = None,
        ttl_ms: int | None = None,
        reply_to: str | int | None = None,
    ) -> dict[str, Any]:
        fields = {"to_session": to_session, "subject": subject, "body": body}
        return self._call("agent.message", fields | {"ttl_ms": ttl_ms, "reply_to": reply_to})

    def agent_broadcast(
        self, subject: str = "", body: Any = None, exclude_self: bool = False
    ) -> dict[str, Any]:
        fields = {"subject": subject, "body": body, "exclude_self": exclude_self}
        return self._call("agent.broadcast", fields)

    def agent_mailbox(self) -> list[dict[str, Any]]:
        """Collect the messages for this session, and for the names that it registered."""
        return list(self._call("agent.mailbox", {})["messages"])

    def agent_register(
        self,
        name: str,
        agent_type: str | None = None,
        capabilities: Sequence[str] = (),
        metadata: Any = None,
        heartbeat_interval_ms: int | None = None,
    ) -> dict[str, Any]:
        fields = {
            "name": name,
            "agent_type": agent_type,
            "capabilities": capabilities,
            "metadata": {} if metadata is None else metadata,
            "heartbeat_interval_ms": heartbeat_interval_ms,
        }
        return self._call_and_record("agent.register", name, fields)

    def agent_list(self) -> list[dict[str, Any]]:
        return list(self._call("agent.list", {})["agents"])

    def agent_get(self, name: str) -> dict[str, Any] | None:
        agent: dict[str, Any] | None = self._call("agent.get", {"name": name})["agent"]
        return agent

    def agent_heartbeat(self, name: str) -> dict[str, Any]:
        return self._call("agent.heartbeat", {"name": name})

    def _call_and_record(self, action: str, key: str, fields: dict[str, Any]) -> dict[str, Any]:
        """Make a call that binds state to the connection, and repeat it after each reconnect."""
        data = self._call(action, fields)
        with self._lock:
            self._connection.add_session_request(key, fields | {"type": action})
        return data

    def _call(self, action: str, fields: dict[str, Any]) -> dict[str, Any]:
        with self._lock:
            data = self._connection.call(action, add_delivery_fields(action, fields)) or {}
            self._connection.ack_leases(data.pop("leased", None))
            return data
