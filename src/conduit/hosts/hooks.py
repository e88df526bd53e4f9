"""`conduit hook`: reports a session's activity, and adds its unread messages to its turn."""

import json
import os
import sys
from dataclasses import replace
from itertools import takewhile
from typing import Any

from conduit.client.connection import Connection
from conduit.home import Home
from conduit.hosts import hermes
from conduit.hosts.catalog import PLUGIN_EVENTS, HookEvent, HookOutput, Host, WakeRoute
from conduit.hosts.launcher import Launcher
from conduit.hosts.output_limit import quote_messages, truncate_text
from conduit.hosts.session import HostSession, find_hook_session, is_served
from conduit.hosts.waker import REWAKE_EXIT_STATUS, Waker, is_node_enabled
from conduit.presentation.prompts import Json, format_notices, is_notification, quote_message

MAX_QUOTED_CHARACTERS = 7000  # Hosts cut a hook's output at about 10,000 characters.
_MAX_MESSAGES = 20
_MAX_POSTS = 50  # The number of unread posts that a node keeps for a session.
_MAX_POST_CHARACTERS = 3000
_PROMPT_NOTIFICATIONS = ("ToolPermission", "permission_prompt", "elicitation_dialog")


def run_hook(host: Host, event: Json, launcher: Launcher, budget: int) -> int:
    """Handle one `event` of `host`, and return the exit status."""
    event_name = str(event.get("hook_event_name"))
    meaning = host.hooks.get(event_name) or PLUGIN_EVENTS.get(event_name)
    if event_name == "Notification" and event.get("notification_type") not in _PROMPT_NOTIFICATIONS:
        return 0
    session = find_hook_session(host) if meaning and _is_for_main_agent(host, event) else None
    if meaning is None or session is None or is_served():
        return 0
    session = replace(session, session_key=_get_session_key(session, event))
    home = Home()
    with Connection(home) as connection:
        if session.is_hermes_server and _is_bridged(session, connection):
            return 0
        if meaning.ends_session:
            session.release_name()
            return 0
        waker = Waker(session, launcher, budget)
        has_printed = is_node_enabled(home) and _Hook(connection, waker, meaning, event).run()
    if meaning.output is HookOutput.REWAKE and session.is_interactive:
        return waker.run()
    if host.wake_route is WakeRoute.CODEX_QUEUE and session.is_interactive:
        waker.start_in_background()
    return REWAKE_EXIT_STATUS if has_printed and meaning.output is HookOutput.REWAKE else 0


def run_waker(
    host: Host, pid: int | None, session_key: str, launcher: Launcher, budget: int
) -> int:
    """Block until the session needs waking, and return the exit status.

    A plugin stops running this command once it fails, so a session that cannot be woken gives 1.
    """
    session = find_hook_session(host, pid)
    if session and session.is_interactive and not is_served():
        if session.is_hermes_server or host.name != "hermes":
            session = replace(session, session_key=session_key)
        with Connection() as connection:
            is_bridged = session.is_hermes_server and _is_bridged(session, connection)
        if not is_bridged:
            return Waker(session, launcher, budget).run()
    return 0 if host.wake_route is WakeRoute.REWAKE_HOOK else 1


class _Hook:
    """The node calls and the output of one hook event."""

    def __init__(
        self, connection: Connection, waker: Waker, meaning: HookEvent, event: Json
    ) -> None:
        self._connection = connection
        self._waker = waker
        self._meaning = meaning
        self._event = event
        self._name = waker.agent_name

    def run(self) -> bool:
        """Report the activity and print any messages. Return whether there were messages."""
        is_turn_end = self._meaning.activity == "idle"
        if self._event.get("source") == "compact":  # A SessionStart event in the middle of a turn.
            return False
        if not is_turn_end:
            self._report_activity(self._meaning.activity)
        messages = self._lease_messages() if self._can_deliver() else []
        # Output at the end of a turn starts another, which a notification alone must not do.
        is_postponed = is_turn_end and all(map(is_notification, messages))
        shown, quotes = ([], []) if is_postponed else self._quote_messages(messages)
        shown_row_ids = set(_list_row_ids(shown))
        unseen = [message for message in messages if message["number"] not in shown_row_ids]
        if unseen:
            self._connection.call("release", {"numbers": _list_row_ids(unseen), "unseen": True})
        parts = self._format_messages(shown, quotes) if shown else []
        if self._event["hook_event_name"] == "BeforeAgent":
            parts += self._waker.get_background_instructions()
        if parts:
            self._print("\n\n".join(parts))
        if shown:
            self._connection.call("confirm", {"numbers": _list_row_ids(shown)})
        elif is_turn_end:
            self._report_activity("idle")
        return bool(shown)

    def _can_deliver(self) -> bool:
        if self._meaning.output is HookOutput.REWAKE:
            # An interactive session is woken instead, and `claude -p` has no turn yet at its start.
            is_stop = self._event["hook_event_name"] == "Stop"
            return is_stop and not self._waker.session.is_interactive
        was_aborted = self._event.get("status", "completed") != "completed"
        return self._meaning.output is not None and not was_aborted

    def _report_activity(self, activity: str) -> None:
        self._connection.call("activity", {"as": self._name, "activity": activity})

    def _lease_messages(self) -> list[Json]:
        limit = _MAX_MESSAGES + _MAX_POSTS
        fields = {"as": self._name, "limit": limit, "budget": self._waker.budget}
        messages: list[Json] = self._connection.call("inbox", fields)["messages"]
        return messages

    def _quote_messages(self, messages: list[Json]) -> tuple[list[Json], list[str]]:
        """Return the messages that fit in a hook's output, and their quotes.

        The leading posts with no mention share one bounded quote. Otherwise they would displace
        the message that woke the session, and each page of them would cost another turn.
        """
        home, max_length = self._connection.home, MAX_QUOTED_CHARACTERS
        answers = [message for message in messages if message["kind"] == "answer"]
        requests = [message for message in messages if message["kind"] == "request"]
        posts = list(takewhile(lambda m: m.get("room") and is_notification(m), requests))
        others, post_quotes = [*answers, *requests[len(posts) :]][:_MAX_MESSAGES], []
        if posts:
            text = "\n\n".join(map(quote_message, posts))
            post_quotes = [truncate_text(text, _MAX_POST_CHARACTERS, home, keep_end=True)]
            max_length -= len(post_quotes[0])
        quotes = quote_messages(others, max_length, home)
        return posts + others[: len(quotes)], post_quotes + quotes

    def _format_messages(self, messages: list[Json], quotes: list[str]) -> list[str]:
        command = self._waker.launcher.format_command("reply", "ID", "--as", self._name, "-")
        instructions = f"Answer with conduit's reply tool, or on the stdin of: {command}"
        heading = f"New conduit messages for you, {self._name}."
        return [heading, *quotes, format_notices(messages, instructions)]

    def _print(self, text: str) -> None:
        if self._meaning.output is HookOutput.REWAKE:
            print(text, file=sys.stderr, flush=True)
            return
        context = {"hookEventName": self._event["hook_event_name"], "additionalContext": text}
        responses: dict[HookOutput | None, Any] = {
            HookOutput.HOOK_SPECIFIC_CONTEXT: {"hookSpecificOutput": context},
            HookOutput.ADDITIONAL_CONTEXT: {"additionalContext": text},
            HookOutput.CONTEXT: {"context": text},
            HookOutput.BLOCK: {"decision": "block", "reason": text},
            HookOutput.FOLLOW_UP: {"followup_message": text},
        }
        print(json.dumps(responses[self._meaning.output]), flush=True)


def _is_for_main_agent(host: Host, event: Json) -> bool:
    """Return False for a subagent's event, and when Cursor's editor runs another host's hook."""
    is_foreign = "cursor_version" in event and host.name != "cursor"
    is_subagent = event.get("agent_id") or event.get("agentId")
    return not (is_foreign or is_subagent or hermes.is_hidden_turn(event))


def _get_session_key(session: HostSession, event: Json) -> str:
    if not session.is_hermes_server:
        return str(event.get("session_id") or event.get("conversation_id") or "")
    if directory := event.get("profile_directory"):
        return os.path.realpath(str(directory))
    return hermes.get_profile_directory(str(event.get("profile") or ""))


def _is_bridged(session: HostSession, connection: Connection) -> bool:
    if not is_node_enabled(connection.home):
        return False
    return hermes.find_bot_address(connection.call("node"), session.session_key) is not None


def _list_row_ids(messages: list[Json]) -> list[int]:
    return [message["number"] for message in messages]
