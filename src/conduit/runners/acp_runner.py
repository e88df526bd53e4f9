"""The handler of `conduit serve --runner acp`: runs each request as one turn of an ACP agent."""

from contextlib import suppress
from functools import partial

from conduit.api.requests import ProgressCall
from conduit.client.node_client import NodeClient
from conduit.errors import ConduitError
from conduit.handler_log import HandlerLog
from conduit.runners.acp import AcpAgent
from conduit.runners.acp_turn import AcpTurn
from conduit.runners.prompt import format_prompt
from conduit.sdk.output_sender import OutputSender
from conduit.sdk.questions import ask_question
from conduit.sdk.values import WorkItem

APPROVAL_TIMEOUT_SECONDS = 24 * 3600.0


class AcpRunner:
    """`approver` is the address that decides on permission requests, or "" for none."""

    def __init__(self, agent: AcpAgent, client: NodeClient, log: HandlerLog, approver: str) -> None:
        self._agent = agent
        self._client = client
        self._log = log
        self._approver = approver

    async def handle(self, work: WorkItem) -> str:
        request_approval = partial(self._request_approval, work) if self._approver else None
        # Senders choose thread ids, so one must not be able to name another's conversation.
        # A room is one conversation, since the missed posts are counted for each member.
        thread_key = work.room or f"{work.sender} {work.thread}"
        async with OutputSender(self._client, work) as output:
            turn = AcpTurn(partial(self._send_progress, work), output.append, request_approval)
            return await self._agent.prompt(thread_key, format_prompt(work), turn)

    async def _send_progress(self, work: WorkItem, text: str) -> None:
        with suppress(ConnectionError, ConduitError):  # Progress is best effort.
            await self._client.call(ProgressCall(**work.get_reference(), text=text), retry=False)

    async def _request_approval(self, work: WorkItem, description: str) -> bool:
        """Return whether the approver said yes. Any failure to get an answer means no."""
        text = f"{work.to}, working on a request from {work.sender}, asks to run: {description}"
        try:
            await self._send_progress(work, f"Waiting for the approval of {self._approver}")
            status = await ask_question(
                self._client,
                work.get_reference(),
                text,
                ("yes", "no"),
                timeout=APPROVAL_TIMEOUT_SECONDS,
                approver=self._approver,
            )
        except ConduitError as error:
            message = f"Cannot ask {self._approver} for approval: {error}\n"
            self._log.append("conduit", message.encode())
            return False
        return status.ok and status.result == "yes"
