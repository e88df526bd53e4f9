"""Deadlock resolution for the blocking dialect.

There, a turn in a closed chat lasts until the messages that it sent are answered. If such an answer
depends on the bot's next turn, or on an agent that is waiting for this turn, nothing progresses.
"""

import asyncio
import itertools
import time

from conduit.bridges.base import BridgeContext
from conduit.bridges.hermes.outbox import BotOutbox
from conduit.bridges.hermes.turn import RequestTurn, Turn
from conduit.errors import ErrorCode
from conduit.model import states
from conduit.model.message import ErrorInfo, MessageRecord

CYCLE_TIMEOUT_SECONDS = 5.0  # A turn in an open chat waits for no reply, and may end in this time.
CROSSED_MESSAGES_TIMEOUT_SECONDS = 120.0  # Hermes's own wait for a busy bot.

_CHECK_INTERVAL_SECONDS = 0.5
_MAX_CHECKED_MESSAGES = 1000


async def resolve_deadlocks(context: BridgeContext, outbox: BotOutbox, turn: Turn) -> None:
    """Until cancelled, fail each pending message to the bot that `turn` may be waiting for."""
    first_seen_times: dict[int, float] = {}
    error = ErrorInfo(
        ErrorCode.TARGET_BUSY,
        f"{turn.mailbox} is waiting for an answer that may depend on this message, so it was not "
        "delivered. Put its content in your answer.",
    )
    while True:
        await asyncio.sleep(_CHECK_INTERVAL_SECONDS)
        awaited = outbox.list_awaited_messages(turn.mailbox, turn.message)
        if not awaited:
            continue
        if isinstance(turn, RequestTurn) and turn.message.envelope.is_awaited:
            _release_from_caller(context, outbox, turn.message, awaited)
        addresses = set(map(context.get_recipient_address, awaited))
        for message in itertools.islice(context.iter_pending(turn.mailbox), _MAX_CHECKED_MESSAGES):
            envelope, cause = message.envelope, turn.message.envelope
            if message is turn.message:
                continue
            if envelope.chain_key == cause.chain_key and envelope.hops > cause.hops + 1:
                timeout = CYCLE_TIMEOUT_SECONDS
            elif "@" in envelope.sender and context.get_sender_address(message) in addresses:
                timeout = CROSSED_MESSAGES_TIMEOUT_SECONDS
            else:
                continue
            now = time.monotonic()
            if now - first_seen_times.setdefault(message.row_id, now) >= timeout:
                context.transition_to(message, states.FAILED, error)


def _release_from_caller(
    context: BridgeContext, outbox: BotOutbox, request: MessageRecord, awaited: list[MessageRecord]
) -> None:
    """Hermes tells bots to answer with `message_agent`, but a caller in `ask` reads no inbox."""
    caller = context.get_sender_address(request)
    for message in awaited:
        is_stalled = (
            message.state == states.DELIVERED
            and time.time() - message.envelope.created_at >= CYCLE_TIMEOUT_SECONDS
        )
        if is_stalled and context.get_recipient_address(message) == caller:
            outbox.release_sender(
                message,
                f"Your message is in the inbox of {caller}, which is waiting for this turn's own "
                "reply. Give your whole answer now as plain text, without message_agent.",
            )
