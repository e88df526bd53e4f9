"""The relay calls of one connection: writing its roster, draining its outbox, and replying."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

import msgspec

from conduit.bridges.base import BridgeContext
from conduit.bridges.hermes import formatting
from conduit.bridges.hermes.gateway import Gateway
from conduit.bridges.hermes.local_endpoint import DEFAULT_PROFILE
from conduit.bridges.hermes.outbox import BotOutbox, RelayEnvelope, is_agent_online, list_targets
from conduit.bridges.hermes.periodic import PeriodicTask, wait_for_event
from conduit.bridges.hermes.rpc import CallRejectedError, GatewayEvent
from conduit.model.message import MessageRecord

log = logging.getLogger(__name__)

_ROSTER_REFRESH_SECONDS = 60.0  # Hermes ignores the `online` flags of a roster that is 600 s old.
_ROSTER_WAIT_SECONDS = 2.0
_POLL_SECONDS = 0.75  # For an outbox that has no event.
_MISSED_EVENT_POLL_SECONDS = 15.0
_DRAIN_TIMEOUT_SECONDS = 3600.0  # The envelopes of an abandoned drain may never be offered again.
_FLUSH_TIMEOUT_SECONDS = 5.0
_MALFORMED_ID = 4094


class RelayChannel:
    """Serves the roster and outbox behind `gateway.connections[connection_key]`.

    Args:
        drains_outbox: If false, only reply to envelopes that were drained earlier.
        get_active_request: Returns the message that a bot's mailbox is handling.
        on_replied: Called after a reply, which can turn an outcome into a late reply.
    """

    def __init__(
        self,
        context: BridgeContext,
        gateway: Gateway,
        connection_key: str,
        outbox: BotOutbox,
        *,
        drains_outbox: bool,
        get_active_request: Callable[[str], MessageRecord | None],
        on_replied: Callable[[], None],
    ) -> None:
        self._context = context
        self._gateway = gateway
        self._connection_key = connection_key
        self._connection = connection = gateway.connections[connection_key]
        self._outbox = outbox
        self._drains_outbox = drains_outbox
        self._get_active_request = get_active_request
        self._on_replied = on_replied
        self._flush_waiters: list[asyncio.Future[None]] = []
        self._roster_synced = asyncio.Event()
        self._roster_rows: list[dict[str, Any]] | None = None
        self._roster_expiry_time = 0.0

        # `bot_relay.outbox.pending` covers only the default profile's outbox.
        has_event = connection_key == DEFAULT_PROFILE and connection.has_feature("change_events")
        poll_seconds = _MISSED_EVENT_POLL_SECONDS if has_event else _POLL_SECONDS
        suffix = f" of {connection_key}" if gateway.is_local else ""
        self._drain_task = PeriodicTask(f"outbox{suffix}", self._drain_outbox, lambda: poll_seconds)
        self._roster_task = PeriodicTask(
            f"roster{suffix}", self._sync_roster, lambda: _ROSTER_REFRESH_SECONDS
        )
        self._reply_task = PeriodicTask(
            f"replies{suffix}", self._send_replies, lambda: outbox.get_reply_delay(connection_key)
        )
        self.tasks = [self._reply_task]
        if drains_outbox:
            self.tasks += [self._drain_task, self._roster_task]
        if has_event:
            connection.add_listener(self._handle_event)

    def handle_outcome(self) -> None:
        self._reply_task.trigger()

    def handle_roster_change(self) -> None:
        self._roster_synced.clear()
        self._roster_task.trigger()

    async def wait_for_roster(self) -> None:
        """Wait briefly until the gateway knows every agent, so that a bot can address a new one."""
        if self._drains_outbox:
            await wait_for_event(self._roster_synced, _ROSTER_WAIT_SECONDS)

    async def flush_outbox(self) -> None:
        """Drain now, so that what a turn sent joins its chain. The event can be a second late."""
        if self._drains_outbox:
            self._flush_waiters.append(waiter := asyncio.get_running_loop().create_future())
            self._drain_task.trigger()
            await asyncio.wait([waiter], timeout=_FLUSH_TIMEOUT_SECONDS)

    async def withdraw(self, envelope_ids: list[str]) -> None:
        """Clear the roster, and end the bots' waits for `envelope_ids`."""
        if self._drains_outbox:
            await self._connection.call("bot_relay.roster.sync", {"agents": []})
        notice = formatting.format_notice(
            "conduit was disconnected from this gateway. Your message may still be delivered, "
            "but no reply will arrive."
        )
        for envelope_id in envelope_ids:
            await self._connection.call("bot_relay.reply", {"id": envelope_id, **notice})

    def _handle_event(self, event: GatewayEvent) -> None:
        if event.type == "bot_relay.outbox.pending":
            self._drain_task.trigger()

    async def _drain_outbox(self) -> None:
        waiters, self._flush_waiters = self._flush_waiters, []
        try:
            result = await self._connection.call(
                "bot_relay.outbox.drain", {}, _DRAIN_TIMEOUT_SECONDS
            )
        finally:
            for waiter in waiters:
                waiter.set_result(None)
        # The gateway may never offer these again, so nothing is awaited until all are stored.
        for envelope in self._parse_envelopes(result.get("envelopes") or []):
            sender = f"{self._gateway.get_handle(envelope.from_profile)}@{self._context.name}"
            parent = self._get_active_request(sender)
            self._outbox.accept_envelope(envelope, sender, self._connection_key, parent)
            self._reply_task.trigger()

    def _parse_envelopes(self, items: list[object]) -> list[RelayEnvelope]:
        envelopes = []
        for item in items:
            try:
                envelopes.append(msgspec.convert(item, RelayEnvelope))
            except msgspec.ValidationError as error:
                log.warning("%s returned an invalid envelope: %s", self._context.name, error)
        return sorted(envelopes, key=lambda envelope: envelope.created_at)

    async def _send_replies(self) -> None:
        for envelope_id in self._outbox.list_envelope_ids(self._connection_key):
            if due_reply := self._outbox.get_due_reply(envelope_id):
                reply, is_outcome = due_reply
                await self._context.wait_for_commit()
                try:
                    await self._connection.call("bot_relay.reply", {"id": envelope_id, **reply})
                except CallRejectedError as error:
                    if error.rpc_code != _MALFORMED_ID and error.reason != "admission_conflict":
                        raise
                self._outbox.mark_replied(envelope_id, is_outcome=is_outcome)
                self._on_replied()

    async def _sync_roster(self) -> None:
        context = self._context
        # Descriptions become part of each bot's system prompt, so open peers are omitted.
        rows = [
            formatting.format_roster_row(entry, is_online=is_agent_online(entry, context))
            for entry in list_targets(context)
            if entry.namespace != context.name and not entry.card.private
        ]
        if rows != self._roster_rows or time.monotonic() >= self._roster_expiry_time:
            result = await self._connection.call("bot_relay.roster.sync", {"agents": rows})
            count = result.get("count")
            if isinstance(count, int) and count < len(rows):
                log.warning("%s accepted %d of %d roster rows", context.name, count, len(rows))
            self._roster_rows = rows
            self._roster_expiry_time = time.monotonic() + _ROSTER_REFRESH_SECONDS
        if not self._roster_task.is_triggered:
            self._roster_synced.set()
