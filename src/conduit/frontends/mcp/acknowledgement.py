"""Marks messages as read only after the response that contains them is written to the host."""

import asyncio
import sys
from collections.abc import Sequence
from typing import Any

import anyio
import msgspec

from conduit.client.node_client import NodeClient

_WRITE_TIMEOUT_SECONDS = 2.0


class _ResponseHeader(msgspec.Struct):
    """The fields that identify an outgoing JSON-RPC response."""

    id: int | str | None = None
    result: msgspec.Raw = msgspec.Raw()


_decode_header = msgspec.json.Decoder(_ResponseHeader).decode


class AcknowledgingStdout(anyio.AsyncFile[str]):
    """The server's stdout."""

    def __init__(self, client: NodeClient) -> None:
        super().__init__(sys.stdout)
        self._client = client
        self._pending: dict[object, tuple[Sequence[int], asyncio.TimerHandle]] = {}

    def acknowledge_after_write(self, request_id: object, row_ids: Sequence[int]) -> None:
        """If the host cancels `request_id` first, no response is written, and the leases end."""
        loop = asyncio.get_running_loop()
        timer = loop.call_later(_WRITE_TIMEOUT_SECONDS, self._release_leases, request_id)
        self._pending[request_id] = (row_ids, timer)

    async def write(self, line: Any) -> int:
        row_ids: Sequence[int] = ()
        if self._pending and (header := _decode_header(line)).result and header.id in self._pending:
            row_ids, timer = self._pending.pop(header.id)
            timer.cancel()
        await asyncio.to_thread(_write_all, line.encode())
        self._client.ack_leases(row_ids)
        return len(line)

    async def flush(self) -> None:
        """Do nothing, since `write` is unbuffered."""

    def _release_leases(self, request_id: object) -> None:
        row_ids, _ = self._pending.pop(request_id)
        self._client.release_leases(row_ids, unseen=True)


def _write_all(data: bytes) -> None:
    # Under PYTHONUNBUFFERED, sys.stdout.buffer can write only a part and raise nothing.
    with open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
        stdout.write(data)
