"""Hermes's plugin: reports activity, wakes an idle session, and identifies MCP calls.

Written by `conduit install`, which overwrites it. source: agent-conduit
It runs in Hermes's own interpreter, so it uses Python 3.11 syntax and no conduit module.
"""

import importlib
import inspect
import json
import os
import queue
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

HOOK_COMMAND = ["HOOK_COMMAND"]
USER_FACING_PLATFORMS = ("cli", "tui", "desktop", "acp")
POLL_INTERVAL_SECONDS = 0.1
CLI_START_POLL_COUNT = 1200
RESTART_DELAY_SECONDS = 1
MAX_PROMPT_CHARACTERS = 1000
MAX_PROMPTS = 1000


def get_profile_directory() -> str:
    return os.path.realpath(str(importlib.import_module("hermes_constants").get_hermes_home()))


def run_hook(*options: str, event: dict[str, str] | None = None) -> Any:
    """Run `conduit hook`. Return its JSON output, `{}` if it has none, or None if it fails."""
    with suppress(OSError, ValueError, subprocess.CalledProcessError):
        output = subprocess.check_output(
            [*HOOK_COMMAND, *options],
            input=json.dumps(event).encode(),
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C in Hermes must not end it.
        )
        return json.loads(output or "{}")
    return None


def start_thread(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


class ConduitPlugin:
    """The plugin's state. A gateway shares one instance between its sessions."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._events: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()
        self._prompts: dict[str, str] = {}  # The start of each session's latest prompt.
        self._active_session_ids: dict[str, str] = {}  # By profile directory.
        self._gateway_session_keys: dict[str, str] = {}  # By profile directory.

    def register(self) -> None:
        context = self._context
        context.register_hook("pre_llm_call", self._start_turn)
        context.register_hook("on_session_end", self._end_turn)
        context.register_hook("pre_approval_request", lambda **_: self._send_event("blocked"))
        context.register_hook("post_approval_response", lambda **_: self._send_event("working"))
        if hasattr(context, "register_middleware"):
            context.register_middleware("tool_request", self._identify_call)
        start_thread(self._forward_events)
        start_thread(self._wake_cli)

    def _start_turn(self, session_id: str = "", user_message: object = "", **details: Any) -> None:
        self._prompts.pop(session_id, None)
        self._prompts[session_id] = str(user_message)[:MAX_PROMPT_CHARACTERS]
        if len(self._prompts) > MAX_PROMPTS:
            del self._prompts[next(iter(self._prompts))]
        is_internal = str(user_message).startswith(
            ("Review the conversation above", "You are the agent ")
        )
        if details.get("platform") in USER_FACING_PLATFORMS and not is_internal:
            self._active_session_ids[get_profile_directory()] = session_id
            self._send_event("working")
            self._track_gateway_session()

    def _end_turn(self, session_id: str = "", **details: Any) -> None:
        # Compression changes the session id during a turn, so the platform identifies the turn.
        if details.get("platform") in USER_FACING_PLATFORMS:
            self._send_event("idle")
            self._active_session_ids.pop(get_profile_directory(), None)

    def _identify_call(self, tool_name: str, args: dict[str, Any], **details: Any) -> Any:
        if not tool_name.startswith(("mcp__conduit__", "mcp_conduit_")):
            return None
        prompt = self._prompts.get(details.get("session_id", ""), "")
        context = {"profile_directory": get_profile_directory(), "prompt": prompt}
        return {"args": args | {"_conduit_context": context}}

    def _send_event(self, name: str) -> None:
        directory = get_profile_directory()
        if (session_id := self._active_session_ids.get(directory)) is not None:
            event = {"hook_event_name": f"conduit.{name}", "session_id": session_id}
            self._events.put(event | {"profile_directory": directory})

    def _forward_events(self) -> None:
        while True:
            run_hook(event=self._events.get())

    def _run_wake_loop(self, directory: str, inject: Callable[[str], object]) -> None:
        while (result := run_hook("--wake", "--session", directory)) is not None:
            if not result:
                time.sleep(RESTART_DELAY_SECONDS)
            elif not inject(result["notice"]):
                return

    def _wake_cli(self) -> None:
        """Plugins load in every Hermes command. Only the interactive CLI sets `_cli_ref`."""
        for _ in range(CLI_START_POLL_COUNT):
            if getattr(getattr(self._context, "_manager", None), "_cli_ref", None):
                self._run_wake_loop(get_profile_directory(), self._inject_into_cli)
                return
            time.sleep(POLL_INTERVAL_SECONDS)

    def _inject_into_cli(self, notice: str) -> object:
        # During a turn, inject_message would interrupt it.
        while getattr(self._context._manager._cli_ref, "_agent_running", False):
            time.sleep(POLL_INTERVAL_SECONDS)
        return self._context.inject_message(notice)

    def _track_gateway_session(self) -> None:
        """Direct each profile's wakes to the gateway session that had its latest prompt."""
        if "session_key" not in inspect.signature(self._context.inject_message).parameters:
            return
        session_context = importlib.import_module("gateway.session_context")
        directory, keys = get_profile_directory(), self._gateway_session_keys
        session_key = session_context.get_session_env("HERMES_SESSION_KEY", "")
        if not session_key or getattr(self._context._manager, "_cli_ref", None):
            return
        is_first_session, keys[directory] = directory not in keys, session_key
        if is_first_session:
            start_thread(
                self._run_wake_loop,
                directory,
                lambda notice: self._context.inject_message(notice, session_key=keys[directory]),
            )


def register(context: Any) -> None:
    ConduitPlugin(context).register()
