"""One turn of a bot, and the stored state that keeps it from running twice."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

import msgspec

from conduit.bridges.base import BridgeContext
from conduit.errors import ConduitError, ErrorCode
from conduit.model import states
from conduit.model.message import ErrorInfo, MessageRecord

log = logging.getLogger(__name__)

TURN_TIMEOUT_SECONDS = 1500.0  # The gateway's lock wait, two attempts of 600 s, and a margin.

NOT_REPEATABLE = "running"
"""The stored state of a turn whose call is not idempotent.

An empty state means that the gateway has not seen the turn. Any other is an encoded `TurnInput`.
"""

_CANCELLED = ErrorInfo(ErrorCode.CANCELLED, "Cancelled by the sender.")
_EXPIRED = ErrorInfo(ErrorCode.EXPIRED, "The ttl elapsed, so the bot's turn was withdrawn.")

type TurnRunner = Callable[[Turn], Awaitable[str]]
"""Runs a turn in one dialect, and returns the bot's reply."""


class TurnInput(msgspec.Struct):
    """What the gateway receives. It is stored, because a repeated call must be identical."""

    id: str
    profile: str
    text: str
    from_handle: str
    from_connection: str
    hops: int = 0


class TurnWithdrawnError(Exception):
    """The message was cancelled or expired, and its turn is not running."""


class TurnNotStartedError(ConduitError):
    """The gateway started no turn, and a later attempt can succeed."""


def create_unknown_outcome_error(cause: str) -> ConduitError:
    return ConduitError(
        ErrorCode.INTERRUPTED,
        f"{cause} The bot's turn may have run, so it was not started again.",
        hint="Check the bot's chat before you resend the message.",
    )


class Turn(ABC):
    """The interface through which a dialect reports a turn's progress.

    Attributes:
        message: The message that causes the turn. Messages sent by the turn join its chain.
        mailbox: The bot's mailbox.
        blocking_error: Why the gateway does not take the turn at present.
    """

    def __init__(
        self,
        context: BridgeContext,
        message: MessageRecord,
        mailbox: str,
        create_input: Callable[[], TurnInput],
    ) -> None:
        self.message = message
        self.mailbox = mailbox
        self.blocking_error: ConduitError | None = None
        self._context = context
        self._cancel_callback: Callable[[], None] | None = None
        state = self.get_stored_state()
        self.is_resumed = bool(state)
        has_input = state and state != NOT_REPEATABLE
        self.input = msgspec.json.decode(state, type=TurnInput) if has_input else create_input()

    @property
    def is_withdrawn(self) -> bool:
        """Whether the turn should no longer run."""
        return False

    @abstractmethod
    def get_stored_state(self) -> str: ...

    @abstractmethod
    def complete(self, reply: str) -> None: ...

    @abstractmethod
    def fail(self, error: ConduitError) -> None: ...

    @abstractmethod
    def mark_withdrawn(self) -> None:
        """Record that the turn was stopped, or never ran."""

    @abstractmethod
    def mark_admitted(self, *, is_running: bool) -> None:
        """Record that the gateway has queued or started the turn."""

    @abstractmethod
    def _store_state(self, state: str) -> None: ...

    async def begin(self, *, is_repeatable: bool) -> None:
        """Commit that the turn may have run. Call this before the gateway sees the turn."""
        if self.is_withdrawn or not self._can_begin():
            raise TurnWithdrawnError
        if is_repeatable:
            self._store_state(msgspec.json.encode(self.input).decode())
        else:
            self._store_state(NOT_REPEATABLE)
            self.mark_admitted(is_running=True)
        await self._context.wait_for_commit()
        if self.is_withdrawn:
            raise TurnWithdrawnError

    def roll_back(self) -> None:
        """Undo `begin`, because the gateway is known not to have started the turn."""
        self._store_state("")

    def mark_blocked(self, error: ConduitError) -> None:
        self.blocking_error = error

    def set_cancel_callback(self, callback: Callable[[], None]) -> None:
        self._cancel_callback = callback

    def handle_message_change(self) -> None:
        if self._cancel_callback and self.is_withdrawn:
            self._cancel_callback()

    def _can_begin(self) -> bool:
        return not self.message.unread_kind or self._context.is_available(self.message)


class RequestTurn(Turn):
    """A turn that answers a request. Its state is stored with the request."""

    @property
    def is_withdrawn(self) -> bool:
        return self.message.cancel_requested or self.message.state in states.FAILURE_STATES

    def get_stored_state(self) -> str:
        return self.message.bridge_state

    def complete(self, reply: str) -> None:
        result = None if self.message.envelope.no_reply else reply
        self._context.store_reply(self.message, msgspec.json.encode(result))

    def fail(self, error: ConduitError) -> None:
        self._context.transition_to(self.message, states.FAILED, ErrorInfo.of(error))

    def mark_withdrawn(self) -> None:
        if self.message.cancel_requested:
            self._context.transition_to(self.message, states.CANCELLED, _CANCELLED)
        else:
            self._context.transition_to(self.message, states.EXPIRED, _EXPIRED)

    def mark_admitted(self, *, is_running: bool) -> None:
        message, self.blocking_error = self.message, None
        state = states.READ if is_running or message.state == states.READ else states.ACCEPTED
        if (state != message.state or message.error) and message.state not in states.FAILURE_STATES:
            self._context.transition_to(message, state)

    def mark_blocked(self, error: ConduitError) -> None:
        super().mark_blocked(error)
        if self.message.state not in states.TERMINAL_STATES:
            self._context.transition_to(self.message, self.message.state, ErrorInfo.of(error))

    def _store_state(self, state: str) -> None:
        self._context.set_bridge_state(self.message, state, transmitted=bool(state))


class LateReplyTurn(Turn):
    """A turn that gives the bot the outcome of `message`, which the bot sent earlier.

    The outcome stays unread until the turn ends. The bot's response goes to nobody.
    """

    def get_stored_state(self) -> str:
        return (self._context.get_state(self._state_key) or b"").decode()

    def complete(self, reply: str) -> None:
        self.mark_withdrawn()

    def fail(self, error: ConduitError) -> None:
        request_id = self.message.envelope.id
        log.warning("%s: the turn for the reply to %s failed: %s", self.mailbox, request_id, error)
        self.mark_withdrawn()

    def mark_withdrawn(self) -> None:
        self._context.ack_reply(self.message)
        self._store_state("")

    def mark_admitted(self, *, is_running: bool) -> None:
        self.blocking_error = None

    @property
    def _state_key(self) -> str:
        return f"late reply {self.message.row_id}"

    def _store_state(self, state: str) -> None:
        self._context.put_state(self._state_key, state.encode() or None)

    def _can_begin(self) -> bool:
        return self._context.is_available(self.message)  # The bot may have collected the outcome.
