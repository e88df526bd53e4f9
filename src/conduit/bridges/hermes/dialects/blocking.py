"""`bot_relay.deliver` as a call that lasts for the whole turn. Repeating it runs another turn."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Coroutine
from typing import Any

from conduit.bridges.hermes.formatting import create_turn_error
from conduit.bridges.hermes.rpc import CallRejectedError, RpcConnection
from conduit.bridges.hermes.turn import (
    TURN_TIMEOUT_SECONDS,
    Turn,
    TurnInput,
    TurnNotStartedError,
    create_unknown_outcome_error,
)
from conduit.errors import ConduitError, ErrorCode

# A delivery occupies one of the gateway's 8 workers, which drains and replies also need. One slot
# is reserved for messages sent by a turn, because the other deliveries may be waiting for them.
_MAX_DELIVERIES = 6
_MAX_FIRST_HOP_DELIVERIES = 5

_SENDER_FIELDS_REJECTED = 4095
_FIRST_SERVER_ERROR = 5000
_TARGET_BUSY = 5096
_ERROR_CODES = {
    4091: ErrorCode.TOO_LARGE,
    4092: ErrorCode.UNKNOWN_AGENT,
    5092: ErrorCode.HANDLER_FAILED,
    5093: ErrorCode.HANDLER_FAILED,
}
_RECEIPT_TEXT = re.compile(r"(Delivered into|Queued for) @[\w-]+'s open Bot Chat; ")


class BlockingDialect:
    """Runs the turns of all bots on `connection`. `monitor_turn` runs during each turn."""

    def __init__(
        self, connection: RpcConnection, monitor_turn: Callable[[Turn], Coroutine[Any, Any, None]]
    ) -> None:
        self._connection = connection
        self._monitor_turn = monitor_turn
        self._slots = asyncio.Semaphore(_MAX_DELIVERIES)
        self._first_hop_slots = asyncio.Semaphore(_MAX_FIRST_HOP_DELIVERIES)

    async def run_turn(self, turn: Turn) -> str:
        is_nested = turn.message.envelope.hops > 0
        async with contextlib.nullcontext() if is_nested else self._first_hop_slots, self._slots:
            await turn.begin(is_repeatable=False)
            monitor = asyncio.create_task(self._monitor_turn(turn))
            try:
                result = await self._call_deliver(turn.input)
            except CallRejectedError as rejection:
                raise _convert_rejection(rejection) from None
            finally:
                monitor.cancel()
        reply = str(result.get("reply") or "")
        if _RECEIPT_TEXT.match(reply):
            raise ConduitError(
                ErrorCode.REPLY_UNAVAILABLE,
                "The message is in the bot's open chat, and Hermes kept the reply there.",
                hint="Read the reply in that chat, and do not resend the message.",
            )
        return reply

    async def _call_deliver(self, turn_input: TurnInput) -> dict[str, Any]:
        params = {"profile": turn_input.profile, "message": turn_input.text}
        # These fields make Hermes attribute the turn to a bot, and not to the gateway's owner.
        sender_fields = {
            "from_profile": turn_input.from_handle,
            "from_handle": turn_input.from_handle,
            "from_connection": turn_input.from_connection,
        }
        call = self._connection.call
        try:
            return await call("bot_relay.deliver", params | sender_fields, TURN_TIMEOUT_SECONDS)
        except CallRejectedError as rejection:
            if rejection.rpc_code != _SENDER_FIELDS_REJECTED:
                raise
        return await call("bot_relay.deliver", params, TURN_TIMEOUT_SECONDS)


def _convert_rejection(rejection: CallRejectedError) -> ConduitError:
    if rejection.rpc_code == _TARGET_BUSY:
        return TurnNotStartedError(ErrorCode.TARGET_BUSY, rejection.cause)
    if rejection.rpc_code >= _FIRST_SERVER_ERROR and rejection.rpc_code not in _ERROR_CODES:
        return create_unknown_outcome_error(f"{rejection.cause}.")
    code = _ERROR_CODES.get(rejection.rpc_code, ErrorCode.GATEWAY_ERROR)
    return create_turn_error(code, rejection.cause, rejection.reason)
