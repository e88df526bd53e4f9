"""Sending one message to every agent, or to those with a capability."""

from contextlib import suppress
from hashlib import blake2b
from typing import Any

from msgspec.structs import replace

from conduit.api.requests import BroadcastCall
from conduit.api.responses import BroadcastResult, Status
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model import states
from conduit.model.cards import TEXT_METHOD, DirectoryEntry, check_call, check_method_name
from conduit.model.message import LOCAL_NODE_ID, ErrorInfo, MessageRecord, SendRequest
from conduit.model.names import check_id, quote_text
from conduit.model.payloads import parse_body
from conduit.node.client_connection import Call
from conduit.node.operation_table import DEFERRED, operation
from conduit.node.operations.sending import create_send_request, get_default_timeout, lease_reply
from conduit.node.runtime import Runtime
from conduit.node.validation import run_when_ready
from conduit.node.waiters import has_settled

_MAX_STEM_LENGTH = 100


def select_recipients(
    runtime: Runtime, sender: str, capability: str, *, exclude_self: bool
) -> list[DirectoryEntry]:
    """Return the team's declared agents, with only one of those that share a `broadcast_key`."""
    engine = runtime.engine
    own_card = engine.local_cards.get(sender)
    own_key = own_card.broadcast_key if own_card else sender
    recipients: dict[tuple[str, str], DirectoryEntry] = {}
    for entry in engine.list_directory():
        card, key = entry.card, (entry.node, entry.card.broadcast_key)
        if card.private or card.is_implicit or not engine.is_member(entry.node):
            continue
        if key == (LOCAL_NODE_ID, own_key) and (exclude_self or card.has_handler):
            continue
        if card.has_capability(capability) and (card.name == key[1] or key not in recipients):
            recipients[key] = entry
    return list(recipients.values())


def get_copy_id(broadcast_id: str, address: str) -> str:
    return f"{broadcast_id}-{blake2b(address.encode(), digest_size=6).hexdigest()}"


def send_to_all(
    runtime: Runtime, request: SendRequest, entries: list[DirectoryEntry], capability: str
) -> tuple[list[MessageRecord], list[Status]]:
    """Send a copy to each entry. Return the copies, and a status for each skipped entry."""
    parse_body(request.params)
    check_method_name(request.method)
    stem = check_id(request.id)[:_MAX_STEM_LENGTH]
    is_untargeted_text = request.method in (TEXT_METHOD, "") and not capability.strip()
    for entry in entries:  # So that `ValidationPending` is raised before any copy is stored.
        if request.method in entry.card.methods:
            with suppress(ConduitError):
                check_call(entry.card, entry.address, request.method, request.params)
    sent, skipped = [], []
    for entry in entries:
        copy = replace(
            request, to=entry.address, id=get_copy_id(stem, entry.address), is_broadcast=True
        )
        try:
            if is_untargeted_text and entry.card.plain_command:
                raise ConduitError(
                    ErrorCode.NOT_ALLOWED,
                    f"{entry.address} is a plain command, which plain text to everyone would run.",
                    hint="Select it by a capability or a method.",
                )
            sent.append(runtime.engine.send(copy, entry))
        except ConduitError as error:
            skipped.append(
                Status(
                    ok=False,
                    request_id=None,
                    state="skipped",
                    error=ErrorInfo.of(error),
                    sender=runtime.engine.get_address(LOCAL_NODE_ID, request.sender),
                    to=entry.address,
                    method=request.method,
                )
            )
    return sent, skipped


@operation(BroadcastCall)
def broadcast(call: Call, request: BroadcastCall) -> Any:
    call.connection.block_input(call)
    return run_when_ready(call.runtime, lambda: _broadcast(call, request))


def _broadcast(call: Call, request: BroadcastCall) -> Any:
    """Send one message to each selected agent, and respond with their statuses."""
    runtime, target_state = call.runtime, request.until or states.DELIVERED
    send_request = replace(create_send_request(call, request, ""), delay_ack=False)
    entries = select_recipients(
        runtime, send_request.sender, request.capability, exclude_self=request.exclude_self
    )
    sent, skipped = send_to_all(runtime, send_request, entries, request.capability)
    call.connection.unblock_input(call)
    if not sent:
        raise _create_no_recipient_error(request.capability, skipped)

    def respond() -> None:
        statuses = [runtime.serializer.create_status(message, target_state) for message in sent]
        result = BroadcastResult(all(status.ok for status in statuses), statuses + skipped)
        if request.collect and call.is_open:
            result.leased = [message.row_id for message in sent if lease_reply(call, message)]
        call.respond(result)

    awaited = [message for message in sent if not has_settled(message, target_state)]
    if not awaited:
        respond()
        return DEFERRED
    timeout = request.timeout
    if timeout is None:
        timeout = max(get_default_timeout(runtime, message, target_state) for message in awaited)
    call.waiter = runtime.waiters.wait_for_state(
        awaited,
        target_state,
        timeout,
        respond,
        job=send_request.parent,
        shortens=request.timeout is None and target_state != states.ANSWERED,
    )
    return DEFERRED


def _create_no_recipient_error(capability: str, skipped: list[Status]) -> ConduitError:
    if skipped and (first := skipped[0].error):
        return ConduitError(first.code, f"No agent takes this broadcast. {first.message}")
    condition = (
        f"has the capability {quote_text(capability)}"
        if capability
        else "can receive this broadcast"
    )
    return ConduitError(
        ErrorCode.UNKNOWN_AGENT, f"No agent {condition}.", example=Example("agents")
    )
