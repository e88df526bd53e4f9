"""Driving a coding agent that speaks the Agent Client Protocol."""

import asyncio
import contextlib
import os
from collections import OrderedDict
from collections.abc import Awaitable, Collection
from dataclasses import dataclass, field
from typing import Any, cast

import acp
from acp import schema
from pydantic import ValidationError

from conduit import __version__, limits
from conduit.errors import ConduitError, ErrorCode
from conduit.handler_log import HandlerLog
from conduit.platform.watchdog import WatchedCommand
from conduit.runners.acp_turn import AcpCallbacks, AcpTurn
from conduit.runners.launcher import STDERR_TAIL_BYTES, CommandLauncher

# Shorter than the node's timeout, so that the error can name the cause.
START_TIMEOUT_SECONDS = limits.HANDLER_START_SECONDS - 15
CANCEL_TIMEOUT_SECONDS = 5
EXIT_TIMEOUT_SECONDS = 2
READ_BYTES = 65536
MAX_CONVERSATIONS = 256
AUTH_REQUIRED = -32000


@dataclass
class AcpConversation:
    """The ACP session of one message thread. `lock` serializes its turns."""

    session: str | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class AcpStreams(asyncio.subprocess.SubprocessStreamProtocol):
    """Adds `exited`, because `Process.wait` also waits for children that inherited the pipes."""

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(limit=READ_BYTES, loop=loop)
        self.exited: asyncio.Future[None] = loop.create_future()

    def process_exited(self) -> None:
        super().process_exited()
        self.exited.set_result(None)


class AgentProcess:
    """One process of the agent, with the sessions that are open in it."""

    def __init__(
        self, command: WatchedCommand, pipes: AcpStreams, callbacks: AcpCallbacks, log: HandlerLog
    ) -> None:
        self.connection = acp.connect_to_agent(
            cast(acp.Client, callbacks), pipes.stdin, pipes.stdout
        )
        self.capabilities = schema.AgentCapabilities()
        self.sessions: set[str] = set()
        self._command = command
        self._stderr = b""
        self._log = log
        self._exited = pipes.exited
        self._drained = asyncio.create_task(self._read_stderr_tail(pipes.stderr))
        self._stopping: asyncio.Task[None] | None = None
        # An orphaned child could hold stdout open, and then no turn would end.
        self._exited.add_done_callback(lambda _: self.stop())

    @property
    def is_running(self) -> bool:
        return not self._exited.done() and self._stopping is None

    def stop(self) -> Awaitable[None]:
        """Terminate the process and its descendants."""
        self._stopping = self._stopping or asyncio.create_task(self._terminate())
        return asyncio.shield(self._stopping)

    async def describe_exit(self) -> str:
        """Stop the process, and return its exit status with the tail of its stderr."""
        await asyncio.wait([self._exited], timeout=EXIT_TIMEOUT_SECONDS)
        await self.stop()
        stderr_tail = self._stderr.decode(errors="replace").strip()
        status = self._command.transport.get_returncode()
        return f"exit status {status}" + (stderr_tail and f": {stderr_tail}")

    async def _terminate(self) -> None:
        await self._command.terminate(self._exited, self._drained)
        self._drained.cancel()
        with contextlib.suppress(ConnectionError):
            await self.connection.close()
        self._command.close()

    async def _read_stderr_tail(self, stderr: asyncio.StreamReader | None) -> None:
        while stderr and (chunk := await stderr.read(READ_BYTES)):
            self._log.append("ACP agent", chunk)
            self._stderr = (self._stderr + chunk)[-STDERR_TAIL_BYTES:]


class AcpAgent:
    """Keeps an agent running, with one session for each thread, and restarts it if it exits."""

    def __init__(self, launcher: CommandLauncher, permitted: Collection[str] = ()) -> None:
        self._launcher = launcher
        self._program = launcher.argv[0]
        self._callbacks = AcpCallbacks(permitted)
        self._conversations: OrderedDict[str, AcpConversation] = OrderedDict()
        self._process: AgentProcess | None = None
        self._starting = asyncio.Lock()

    async def start(self) -> AgentProcess:
        """Return the running process, starting one if necessary."""
        async with self._starting:
            if not self._process or not self._process.is_running:
                await self.close()
                self._process = await self._launch()
            return self._process

    async def close(self) -> None:
        process, self._process = self._process, None
        if process:
            await process.stop()

    async def prompt(self, thread: str, text: str, turn: AcpTurn) -> str:
        """Run one turn, and return the agent's text. Cancelling the call cancels the turn."""
        conversation = self._conversations.setdefault(thread, AcpConversation())
        self._conversations.move_to_end(thread)
        async with conversation.lock:
            process = await self.start()
            try:
                await self._evict_oldest_conversation(process)
                session = await self._open_session(process, conversation)
                return await self._run_turn(process, session, text, turn)
            except ConnectionError:
                cause = f"{self._program} stopped during the turn, with "
                raise ConduitError(
                    ErrorCode.HANDLER_FAILED, cause + await process.describe_exit()
                ) from None
            except (acp.RequestError, ValidationError) as error:
                raise ConduitError(ErrorCode.HANDLER_FAILED, self._describe_error(error)) from None

    async def _launch(self) -> AgentProcess:
        name = self._program
        command, pipes = await self._launcher.start(AcpStreams)
        process = AgentProcess(command, pipes, self._callbacks, self._launcher.log)
        client_info = schema.Implementation(name="conduit", version=__version__)
        try:
            async with asyncio.timeout(START_TIMEOUT_SECONDS):
                response = await process.connection.initialize(
                    protocol_version=acp.PROTOCOL_VERSION, client_info=client_info
                )
        except ConnectionError, TimeoutError, acp.RequestError, ValidationError:
            exit_description = await process.describe_exit()
            raise ConduitError(
                ErrorCode.HANDLER_FAILED,
                f"{name} did not answer in the Agent Client Protocol ({exit_description}).",
                hint="Give its ACP command, such as `gemini --acp`, or use --prompt.",
            ) from None
        except asyncio.CancelledError:
            await process.stop()
            raise
        process.capabilities = response.agent_capabilities or process.capabilities
        return process

    async def _open_session(self, process: AgentProcess, conversation: AcpConversation) -> str:
        session, directory = conversation.session, self._launcher.directory or os.getcwd()
        if session and session not in process.sessions and process.capabilities.load_session:
            with contextlib.suppress(acp.RequestError):  # It no longer has that session.
                await process.connection.load_session(directory, session, mcp_servers=[])
                process.sessions.add(session)
        if session is None or session not in process.sessions:
            session = (await process.connection.new_session(directory)).session_id
            # A restarted agent may count its sessions from the start again.
            for other in self._conversations.values():
                if other.session == session:
                    other.session = None
            conversation.session = session
            process.sessions.add(session)
        return session

    async def _run_turn(self, process: AgentProcess, session: str, text: str, turn: AcpTurn) -> str:
        self._callbacks.turns[session] = turn
        block = schema.TextContentBlock(type="text", text=text)
        running = asyncio.create_task(process.connection.prompt(session, [block]))
        try:
            response = await asyncio.shield(running)
        except asyncio.CancelledError:
            turn.cancel()
            await _cancel_turn(process, session, running)
            raise
        finally:
            del self._callbacks.turns[session]
        if turn.output_error:
            raise turn.output_error
        if response.stop_reason == "end_turn" and (turn.text or not turn.denied):
            return turn.text
        cause = f"{self._program} did not finish ({response.stop_reason})."
        if turn.denied:
            cause = (
                f"{self._program} stopped after it was denied a tool. Its owner can allow"
                f" that with `conduit serve --permit {turn.denied[-1]}`."
            )
        raise ConduitError(
            ErrorCode.HANDLER_FAILED, cause + (turn.text and f" It said: {turn.text}")
        )

    async def _evict_oldest_conversation(self, process: AgentProcess) -> None:
        if len(self._conversations) <= MAX_CONVERSATIONS:
            return
        thread, oldest = next(iter(self._conversations.items()))
        if oldest.lock.locked():
            return
        del self._conversations[thread]
        if oldest.session in process.sessions:
            process.sessions.remove(oldest.session)
            available = process.capabilities.session_capabilities
            if available and available.close is not None:
                with contextlib.suppress(acp.RequestError):
                    await process.connection.close_session(oldest.session)

    def _describe_error(self, error: acp.RequestError | ValidationError) -> str:
        name = self._program
        if isinstance(error, ValidationError):
            return f"{name} answered with something that is not valid ACP. Try its newest release."
        if error.code == AUTH_REQUIRED:
            return f"{name} is not signed in ({error}). Its owner must run it once and sign in."
        return f"{name} failed: {error}" + (f" ({error.data})" if error.data else "")


async def _cancel_turn(process: AgentProcess, session: str, running: asyncio.Task[Any]) -> None:
    """Ask the agent to cancel, and terminate it if it continues, since its work may cost money."""
    try:
        async with asyncio.timeout(CANCEL_TIMEOUT_SECONDS):
            await process.connection.cancel(session)
            await running
    except TimeoutError:
        await process.stop()
    except ConnectionError, acp.RequestError, ValidationError:
        pass  # The turn has ended, if with an error.
