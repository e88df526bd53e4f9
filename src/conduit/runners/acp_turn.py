"""One turn of an ACP agent: its output, its progress and its permission requests."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import Any

import msgspec
from acp import schema

from conduit.errors import ConduitError

_MAX_TOOL_INPUT_LENGTH = 4000


class AcpTurn:
    """`request_approval` decides on a described tool call. Without it, the answer is no."""

    def __init__(
        self,
        on_progress: Callable[[str], Awaitable[None]],
        on_output: Callable[[str], None] | None = None,
        request_approval: Callable[[str], Awaitable[bool]] | None = None,
    ) -> None:
        self.on_progress = on_progress
        self.denied: list[str] = []
        """The kinds of the tool calls that were denied."""
        self.is_cancelled = False
        self.output_error: ConduitError | None = None
        self._on_output = on_output
        self._request_approval = request_approval
        self._chunks: list[str] = []
        self._is_in_paragraph = False
        self._trailing_space = ""
        self._tool_calls: dict[str, schema.ToolCallStart] = {}
        self._approvals: set[asyncio.Future[bool]] = set()

    @property
    def text(self) -> str:
        """All that the agent said, with a blank line wherever it called a tool."""
        return "".join(self._chunks)

    def cancel(self) -> None:
        self.is_cancelled = True
        for approval in self._approvals:
            approval.cancel()

    async def add_text(self, text: str) -> None:
        """Output `text`. Trailing whitespace is held back until more of the paragraph follows."""
        starts_paragraph = not self._is_in_paragraph
        text = text.lstrip() if starts_paragraph else self._trailing_space + text
        chunk = text.rstrip()
        self._trailing_space = text[len(chunk) :]
        if not chunk or self.output_error:
            return
        self._is_in_paragraph = True
        self._chunks.append(f"\n\n{chunk}" if starts_paragraph and self._chunks else chunk)
        try:
            if self._on_output:
                self._on_output(self._chunks[-1])
        except ConduitError as error:
            self.output_error = error
        if starts_paragraph:
            await self.on_progress("Writing")

    async def add_tool_call(self, tool_call: schema.ToolCallStart) -> None:
        self._is_in_paragraph = False
        self._tool_calls[tool_call.tool_call_id] = tool_call
        await self.on_progress(tool_call.title)

    async def is_allowed(
        self, tool_call: schema.ToolCallUpdate, permitted: Collection[str]
    ) -> bool:
        """Decide on a permission request, by `permitted` or else by asking the approver."""
        kind = self._get_detail(tool_call, "kind") or "other"
        if kind in permitted or "all" in permitted:
            return True
        if self._request_approval is None:
            return False
        description = f"{self._get_detail(tool_call, 'title') or 'a tool call'} ({kind})"
        if tool_input := self._get_detail(tool_call, "raw_input"):
            text = msgspec.json.encode(tool_input).decode()
            omitted_length = len(text) - _MAX_TOOL_INPUT_LENGTH
            note = f" [and {omitted_length:,} more characters]" if omitted_length > 0 else ""
            description += f"\nInput: {text[:_MAX_TOOL_INPUT_LENGTH]}{note}"
        approval = asyncio.ensure_future(self._request_approval(description))
        self._approvals.add(approval)
        try:
            await asyncio.wait([approval])
        finally:
            approval.cancel()
            self._approvals.discard(approval)
        return not approval.cancelled() and approval.result()

    async def record_denial(self, tool_call: schema.ToolCallUpdate) -> None:
        self.denied.append(self._get_detail(tool_call, "kind") or "other")
        await self.on_progress(f"Denied ({self.denied[-1]}): {tool_call.title or 'a tool call'}")

    def _get_detail(self, tool_call: schema.ToolCallUpdate, name: str) -> Any:
        """Return a field of `tool_call`, which may omit what its first announcement gave."""
        announcement = self._tool_calls.get(tool_call.tool_call_id)
        return getattr(tool_call, name) or getattr(announcement, name, None)


class AcpCallbacks:
    """The client side of the protocol: handles the agent's updates and permission requests."""

    def __init__(self, permitted: Collection[str]) -> None:
        self.turns: dict[str, AcpTurn] = {}
        """The running turn of each session."""
        self._permitted = permitted

    async def session_update(self, session_id: str, update: object, **_: Any) -> None:
        # Outside a turn, updates are the replayed history of a session being loaded.
        if not (turn := self.turns.get(session_id)):
            return
        match update:
            case schema.AgentMessageChunk(content=schema.TextContentBlock(text=text)):
                await turn.add_text(text)
            case schema.ToolCallStart():
                await turn.add_tool_call(update)
            case schema.AgentPlanUpdate():
                for step in update.entries:
                    if step.status == "in_progress":
                        await turn.on_progress(step.content)

    async def request_permission(
        self,
        session_id: str,
        tool_call: schema.ToolCallUpdate,
        options: list[schema.PermissionOption],
        **_: Any,
    ) -> schema.RequestPermissionResponse:
        # Never an "always" option: the agent would save that into the user's own settings.
        option_ids = {option.kind: option.option_id for option in options}
        turn, choice = self.turns.get(session_id), None
        if turn and not turn.is_cancelled:
            can_allow = "allow_once" in option_ids
            is_allowed = can_allow and await turn.is_allowed(tool_call, self._permitted)
            if not is_allowed:
                await turn.record_denial(tool_call)
            if not turn.is_cancelled:
                choice = option_ids.get("allow_once" if is_allowed else "reject_once")
        outcome: schema.AllowedOutcome | schema.DeniedOutcome
        if choice is None:
            outcome = schema.DeniedOutcome(outcome="cancelled")
        else:
            outcome = schema.AllowedOutcome(outcome="selected", option_id=choice)
        return schema.RequestPermissionResponse(outcome=outcome)
