"""The bridge to one Hermes gateway: reconnection, and the node's view of the current session."""

import logging
from typing import Any

from conduit.bridges.base import Bridge, BridgeContext, Check
from conduit.bridges.hermes.diagnostics import check_disconnected, check_session, describe_session
from conduit.bridges.hermes.gateway import open_gateway
from conduit.bridges.hermes.outbox import BotOutbox
from conduit.bridges.hermes.session import GatewaySession
from conduit.bridges.hermes.settings import parse_settings
from conduit.bridges.hermes.turn import NOT_REPEATABLE, create_unknown_outcome_error
from conduit.errors import ConduitError, ErrorCode
from conduit.links.retry import Reconnector
from conduit.model import states
from conduit.model.message import ErrorInfo, MessageRecord

log = logging.getLogger(__name__)


class HermesBridge(Bridge):
    """Keeps a `GatewaySession` running. Each of the gateway's profiles is one mailbox."""

    accepts_local_senders = True  # Without a relay, bots send through the CLI or the MCP server.

    def __init__(self, context: BridgeContext, settings: dict[str, Any]) -> None:
        super().__init__(context, settings)
        self._settings = parse_settings(settings)
        self._endpoint = self._settings.create_endpoint()
        self.label = self._endpoint.label
        self._outbox = BotOutbox(context)
        self._reconnector = Reconnector()
        self._session: GatewaySession | None = None  # The latest, which may have ended.
        self._is_removed = False

    async def run(self) -> None:
        context = self.context
        namespaces = {entry.namespace for entry in context.list_directory()}
        if context.name in namespaces and not context.list_agents():
            cause, hint = f"The name '{context.name}' is taken.", "Choose another with --name."
            self.set_status(ConduitError(ErrorCode.NAME_TAKEN, cause, hint=hint))
            return
        self._fail_interrupted_turns("The node or this connection restarted during the turn.")
        await self._reconnector.run(self._run_session, self._handle_disconnection)

    async def verify_settings(self) -> None:
        async with open_gateway(self._endpoint) as gateway:
            await gateway.list_profiles()

    def handle_message_change(self, message: MessageRecord) -> None:
        if self._session:
            self._session.handle_message_change(message)

    def handle_directory_change(self) -> None:
        if self._session:
            self._session.handle_roster_change()

    def get_active_request(self, mailbox: str) -> MessageRecord | None:
        return self._session.get_active_request(mailbox) if self._session and self.up else None

    def handle_resume(self) -> None:
        # Dropping a live connection would lose its turns. Pings detect a dead connection.
        if not self.up:
            self._reconnector.handle_resume()

    def handle_removal(self) -> None:
        self._is_removed = True
        error = ErrorInfo.of(create_unknown_outcome_error("The gateway was disconnected."))
        for card in self.context.list_agents():
            for message in self.context.iter_pending(card.name):
                if message.bridge_state:
                    self.context.transition_to(message, states.FAILED, error)

    def get_details(self) -> dict[str, Any]:
        return {
            "version": self._endpoint.version,
            "receive_only": self._settings.receive_only,
            **describe_session(self._session),
        }

    async def run_checks(self) -> list[Check]:
        if self.up and self._session:
            return check_session(f"bridge {self.context.name}", self._session)
        return [check_disconnected(self.context.name, self.label, self.last_error)]

    async def _run_session(self) -> None:
        async with open_gateway(self._endpoint) as gateway:
            self._session = GatewaySession(self.context, gateway, self._outbox, self._settings)
            try:
                await self._session.run(self._handle_connection)
            finally:
                if self._is_removed:
                    await self._session.withdraw()

    def _handle_connection(self) -> None:
        self._reconnector.mark_connected()
        self.set_status(None)

    def _handle_disconnection(self, error: ConduitError) -> None:
        if self.up:
            log.warning("%s: %s", self.context.name, error)
        self.set_status(error)
        for card in self.context.list_agents():
            self.context.set_online(card.name, False)
        self._fail_interrupted_turns("The connection to the gateway was lost.")

    def _fail_interrupted_turns(self, cause: str) -> None:
        """Fail the started turns that cannot be resumed, without waiting for a reconnection."""
        error = ErrorInfo.of(create_unknown_outcome_error(cause))
        for card in self.context.list_agents():
            for message in self.context.list_started(card.name):
                if message.bridge_state == NOT_REPEATABLE:
                    self.context.transition_to(message, states.FAILED, error)
