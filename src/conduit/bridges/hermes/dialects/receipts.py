"""`bot_relay.deliver` as an idempotent call that returns the turn's current receipt.

The gateway can reject a call before it looks up the receipt, so a rejection says nothing about the
turn. Only `bot_relay.settle` proves that a turn never ran: it returns the receipt of an admitted
id, and permanently refuses any other id.
"""

import asyncio
import time
from typing import Any

from conduit.bridges.hermes.formatting import create_turn_error
from conduit.bridges.hermes.rpc import CallRejectedError, NoResponseError, RpcConnection
from conduit.bridges.hermes.turn import Turn, TurnWithdrawnError, create_unknown_outcome_error
from conduit.errors import ConduitError, ErrorCode
from conduit.links.retry import iter_backoff_delays

_MIN_POLL_SECONDS = 0.02
_MAX_POLL_SECONDS = 2.0
_POLL_FRACTION = 1 / 25  # Of the elapsed time, so that the added latency is 4% at most.

# The gateway gives these before it admits a call.
_VALIDATION_REASONS = frozenset({"invalid_params", "permission_denied", "profile_mismatch"})

type _Receipt = dict[str, Any]


async def run_turn(connection: RpcConnection, turn: Turn) -> str:
    if not turn.is_resumed:
        await turn.begin(is_repeatable=True)
    return await _ReceiptPoller(connection, turn).wait_for_reply()


class _ReceiptPoller:
    """Repeats one delivery until its receipt is final."""

    def __init__(self, connection: RpcConnection, turn: Turn) -> None:
        self._connection = connection
        self._turn = turn
        source = turn.input
        self._author: dict[str, Any] = {
            "id": f"bot:{source.from_connection}/{source.from_handle}",
            "name": source.from_handle,
            "is_bot": True,
        }
        if source.hops:
            self._author["hops"] = source.hops + 1  # Hermes counts from 1, and conduit from 0.
        self._params = {
            "id": source.id,
            "profile": source.profile,
            "message": source.text,
            "author": self._author,
        }
        self._may_be_admitted = turn.is_resumed
        self._is_cancel_sent = False
        self._is_cancel_accepted = False
        self._final_rejection: CallRejectedError | None = None

    async def wait_for_reply(self) -> str:
        start_time, backoff = time.monotonic(), iter_backoff_delays()
        while True:
            try:
                receipt = await self._fetch_receipt()
                if receipt.get("status") not in ("queued", "claimed"):
                    return self._parse_final_receipt(receipt)
                self._may_be_admitted = True
                self._turn.mark_admitted(is_running=receipt["status"] == "claimed")
                await self._forward_cancel()
            except (CallRejectedError, NoResponseError) as error:
                if not self._connection.is_open:
                    raise NoResponseError from None
                # A storage failure can follow the admission's commit.
                if isinstance(error, NoResponseError) or error.reason == "storage_unavailable":
                    self._may_be_admitted = True
                hint = "The identical call will be repeated."
                self._turn.mark_blocked(ConduitError(error.code, f"{error.cause}.", hint=hint))
                await asyncio.sleep(next(backoff))
                continue
            delay = (time.monotonic() - start_time) * _POLL_FRACTION
            await asyncio.sleep(min(max(delay, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS))

    async def _fetch_receipt(self) -> _Receipt:
        """Return the current receipt. A `CallRejectedError` from here is transient."""
        # For a withdrawn message, `deliver` could start the turn, and `settle` cannot.
        if not (self._turn.is_withdrawn or self._final_rejection):
            try:
                return await self._connection.call("bot_relay.deliver", self._params)
            except CallRejectedError as rejection:
                if rejection.is_transient:
                    raise
                self._final_rejection = rejection
        try:
            return await self._connection.call("bot_relay.settle", self._params)
        except CallRejectedError as rejection:
            if rejection.is_transient:
                raise
            final_rejection = self._final_rejection
            if self._may_be_admitted and final_rejection is None:
                # Without `settle`, only `deliver` can report on a turn that may be running.
                return await self._deliver_without_settle()
            if self._may_be_admitted or (
                final_rejection and final_rejection.reason not in _VALIDATION_REASONS
            ):
                cause = (final_rejection or rejection).cause
                raise create_unknown_outcome_error(f"{cause}.") from None
            return {"status": "failed", "refused": True}

    async def _deliver_without_settle(self) -> _Receipt:
        try:
            return await self._connection.call("bot_relay.deliver", self._params)
        except CallRejectedError as rejection:
            if rejection.is_transient:
                raise
            raise create_unknown_outcome_error(f"{rejection.cause}.") from None

    async def _forward_cancel(self) -> None:
        if self._is_cancel_sent or not self._turn.is_withdrawn:
            return
        params = {key: self._params[key] for key in ("id", "profile")}
        try:
            await self._connection.call(
                "bot_relay.cancel", params | {"author_id": self._author["id"]}
            )
        except CallRejectedError as rejection:
            if rejection.is_transient:
                raise
            # This gateway cannot cancel the turn, so its reply will end the message.
        else:
            self._is_cancel_accepted = True
        self._is_cancel_sent = True

    def _parse_final_receipt(self, receipt: _Receipt) -> str:
        status = receipt.get("status")
        if status == "settled":
            return str(receipt.get("reply") or "")
        if status not in ("failed", "cancelled"):
            raise create_unknown_outcome_error(f"Hermes reports the turn as {status}.")
        never_ran = receipt.get("refused") or status == "cancelled"
        if self._turn.is_withdrawn and (never_ran or self._is_cancel_accepted):
            raise TurnWithdrawnError
        detail = receipt.get("error") or f"the turn ended as {status}"
        if receipt.get("refused"):
            rejection = self._final_rejection
            cause = rejection.cause if rejection else f"Hermes said: {detail}"
            reason = rejection.reason if rejection else receipt.get("reason")
            cause = f"The message was not delivered, and no turn ran. {cause}"
            raise create_turn_error(ErrorCode.GATEWAY_ERROR, cause, reason)
        reason = receipt.get("reason") or (status if status == "cancelled" else None)
        raise create_turn_error(ErrorCode.HANDLER_FAILED, f"Hermes said: {detail}", reason)
