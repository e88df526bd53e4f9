"""The SDK's methods that inspect and administer the node."""

import asyncio
import os
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import UNSET

from conduit.api import requests as calls
from conduit.api.responses import (
    ApplyResult,
    BackupResult,
    DeleteResult,
    HandlerView,
    InvitationView,
    InviteResult,
    LogEntry,
    Metrics,
    NodeStatus,
)
from conduit.sdk.caller import AsyncCaller, FilePath
from conduit.sdk.values import to_names
lazy from conduit.client.command import run_command
lazy from conduit.client.connection import Connection
lazy from conduit.client.restore import restore_backup
lazy from conduit.model.backups import BackupManifest


class AsyncOperator(AsyncCaller):
    """Programs use its subclass, `AsyncAgent`."""

    async def node_status(self, *, no_start: bool = False) -> NodeStatus:
        """Return the node's status. With `no_start`, a stopped node raises `node_unavailable`."""

        def get_status() -> NodeStatus:
            with Connection(self.client.home, exact_numbers=False, starts_node=False) as connection:
                return msgspec.convert(connection.call("node"), NodeStatus)

        return await (
            asyncio.to_thread(get_status) if no_start else self.client.call(calls.NodeCall())
        )

    async def handlers(self, name: str = "", *, logs: bool = False) -> list[HandlerView]:
        """Return this node's handlers, or those of `name`. `logs` adds their recent stderr."""
        return await self.client.call_as(
            list[HandlerView], calls.HandlersCall(name=name, logs=logs)
        )

    async def log(
        self,
        *,
        state: str = "",
        agent: str = "",
        since: float = 0,
        thread: str = "",
        search: str = "",
        limit: int = 50,
    ) -> list[LogEntry]:
        """Return the node's newest matching messages, oldest first. `since` is a Unix time."""
        request = calls.LogCall(
            state=state, agent=agent, since=since, thread=thread, search=search, limit=limit
        )
        return await self.client.call(request)

    async def config(self, key: str = "", value: Any = UNSET) -> dict[str, Any]:
        """Return every setting, or the one that `key` names. `value` changes it first."""
        settings: dict[str, Any] = await self.client.call(calls.ConfigCall(key=key, value=value))
        return settings

    async def invite(
        self,
        *,
        broker: str = "",
        listen: str = "",
        agents: Sequence[str] = (),
        uses: int = 1,
        expires: float | None = None,
        role: Literal["member", "worker"] | None = None,
        access_duration: float = 0,
    ) -> InviteResult:
        """Create an invitation that lasts `expires` seconds. With `agents`, it admits a guest."""
        request = calls.InviteCall(
            broker=broker,
            listen=listen,
            default_broker=os.environ.get("CONDUIT_BROKER", ""),
            agents=to_names(agents, "agents"),
            uses=uses,
            expires=expires,
            role=role,
            access_duration=access_duration,
        )
        return await self.client.call(request)

    async def invitations(self) -> list[InvitationView]:
        return await self.client.call_as(list[InvitationView], calls.InvitationsCall())

    async def revoke_invitation(self, invitation: str) -> InvitationView:
        """Make an invitation unusable, given its id or its code. Nodes that joined with it stay."""
        return await self.client.call_as(InvitationView, calls.RevokeCall(invitation=invitation))

    async def connect_hermes(
        self,
        url: str = "",
        *,
        name: str = "",
        token: str = "",
        user: str = "",
        password: str = "",
        receive_only: bool = False,
        bot_mode: bool = False,
        budget: int = 0,
    ) -> dict[str, Any]:
        """Bridge to the Hermes gateway at `url`, or to this machine's."""
        options = {
            f"--hermes={url}" if url else "--hermes": True,
            f"--name={name}": name,
            "--token-file=-": token,
            f"--user={user}": user,
            "--password-file=-": password,
            "--receive-only": receive_only,
            "--bot-mode": bot_mode,
            f"--budget={budget}": budget,
        }
        arguments = [option for option, value in options.items() if value]
        result: dict[str, Any] = await run_command(
            self.client.home, "connect", *arguments, stdin=token or password
        )
        return result

    async def apply(self, path: FilePath, *, dry_run: bool = False) -> ApplyResult:
        """Make the node's declared agents match the TOML file `path`, as `conduit apply` does."""
        arguments = [os.path.abspath(path), *["--dry-run"] * dry_run]
        return msgspec.convert(
            await run_command(self.client.home, "apply", *arguments), ApplyResult
        )

    async def restore(self, path: FilePath) -> BackupManifest:
        """Recreate a node from the backup `path`, in a home that holds none. It is not started."""
        return await asyncio.to_thread(restore_backup, os.fspath(path), self.client.home)

    async def backup(self, path: FilePath) -> BackupResult:
        """Write a backup of the node, which holds its private key, to `path`."""
        request = calls.BackupCall(path=os.path.abspath(path))
        return await self.client.call_as(BackupResult, request)

    async def delete(self, *request_ids: str) -> DeleteResult:
        """Erase finished messages from this node's disk. If one is refused, none is erased."""
        request = calls.DeleteCall(agent_name=self.name, request_ids=list(request_ids))
        return await self.client.call_as(DeleteResult, request)

    async def metrics(self) -> Metrics:
        """Return the node's queue depths, outcomes, durations, links and disk use."""
        return await self.client.call_as(Metrics, calls.MetricsCall())
