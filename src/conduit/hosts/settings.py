"""conduit's entries in a host's config files."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conduit.hosts.catalog import HookEvent, HookOutput, Host, WakeRoute
from conduit.hosts.config.document import Document
from conduit.hosts.config.syntax import KeyPath
from conduit.hosts.launcher import Launcher
from conduit.platform.user_files import read_text

REWAKE_TIMEOUT_SECONDS = 24 * 24 * 3600  # A JavaScript timer overflows after 24.8 days.
_HOOK_PATTERN = re.compile(r"conduit'? hook \w+(?P<wake> --wake)?(?: --budget (?P<budget>\d+))?$")
_SERVER_PATTERN = re.compile(r"\bconduit mcp\b")


@dataclass(frozen=True)
class ServerSetting:
    """The MCP server's entry."""

    host: Host
    path: Path
    part = "MCP server"

    def is_in(self, document: Document) -> bool:
        return _SERVER_PATTERN.search(" ".join(self._get_command_line(document))) is not None

    def add(self, document: Document, launcher: Launcher) -> None:
        key_path = self._get_key_path(document)
        is_new = document.get(key_path) is None
        if not is_new and not self.is_in(document):
            raise ValueError("another program's MCP server is already called conduit")
        # Arguments, options and variables that the user added to the entry are preserved.
        existing = self._get_command_line(document)
        user_arguments = existing[existing.index("mcp") + 1 :] if "mcp" in existing else []
        command = [*launcher.argv, "mcp", *user_arguments]
        entry: dict[str, Any]
        if self.host.name == "opencode":
            entry, environment_key = {"type": "local", "command": command}, "environment"
        else:
            entry, environment_key = {"command": command[0], "args": command[1:]}, "env"
        if is_new:
            variables = {environment_key: {"CONDUIT_HOME": launcher.home}} if launcher.home else {}
            document.set(key_path, {**entry, **self.host.mcp_options, **variables})
            return
        for key, value in entry.items():
            document.set((*key_path, key), value)
        home_path = (*key_path, environment_key, "CONDUIT_HOME")
        if launcher.home:
            document.set(home_path, launcher.home)
        elif document.get(home_path):
            document.remove(home_path)

    def remove(self, document: Document) -> None:
        document.remove(self._get_key_path(document))
        _restore_required_table(document, self.host, self.host.mcp_key)

    def _get_key_path(self, document: Document) -> KeyPath:
        # OpenCode 2 keeps its servers one level deeper than OpenCode 1.
        nested = document.get((self.host.mcp_key, "servers"))
        if self.host.name == "opencode" and isinstance(nested, dict) and "type" not in nested:
            return (self.host.mcp_key, "servers", "conduit")
        return (self.host.mcp_key, "conduit")

    def _get_command_line(self, document: Document) -> list[str]:
        words: list[Any] = []
        for key in ("command", "args"):
            value = document.get((*self._get_key_path(document), key)) or []
            words += value if isinstance(value, list) else [value]
        return [str(word) for word in words]


@dataclass(frozen=True)
class HooksSetting:
    """One hook for each event. With no `budget`, an installed budget is preserved."""

    host: Host
    path: Path
    budget: int | None
    part = "hooks"

    def is_in(self, document: Document) -> bool:
        return any(_find_hooks(document, event_name) for event_name in self.host.hooks)

    def add(self, document: Document, launcher: Launcher) -> None:
        matches = (m for name in self.host.hooks for m in _find_hooks(document, name).values())
        budget = self.budget or next((match["budget"] for match in matches), None)
        budget_option = ["--budget", str(budget)] if budget else []
        if self.host.name in ("cursor", "copilot") and document.get(("version",)) is None:
            document.set(("version",), 1)
        for event_name, event, is_waker in self._list_hooks():
            options = ["--wake"] * is_waker + budget_option
            command = launcher.format_command("hook", self.host.name, *options)
            installed = _find_hooks(document, event_name).items()
            if key_path := next((p for p, m in installed if bool(m["wake"]) == is_waker), None):
                document.set((*key_path, "command"), command)
            else:
                document.append(("hooks", event_name), self._build_entry(event, command))

    def remove(self, document: Document) -> None:
        for event_name in self.host.hooks:
            while key_path := next(iter(_find_hooks(document, event_name)), None):
                # An entry is a hook, or a group of hooks that may also contain the user's.
                entry_path = key_path[:3]
                is_alone = key_path == entry_path or len(document.get(key_path[:-1])) == 1
                document.remove(entry_path if is_alone else key_path)
        _restore_required_table(document, self.host, "hooks")

    def _list_hooks(self) -> list[tuple[str, HookEvent, bool]]:
        """Return (event name, meaning, whether the hook only runs the waker) for each hook."""
        hooks = [(name, event, False) for name, event in self.host.hooks.items()]
        if self.host.wake_route is WakeRoute.REWAKE_HOOK:
            # Stop does not run after an interrupted turn, so each turn starts a waker too.
            hooks.append(("UserPromptSubmit", HookEvent("working", HookOutput.REWAKE), True))
        return hooks

    def _build_entry(self, event: HookEvent, command: str) -> dict[str, Any]:
        if self.host.name == "hermes":
            return {"command": command}
        if self.host.name == "cursor":
            # Past its own limit, Cursor would drop messages that are marked as read.
            return {"command": command, "loop_limit": None}
        hook: dict[str, Any] = {"type": "command", "command": command}
        if event.output is HookOutput.REWAKE:
            hook |= {"asyncRewake": True, "timeout": REWAKE_TIMEOUT_SECONDS}
        return hook if self.host.name == "copilot" else {"hooks": [hook]}


@dataclass(frozen=True)
class PluginSetting:
    """The list items that enable the plugin and pass conduit's variables to sessions."""

    host: Host
    path: Path
    part = "plugin settings"

    def is_in(self, document: Document) -> bool:
        return self._find_item(document) is not None

    def add(self, document: Document, launcher: Launcher) -> None:
        for key_path, items in self.host.list_items.items():
            for item in items:
                if item not in map(document.get, _list_element_paths(document, key_path)):
                    document.append(key_path, item)

    def remove(self, document: Document) -> None:
        while key_path := self._find_item(document):
            document.remove(key_path)

    def _find_item(self, document: Document) -> KeyPath | None:
        for list_path, items in self.host.list_items.items():
            for key_path in _list_element_paths(document, list_path):
                if document.get(key_path) in items:
                    return key_path
        return None


@dataclass(frozen=True)
class WakeSetting:
    """The host's own opt-in settings. Only an `InstallRecord` knows their previous values."""

    host: Host
    path: Path
    part = "wake settings"

    def is_in(self, document: Document) -> bool:
        return all(document.get(path) == value for path, value in self.host.wake_settings.items())

    def add(self, document: Document, launcher: Launcher) -> None:
        for key_path, value in self.host.wake_settings.items():
            document.set(key_path, value)


type RemovableSetting = ServerSetting | HooksSetting | PluginSetting
type Setting = RemovableSetting | WakeSetting


def list_settings(host: Host, budget: int | None = None) -> list[RemovableSetting]:
    settings: list[RemovableSetting] = [ServerSetting(host, host.mcp_file)]
    if host.hooks_file:
        settings.append(HooksSetting(host, host.hooks_file, budget))
    if host.settings_file and host.list_items:
        settings.append(PluginSetting(host, host.settings_file))
    return settings


def parse_document(text: str | None, path: Path) -> Document:
    return Document((text or "").removeprefix("\ufeff"), path.suffix)


def has_wake_settings(host: Host) -> bool:
    """Return whether every opt-in setting that `host` needs in order to be woken is stored."""
    if path := host.settings_file:
        with suppress(OSError, ValueError, RecursionError):
            return WakeSetting(host, path).is_in(parse_document(read_text(path), path))
    return not host.wake_settings


def _restore_required_table(document: Document, host: Host, key: str) -> None:
    """Each of Cursor's and Copilot's files is one table, which must exist even when empty."""
    if host.name in ("cursor", "copilot") and document.get((key,)) is None:
        document.set((key,), {})


def _find_hooks(document: Document, event_name: str) -> dict[KeyPath, re.Match[str]]:
    return {
        key_path: match
        for entry_path in _list_element_paths(document, ("hooks", event_name))
        for key_path in (entry_path, *_list_element_paths(document, (*entry_path, "hooks")))
        if (match := _HOOK_PATTERN.search(str(document.get((*key_path, "command")))))
    }


def _list_element_paths(document: Document, key_path: KeyPath) -> list[KeyPath]:
    elements = document.get(key_path)
    return [(*key_path, i) for i in range(len(elements))] if isinstance(elements, list) else []
