"""Starting a served command in its own directory and environment, under a watchdog."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from conduit.errors import ConduitError, ErrorCode
from conduit.handler_log import HandlerLog
from conduit.platform.watchdog import Watchdog, WatchedCommand

STDERR_TAIL_BYTES = 2000


@dataclass(frozen=True)
class CommandLauncher:
    """How to start one handler's command. A `directory` of None is the current one."""

    argv: list[str]
    environment: Mapping[str, str]
    directory: str | None
    watchdog: Watchdog
    log: HandlerLog

    async def start[P: asyncio.SubprocessProtocol](
        self,
        create_protocol: Callable[[], P],
        variables: Mapping[str, str] = frozendict(),
        argv: list[str] | None = None,
    ) -> tuple[WatchedCommand, P]:
        """Start the command with additional `variables`, and with `argv` in place of its own."""
        try:
            return await self.watchdog.start_command(
                create_protocol,
                argv or self.argv,
                environment={**self.environment, **variables},
                directory=self.directory,
            )
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            if self.directory and getattr(error, "filename", None) == self.directory:
                cause = f"Cannot enter the handler's directory {self.directory}: {reason}."
                hint = "Restore it, or run `conduit serve` again from another directory."
            else:
                cause, hint = f"Cannot run {self.argv[0]}: {reason}.", "Check it, and its #! line."
            raise ConduitError(ErrorCode.HANDLER_FAILED, cause, hint=hint) from None
