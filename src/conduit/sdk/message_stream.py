"""Iterating over a mailbox, with each message confirmed only after it has been processed."""

import asyncio
from contextlib import suppress
from typing import Self

from conduit import limits
from conduit.api.requests import InboxCall
from conduit.api.responses import Message
from conduit.client.node_client import NodeClient


class MessageStream:
    """The iterator of `AsyncAgent.messages`. Asking for a message confirms the previous one.

    It is a class because an async generator is finalized in a later task, which would let the
    caller's next `inbox` miss the message that an exception left unconfirmed.
    """

    def __init__(self, client: NodeClient, agent_name: str, timeout: float | None) -> None:
        self._client = client
        self._agent_name = agent_name
        self._timeout = limits.LONGEST_WAIT_SECONDS if timeout is None else timeout
        self._loop: asyncio.AbstractEventLoop | None = None
        self._leased_row_ids: list[int] = []
        self._previous_key: object = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        self._loop = asyncio.get_running_loop()
        while True:
            self._client.ack_leases(self._leased_row_ids)
            self._leased_row_ids = []
            request = InboxCall(agent_name=self._agent_name, timeout=self._timeout, limit=1)
            page = await self._client.call(request)
            if not page.messages:
                raise StopAsyncIteration
            self._leased_row_ids = page.leased
            message = page.messages[0]
            key = (message.number, message.kind, message.state, message.error)
            if key != self._previous_key:  # It repeats if a restart lost the confirmation.
                self._previous_key = key
                return message

    async def aclose(self) -> None:
        self.release_lease()

    def __del__(self) -> None:
        if self._leased_row_ids and self._loop:
            with suppress(RuntimeError):  # No loop is running in this thread.
                if asyncio.get_running_loop() is self._loop:
                    self.release_lease()
                    return
            with suppress(RuntimeError):  # The loop has closed, and its connection with it.
                self._loop.call_soon_threadsafe(self._client.release_leases, self._leased_row_ids)

    def release_lease(self) -> None:
        """Return the current message to the mailbox."""
        self._client.release_leases(self._leased_row_ids)
        self._leased_row_ids = []
