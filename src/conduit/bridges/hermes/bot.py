"""Delivery to one bot: one turn at a time, and at most one turn per message."""

import asyncio
from functools import partial
from hashlib import blake2b

import msgspec

from conduit.bridges.base import BridgeContext
from conduit.bridges.delivery_loop import DeliveryLoop
from conduit.bridges.hermes import formatting
from conduit.bridges.hermes.outbox import BotOutbox
from conduit.bridges.hermes.relay import RelayChannel
from conduit.bridges.hermes.rpc import CallNotSentError, NoResponseError, RpcConnection
from conduit.bridges.hermes.turn import (
    NOT_REPEATABLE,
    LateReplyTurn,
    RequestTurn,
    Turn,
    TurnInput,
    TurnNotStartedError,
    TurnRunner,
    TurnWithdrawnError,
    create_unknown_outcome_error,
)
from conduit.errors import ConduitError, ErrorCode
from conduit.links.retry import iter_backoff_delays
from conduit.model.message import MessageRecord


class Bot:
    """Runs the turns of `profile`: one for each request to `mailbox`, and for each late reply.

    Args:
        run_turn: The dialect.
        can_resume: Whether `run_turn` can continue a turn that a restart interrupted.
        relay: The channel of the bot's roster and outbox, if the gateway has a relay.
    """

    def __init__(
        self,
        context: BridgeContext,
        outbox: BotOutbox,
        *,
        profile: str,
        mailbox: str,
        connection: RpcConnection,
        relay: RelayChannel | None,
        run_turn: TurnRunner,
        can_resume: bool,
        hourly_limit: int,
    ) -> None:
        self.profile = profile
        self.mailbox = mailbox
        self.active_turn: Turn | None = None
        self._context = context
        self._outbox = outbox
        self._connection = connection
        self._relay = relay
        self._run_turn = run_turn
        self._can_resume = can_resume
        self._last_gateway_error: ConduitError | None = None
        self._turn_lock = asyncio.Lock()
        self._requests = DeliveryLoop(
            context, mailbox, self._deliver_request, hourly_limit=hourly_limit
        )
        self._late_reply_row_ids: set[int] = set()
        self._late_replies: asyncio.Queue[int] = asyncio.Queue()

    @property
    def delivery_error(self) -> ConduitError | None:
        """Why the gateway rejects the current turn, or rejected the last one."""
        error = self.active_turn.blocking_error if self.active_turn else None
        if error and error.code != ErrorCode.TARGET_BUSY:
            return error
        return self._last_gateway_error

    def handle_message_change(self, message: MessageRecord) -> None:
        self._requests.notify()
        if self.active_turn and self.active_turn.message is message:
            self.active_turn.handle_message_change()

    def enqueue_late_reply(self, message: MessageRecord) -> None:
        if message.row_id not in self._late_reply_row_ids:
            self._late_reply_row_ids.add(message.row_id)
            self._late_replies.put_nowait(message.row_id)

    async def deliver_requests(self) -> None:
        for message in self._context.list_started(self.mailbox):
            await self._deliver_request(message)
        await self._requests.run()

    async def deliver_late_replies(self) -> None:
        while True:
            row_id = await self._late_replies.get()
            async with self._turn_lock:
                # The turn that held the lock may have collected the outcome with `conduit wait`.
                message = self._context.get_message(row_id)
                if message and self._context.is_available(message):
                    create_input = partial(self._create_late_reply_input, message)
                    turn = LateReplyTurn(self._context, message, self.mailbox, create_input)
                    await self._execute_turn(turn)
            self._late_reply_row_ids.remove(row_id)

    async def _deliver_request(self, message: MessageRecord) -> None:
        if message.envelope.attachments:
            raise ConduitError(
                ErrorCode.NOT_SUPPORTED,
                "A Hermes bot takes no attachments.",
                hint="Put the content in the message's text.",
            )
        async with self._turn_lock:
            create_input = partial(self._create_request_input, message)
            await self._execute_turn(
                RequestTurn(self._context, message, self.mailbox, create_input)
            )

    async def _execute_turn(self, turn: Turn) -> None:
        """Run `turn`, and record its outcome. After a disconnection, wait to be cancelled."""
        self.active_turn = turn
        try:
            turn.complete(await self._run_with_retries(turn))
            self._last_gateway_error = None
        except TurnWithdrawnError:
            turn.mark_withdrawn()
        except CallNotSentError:
            if turn.get_stored_state() == NOT_REPEATABLE:
                turn.roll_back()
            await asyncio.Future()
        except NoResponseError as error:
            state = turn.get_stored_state()
            if state != NOT_REPEATABLE and not self._connection.is_open:
                await asyncio.Future()
            turn.fail(create_unknown_outcome_error(error.cause) if state else error)
        except ConduitError as error:
            is_rejected = error.code == ErrorCode.GATEWAY_ERROR
            self._last_gateway_error = error if is_rejected else None
            turn.fail(error)
        if self._relay:
            await self._relay.flush_outbox()
        self.active_turn = None

    async def _run_with_retries(self, turn: Turn) -> str:
        if turn.is_resumed:
            is_resumable = self._can_resume and turn.get_stored_state() != NOT_REPEATABLE
            if not is_resumable or turn.input.profile != self.profile:
                raise create_unknown_outcome_error("The connection ended during the turn.")
        elif self._relay:
            await self._relay.wait_for_roster()
        backoff = iter_backoff_delays()
        while True:
            try:
                return await self._run_turn(turn)
            except TurnNotStartedError as error:
                turn.roll_back()
                turn.mark_blocked(error)
            await asyncio.sleep(next(backoff))

    def _create_request_input(self, message: MessageRecord) -> TurnInput:
        envelope = message.envelope
        text = formatting.format_request(envelope.method, self._context.get_params(message))
        if instructions := (envelope.extra or {}).get("instructions"):
            text = f"{text}\n\n{instructions}"
        if envelope.room:
            text = formatting.format_post(envelope, text)
        if envelope.no_reply:
            text = formatting.NO_REPLY_MARKER + text
        return self._create_input(message, self._context.get_sender_address(message), text)

    def _create_late_reply_input(self, message: MessageRecord) -> TurnInput:
        request_id, outcome = message.envelope.id, self._outbox.format_outcome(message)
        if "reply" in outcome:
            text = f"Reply to your earlier message {request_id}: {outcome['reply']}"
        else:
            text = f"Failure of your earlier message {request_id}: {outcome['error']}"
        author = self._context.get_recipient_address(message)
        text = formatting.truncate_text(text, request_id)
        return self._create_input(message, author, text, "reply")

    def _create_input(
        self, message: MessageRecord, author: str, text: str, *id_suffix: str
    ) -> TurnInput:
        envelope, directory = message.envelope, self._context.list_directory()
        prefix = formatting.format_sender_prefix(author, directory, verified=envelope.verified)
        # Each sender chooses its own ids, and the gateway needs an id that is globally unique.
        identity = (message.source_node_id, envelope.sender, envelope.id, envelope.created_at)
        digest = blake2b(msgspec.json.encode((*identity, *id_suffix)), digest_size=16)
        handle, _, connection_id = formatting.encode_target(author).partition("@")
        text = formatting.escape_references(prefix + text)
        return TurnInput(
            digest.hexdigest(), self.profile, text, handle, connection_id, envelope.hops
        )
