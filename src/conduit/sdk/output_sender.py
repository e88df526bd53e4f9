"""Streaming a handler's output to its node."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Self

from conduit import limits
from conduit.api.requests import OutputCall
from conduit.client.node_client import NodeClient, is_outage
from conduit.client.retry import RETRY_DELAY_SECONDS
from conduit.errors import ConduitError, ErrorCode
from conduit.sdk.values import WorkItem

_MAX_CHUNK_BYTES = 64 * limits.KIB
_FLUSH_TIMEOUT_SECONDS = 1.0


class OutputSender:
    """The output of one request. A task sends it, so `append` never waits for the node.

    The node keeps output only in memory, so all of it is sent again after a reconnect.
    """

    def __init__(self, client: NodeClient, work: WorkItem) -> None:
        self._client = client
        self._work = work
        self._output = bytearray()
        self._is_stale = asyncio.Event()  # The node may lack some of the output.
        self._is_sent = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._task is None:
            return
        try:
            # A result holds the whole output, but an error does not, so send the rest first.
            if error_type and issubclass(error_type, Exception) and self._client.session:
                await asyncio.wait_for(self._is_sent.wait(), _FLUSH_TIMEOUT_SECONDS)
        except TimeoutError:
            pass
        finally:
            self._task.cancel()

    @property
    def text(self) -> str:
        return self._output.decode()

    def append(self, text: str) -> None:
        """Add `text`. Raises `too_large` past the limit on a result."""
        data = text.encode()
        if len(self._output) + len(data) > limits.PARAMS_BYTES:
            cause = "The handler streamed more than 8 MiB."
            raise ConduitError(ErrorCode.TOO_LARGE, cause, hint="It can send files instead.")
        if data:
            self._output += data
            self._is_sent.clear()
            self._is_stale.set()
            self._task = self._task or asyncio.create_task(self._send_continuously())

    async def _send_continuously(self) -> None:
        while True:
            try:
                await self._send_on_current_session()
            except (ConnectionError, ConduitError) as error:
                if not is_outage(error):
                    self._is_sent.set()
                    return  # The request has ended. If not, its result still has all the output.
            await asyncio.sleep(RETRY_DELAY_SECONDS)

    async def _send_on_current_session(self) -> None:
        if (session := self._client.session) is None:
            return
        closed = asyncio.create_task(session.wait_closed())
        closed.add_done_callback(lambda _: self._is_stale.set())
        try:
            offset = 0
            while self._client.session is session:
                if offset < len(self._output):
                    offset = await self._send_chunk(offset)
                else:
                    self._is_sent.set()
                    self._is_stale.clear()
                    await self._is_stale.wait()
        finally:
            closed.cancel()

    async def _send_chunk(self, offset: int) -> int:
        """Send the output from `offset`, and return the offset to continue from."""
        # A character that the size limit splits is left for the next chunk.
        text = self._output[offset : offset + _MAX_CHUNK_BYTES].decode(errors="ignore")
        request = OutputCall(**self._work.get_reference(), text=text, offset=offset)
        size: int = (await self._client.call(request, retry=False))["size"]
        if size <= offset:
            await asyncio.sleep(RETRY_DELAY_SECONDS)
        return min(size, offset + len(text.encode()))


async def stream_generator(client: NodeClient, work: WorkItem, chunks: AsyncGenerator[str]) -> str:
    """Stream what a generator method yields, and return all of it as the result."""
    async with OutputSender(client, work) as output, aclosing(chunks):
        async for chunk in chunks:
            if not isinstance(chunk, str):
                raise TypeError(f"a generator method must yield str, not {type(chunk).__name__}")
            output.append(chunk)
            await asyncio.sleep(0)  # The generator may never await anything itself.
    return output.text
