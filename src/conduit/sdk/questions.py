"""Questions: a handler asking one, and a caller answering it while it waits."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from conduit.api.requests import CancelCall, ReplyCall, RequestInputCall, WaitCall
from conduit.api.responses import Outcome, QuestionView, Status
from conduit.client.encoding import encode_body, encode_request
from conduit.client.node_client import NodeClient
from conduit.client.requests import generate_id
from conduit.errors import ConduitError, ErrorCode
from conduit.model import states
lazy from conduit.sdk.signatures import make_awaitable

type InputCallback = Callable[[QuestionView], str | Awaitable[str]]


async def ask_question(
    client: NodeClient,
    reference: dict[str, Any],
    text: str,
    choices: Sequence[str] = (),
    *,
    timeout: float | None = None,
    approver: str = "",
) -> Status:
    """Ask about the received request that `reference` identifies. Return the question's status.

    After `timeout`, or if this call is cancelled, the question is cancelled.
    """
    request = RequestInputCall(
        **reference,
        question_id=generate_id(),
        text=text,
        choices=list(choices),
        approver=approver,
        timeout=timeout,
    )
    cancel = CancelCall(agent_name=request.agent_name, request_id=request.question_id, timeout=1)
    try:
        status = await client.call_as(Status, request)
    except asyncio.CancelledError:
        if session := client.session:
            session.write(encode_request(cancel))
        raise
    if status.state not in states.TERMINAL_STATES:
        await client.call(cancel)
        request.timeout = 0  # The answer may have come first.
        status = await client.call_as(Status, request)
    client.ack_leases(status.leased)
    return status


async def answer_questions[T: Outcome](
    client: NodeClient,
    outcome: T,
    on_input: InputCallback | None,
    wait_request: WaitCall,
    wait: Callable[[WaitCall], Awaitable[T]],
) -> T:
    """While `outcome` has a question, answer it with `on_input` and `wait` again."""
    while on_input and (question := outcome.question):
        answer = await make_awaitable(on_input)(question)
        reply = ReplyCall(agent_name=wait_request.agent_name, request_id=question.request_id)
        reply.result = encode_body(answer)
        try:
            await client.call(reply)
        except ConduitError as error:
            if error.code != ErrorCode.ALREADY_FINISHED:  # Its request ended in the meantime.
                raise
        wait_request.after_question = question.request_id
        outcome = await wait(wait_request)
    return outcome
