"""Everything that runs between one connection to a gateway and its loss."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from conduit.bridges.base import BridgeContext
from conduit.bridges.hermes import formatting
from conduit.bridges.hermes.bot import Bot
from conduit.bridges.hermes.deadlocks import resolve_deadlocks
from conduit.bridges.hermes.dialects import receipts
from conduit.bridges.hermes.dialects.blocking import BlockingDialect
from conduit.bridges.hermes.dialects.chat import ChatDialect
from conduit.bridges.hermes.gateway import DEFAULT_HANDLE, Dialect, Gateway, HermesProfile
from conduit.bridges.hermes.outbox import BotOutbox
from conduit.bridges.hermes.periodic import PeriodicTask
from conduit.bridges.hermes.relay import RelayChannel
from conduit.bridges.hermes.rpc import RpcConnection
from conduit.bridges.hermes.settings import HermesSettings
from conduit.bridges.hermes.turn import TurnRunner, create_unknown_outcome_error
from conduit.errors import ConduitError, ErrorCode
from conduit.model import states
from conduit.model.cards import TEXT_METHOD, Card, Method
from conduit.model.message import ErrorInfo, MessageRecord

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 60.0  # Hermes sends no event for a new profile.
_UNSERVED_REFRESH_SECONDS = 2.0  # While a known bot has no connection.
_CLOSE_DELAY_SECONDS = 0.05  # Lets tasks process the last frames, which may contain envelopes.
_WITHDRAW_TIMEOUT_SECONDS = 2.0


class GatewaySession:
    """Owns the bots, relay channels and background tasks of an open `Gateway`.

    Attributes:
        bots: By mailbox.
        unserved_mailboxes: The profile of each registered bot that has no connection.
    """

    def __init__(
        self, context: BridgeContext, gateway: Gateway, outbox: BotOutbox, settings: HermesSettings
    ) -> None:
        self.name = context.name
        self.gateway = gateway
        self.drains_outbox = gateway.has_relay and not settings.receive_only
        self.profiles: list[HermesProfile] = []
        self.bots: dict[str, Bot] = {}
        self.unserved_mailboxes: dict[str, str] = {}
        self._context = context
        self._outbox = outbox
        self._settings = settings
        self._channels: dict[str, RelayChannel] = {}
        self._bot_tasks: dict[str, list[asyncio.Task[None]]] = {}
        self._blocking_dialect: BlockingDialect | None = None
        self._task_group = asyncio.TaskGroup()
        self._refresh_task = PeriodicTask(
            "profiles",
            self._refresh_bots,
            lambda: _UNSERVED_REFRESH_SECONDS if self._has_unserved_bots else _REFRESH_SECONDS,
        )
        self._late_reply_task = PeriodicTask(
            "late replies", self._dispatch_late_replies, lambda: _REFRESH_SECONDS
        )

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Serve until a connection closes, then raise. Call `on_ready` once the bots are listed."""
        try:
            async with self._task_group:
                if self._settings.bot_mode and self.drains_outbox:
                    await self.gateway.enable_bot_mode()
                await self._list_bots()
                self._task_group.create_task(self._refresh_task.run())
                self._task_group.create_task(self._late_reply_task.run())
                on_ready()
                await self.gateway.disconnected.wait()
                await asyncio.sleep(_CLOSE_DELAY_SECONDS)
                raise ConduitError(
                    ErrorCode.GATEWAY_UNREACHABLE,
                    f"The Hermes gateway at {self.gateway.endpoint.label} closed the connection.",
                )
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def withdraw(self) -> None:
        """Remove the team from the gateway's rosters, after `run` was cancelled for good."""
        withdrawals = [
            channel.withdraw(self._outbox.list_envelope_ids(key))
            for key, channel in self._channels.items()
        ]
        try:
            async with asyncio.timeout(_WITHDRAW_TIMEOUT_SECONDS):
                await asyncio.gather(*withdrawals)
        except (ConduitError, TimeoutError) as error:
            log.warning("%s: the roster was not cleared: %r", self._context.name, error)

    def list_periodic_tasks(self) -> list[PeriodicTask]:
        channel_tasks = [task for channel in self._channels.values() for task in channel.tasks]
        return [self._refresh_task, self._late_reply_task, *channel_tasks]

    def get_mailbox(self, profile: str) -> str:
        return f"{self.gateway.get_handle(profile)}@{self._context.name}"

    def get_active_request(self, mailbox: str) -> MessageRecord | None:
        bot = self.bots.get(mailbox)
        return bot.active_turn.message if bot and bot.active_turn else None

    def handle_message_change(self, message: MessageRecord) -> None:
        envelope = message.envelope
        if not message.destination_node_id and (bot := self.bots.get(envelope.recipient)):
            bot.handle_message_change(message)
        if not message.source_node_id and envelope.sender.endswith(f"@{self._context.name}"):
            for channel in self._channels.values():
                channel.handle_outcome()
            if message.state in states.TERMINAL_STATES:
                self._late_reply_task.trigger()

    def handle_roster_change(self) -> None:
        for channel in self._channels.values():
            channel.handle_roster_change()

    @property
    def _has_unserved_bots(self) -> bool:
        return bool(self.unserved_mailboxes or self.gateway.connection_errors)

    async def _refresh_bots(self) -> None:
        await self.gateway.connect_new_profiles()
        await self._list_bots()

    async def _list_bots(self) -> None:
        """Start, stop, register and unregister bots to match the gateway's profiles."""
        context, gateway = self._context, self.gateway
        self.profiles = await gateway.list_profiles()
        if gateway.has_relay:
            for key in gateway.connections.keys() - self._channels.keys():
                self._start_channel(key)
        profiles = {self.get_mailbox(profile.name): profile for profile in reversed(self.profiles)}
        for mailbox, bot in list(self.bots.items()):
            if mailbox not in profiles or profiles[mailbox].name != bot.profile:
                del self.bots[mailbox]
                for task in self._bot_tasks.pop(mailbox):
                    task.cancel()
        registered_mailboxes = {card.name for card in context.list_agents()}
        self.unserved_mailboxes = {}
        for mailbox, profile in profiles.items():
            if connection := gateway.get_connection(profile.name):
                context.publish_card(self._create_card(profile))
                if mailbox not in self.bots:
                    self._start_bot(mailbox, profile.name, connection)
            elif mailbox in registered_mailboxes:
                self.unserved_mailboxes[mailbox] = profile.name
                context.set_online(mailbox, False)
        error = ErrorInfo.of(create_unknown_outcome_error("The bot was deleted."))
        for mailbox in registered_mailboxes - profiles.keys():
            for message in context.list_started(mailbox):
                context.transition_to(message, states.FAILED, error)
            context.unregister_agent(mailbox)
        self._late_reply_task.trigger()

    def _start_channel(self, connection_key: str) -> None:
        channel = self._channels[connection_key] = RelayChannel(
            self._context,
            self.gateway,
            connection_key,
            self._outbox,
            drains_outbox=self.drains_outbox,
            get_active_request=self.get_active_request,
            on_replied=self._late_reply_task.trigger,
        )
        for task in channel.tasks:
            task.trigger()
            self._task_group.create_task(task.run())

    def _start_bot(self, mailbox: str, profile: str, connection: RpcConnection) -> None:
        bot = self.bots[mailbox] = Bot(
            self._context,
            self._outbox,
            profile=profile,
            mailbox=mailbox,
            connection=connection,
            relay=self._channels.get(self.gateway.get_connection_key(profile)),
            run_turn=self._create_turn_runner(profile, connection),
            can_resume=self.gateway.dialect is Dialect.RECEIPTS,
            hourly_limit=self._settings.budget,
        )
        loops = (bot.deliver_requests(), bot.deliver_late_replies())
        self._bot_tasks[mailbox] = [self._task_group.create_task(loop) for loop in loops]

    def _create_turn_runner(self, profile: str, connection: RpcConnection) -> TurnRunner:
        if self.gateway.dialect is Dialect.RECEIPTS:
            return partial(receipts.run_turn, connection)
        # The blocking `deliver` takes the profile name `hermes` as an alias of `default`.
        if self.gateway.dialect is Dialect.CHAT or profile.lower() == DEFAULT_HANDLE:
            return ChatDialect(self._context, connection, profile).run_turn
        if self._blocking_dialect is None:
            monitor_turn = partial(resolve_deadlocks, self._context, self._outbox)
            self._blocking_dialect = BlockingDialect(connection, monitor_turn)
        return self._blocking_dialect.run_turn

    async def _dispatch_late_replies(self) -> None:
        for message in self._outbox.iter_late_replies():
            sender = message.envelope.sender
            if message.envelope.no_reply or self._context.get_card(sender) is None:
                self._context.ack_reply(message)
            elif bot := self.bots.get(sender):
                bot.enqueue_late_reply(message)

    def _create_card(self, profile: HermesProfile) -> Card:
        text_schema: dict[str, object] = {"type": "string"}
        if self.gateway.has_relay:
            text_schema["maxLength"] = formatting.MAX_TEXT_LENGTH
        schema = {"type": "object", "properties": {"text": text_schema}, "required": ["text"]}
        method = Method("Runs one turn, and answers with the bot's reply.", schema)
        return Card(
            self.gateway.get_handle(profile.name),
            description=(profile.description or "")[:2000],
            agent_type=formatting.AGENT_TYPE,
            metadata={"title": profile.title[:120]} if profile.title else {},
            methods={TEXT_METHOD: method},
            any_method=True,
        )
