"""Determining the agent that each tool call is made for."""

import asyncio
import os
from collections.abc import Collection
from dataclasses import dataclass, replace

from conduit.api import requests as calls
from conduit.client.node_client import NodeClient
from conduit.hosts import hermes
from conduit.hosts.reservations import get_table_version
from conduit.hosts.session import HostSession, find_mcp_session, is_served
from conduit.model import states
from conduit.presentation.prompts import Json

_MAX_RUNNING_REQUESTS = 1000


@dataclass(frozen=True)
class AgentIdentity:
    """The caller. It has no inbox if a runner or a bridge passes it its messages."""

    name: str
    parent_id: str = ""  # The request that it is handling.
    has_inbox: bool = True


class IdentityResolver:
    """Tracks the name of each session that uses this server, and attaches it to the node.

    A session's name changes when its host resumes another conversation, which only a hook learns.
    """

    def __init__(self, client: NodeClient, session: HostSession, fixed_name: str) -> None:
        self._client = client
        self._session = session
        self._fixed_name = fixed_name
        self._attachments: dict[str, tuple[HostSession, str]] = {}  # By session key.
        self._table_version: object = None
        self._lock = asyncio.Lock()

    @property
    def needs_session_key(self) -> bool:
        """Whether the caller is unknown until a tool call identifies it."""
        is_named = self._fixed_name or self._session.explicit_name
        return self._session.is_shared_process and not is_named

    def list_names(self) -> Collection[str]:
        return [name for _, name in self._attachments.values()]

    async def resolve(self, metadata: Json, hermes_context: object = None) -> AgentIdentity:
        """Return the caller of a request. Its first request gives it a card."""
        session_key = str(metadata.get("sessionId", "")) if self.needs_session_key else ""
        if self._session.is_hermes_server and not self._fixed_name:
            context = hermes_context if isinstance(hermes_context, dict) else {}
            session_key = context.get("profile_directory") or hermes.get_profile_directory()
            if identity := await self._find_hermes_identity(session_key, context.get("prompt", "")):
                return identity
        await self.refresh()
        async with self._lock:
            if session_key not in self._attachments:
                await self._attach(replace(self._session, session_key=session_key))
            name = self._attachments[session_key][1]
        return AgentIdentity(name, os.environ.get("CONDUIT_REQUEST_ID", ""), not is_served())

    async def refresh(self) -> None:
        """Follow the name changes that hooks have made."""
        if self._fixed_name or get_table_version(self._client.home) == self._table_version:
            return
        async with self._lock:
            version = get_table_version(self._client.home)
            if self._session.host is None and (recognized := find_mcp_session()).host:
                self._session.release_name()  # A hook has since identified the parent process.
                self._session = recognized
            for key, (session, name) in list(self._attachments.items()):
                if session.host != self._session.host or session.find_name() != name:
                    del self._attachments[key]
                    await self._client.call(calls.DetachSessionCall(agent_name=name))
                    if not self.needs_session_key:
                        await self._attach(self._session)
            self._table_version = version

    async def reattach(self) -> None:
        """Attach every session again, after the node has restarted."""
        for session, name in list(self._attachments.values()):
            await self._client.call(self._build_attach_call(session, name), retry=False)

    async def _attach(self, session: HostSession) -> None:
        name = self._fixed_name or session.reserve_name()
        await self._client.call(self._build_attach_call(session, name))
        self._attachments[session.session_key] = (session, name)

    def _build_attach_call(self, session: HostSession, name: str) -> calls.AttachSessionCall:
        is_generated = not (self._fixed_name or session.explicit_name)
        description = session.description if is_generated else ""
        return calls.AttachSessionCall(agent_name=name, description=description)

    async def _find_hermes_identity(self, directory: str, prompt: str) -> AgentIdentity | None:
        """Return the served agent whose turn this is, or else the profile's bridged address."""
        if hermes.is_runner_prompt(prompt):
            query = calls.LogCall(state=states.READ, limit=_MAX_RUNNING_REQUESTS, max_bytes=0)
            if request := hermes.find_served_request(prompt, await self._client.call_json(query)):
                name = request["to"].partition("@")[0]
                return AgentIdentity(name, request["request_id"], has_inbox=False)
        address = hermes.find_bot_address(await self._client.call_json(calls.NodeCall()), directory)
        return AgentIdentity(address, has_inbox=False) if address else None
