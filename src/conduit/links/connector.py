"""The base class of links and bridges: a connection that reconnects and reports its status."""

import asyncio
from abc import ABC, abstractmethod

from conduit.errors import ConduitError


class Connector(ABC):
    """A long-running connection. `label` is displayed to users, so it contains no secret."""

    def __init__(self, label: str = "") -> None:
        self.label = label
        self.up = False
        self.last_error: ConduitError | None = None
        self._first_attempt_finished = asyncio.Event()

    @abstractmethod
    async def run(self) -> None:
        """Connect and reconnect until cancelled, calling `set_status` after each attempt."""

    def handle_resume(self) -> None:  # noqa: B027
        """Drop the current connection, which may be dead after a suspend, and reconnect now."""

    def set_status(self, error: ConduitError | None) -> None:
        """Record the result of a connection attempt. `None` means that it succeeded."""
        self.up = error is None
        self.last_error = error
        self._first_attempt_finished.set()

    async def wait_until_ready(self) -> None:
        """Wait for the first attempt to finish, and raise `last_error` if there is one."""
        await self._first_attempt_finished.wait()
        if self.last_error:
            raise self.last_error
