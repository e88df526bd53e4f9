"""The supported agent hosts: their config files, their hook events and how each is woken."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, Literal

from conduit.errors import ConduitError, ErrorCode
from conduit.hosts.config.syntax import KeyPath
from conduit.platform.user_files import get_directory_from_environment

type Activity = Literal["idle", "working", "blocked"]


class HookOutput(Enum):
    """The format in which a hook returns text for the model."""

    HOOK_SPECIFIC_CONTEXT = auto()
    ADDITIONAL_CONTEXT = auto()
    CONTEXT = auto()
    BLOCK = auto()
    FOLLOW_UP = auto()
    REWAKE = auto()  # Stderr and exit status 2, from a hook that runs in the background.


class WakeRoute(Enum):
    """How the wake notice reaches an idle session."""

    NONE = auto()
    REWAKE_HOOK = auto()
    CODEX_QUEUE = auto()
    PLUGIN = auto()
    BACKGROUND_COMMAND = auto()


@dataclass(frozen=True)
class HookEvent:
    """What one hook event means. An event with no `output` only reports `activity`."""

    activity: Activity
    output: HookOutput | None = None
    ends_session: bool = False


PLUGIN_EVENTS = frozendict(
    {
        "conduit.idle": HookEvent("idle"),
        "conduit.working": HookEvent("working"),
        "conduit.blocked": HookEvent("blocked"),
        "conduit.collect": HookEvent("working", HookOutput.CONTEXT),
    }
)
"""The events that conduit's own plugins pass to `conduit hook`."""


@dataclass(frozen=True)
class Host:
    """One host, or one profile of it.

    `programs` are its process names, and `package` is part of its script's path where the process
    name is not distinctive. A process with one of `headless_arguments` has no interactive session.
    `plugin_files` maps each installed file to its template in `plugins/`. `list_items` are appended
    to lists in `settings_file`, and `wake_settings` are stored there only with the user's consent.
    """

    name: str
    title: str
    programs: tuple[str, ...]
    directory: Path
    skills_directory: Path
    mcp_file: Path
    mcp_key: str
    mcp_options: Mapping[str, Any] = frozendict()
    hooks_file: Path | None = None
    hooks: Mapping[str, HookEvent] = frozendict()
    wake_route: WakeRoute = WakeRoute.NONE
    headless_arguments: tuple[str, ...] = ()
    plugin_files: Mapping[Path, str] = frozendict()
    settings_file: Path | None = None
    list_items: Mapping[KeyPath, tuple[str, ...]] = frozendict()
    wake_settings: Mapping[KeyPath, Any] = frozendict()
    wake_settings_purpose: str = ""
    next_step: str = ""
    package: str | None = None

    def is_present(self) -> bool:
        return self.directory.is_dir() or shutil.which(self.programs[0]) is not None


_IDLE, _BLOCKED = HookEvent("idle"), HookEvent("blocked")
_TURN_CONTEXT = HookEvent("working", HookOutput.HOOK_SPECIFIC_CONTEXT)
_TURN_END = HookEvent("idle", HookOutput.BLOCK)


def get_hosts() -> dict[str, Host]:
    """Return each host by name, with its paths as the current environment places them."""
    home = Path.home()
    hosts = [
        _describe_hermes(get_hermes_home()),
        _describe_claude(home),
        _describe_codex(home),
        _describe_gemini(home),
        _describe_opencode(home),
        _describe_copilot(home),
        _describe_cursor(home),
    ]
    return {host.name: host for host in hosts}


def find_host(name: str) -> Host:
    hosts = get_hosts()
    for host in hosts.values():
        if name.strip().lower().replace("-", " ") in (host.name, host.title.lower()):
            return host
    raise ConduitError(
        ErrorCode.UNKNOWN_HOST, f"No host is called {name!r}.", hint=f"Use: {', '.join(hosts)}."
    )


def list_profiles(host: Host) -> list[Host]:
    """Return one `Host` for each config directory. Every Hermes profile has its own."""
    if host.name != "hermes":
        return [host]
    root = get_hermes_root()
    profiles = sorted(path for path in root.glob("profiles/[!.]*") if path.is_dir())
    return [_describe_hermes(path) for path in dict.fromkeys([root, *profiles, host.directory])]


def get_hermes_home() -> Path:
    return get_directory_from_environment("HERMES_HOME", Path.home() / ".hermes")


def get_hermes_root() -> Path:
    """Return the default profile's directory, which contains the other profiles."""
    directory = get_hermes_home()
    return directory.parent.parent if directory.parent.name == "profiles" else directory


def _describe_hermes(directory: Path) -> Host:
    config_file = directory / "config.yaml"
    return Host(
        name="hermes",
        title="Hermes",
        programs=("hermes", "hermes-agent", "hermes-acp", "hermes_cli"),
        directory=directory,
        skills_directory=directory / "skills",
        mcp_file=config_file,
        mcp_key="mcp_servers",
        hooks_file=config_file,
        hooks={"pre_llm_call": HookEvent("working", HookOutput.CONTEXT)},
        wake_route=WakeRoute.PLUGIN,
        plugin_files={
            directory / "plugins/conduit/plugin.yaml": "hermes.yaml",
            directory / "plugins/conduit/__init__.py": "hermes.py",
        },
        settings_file=config_file,
        list_items={
            ("plugins", "enabled"): ("conduit",),
            ("terminal", "client_env_passthrough"): (
                "CONDUIT_AGENT",
                "CONDUIT_HOME",
                "CONDUIT_REQUEST_ID",
            ),
        },
        wake_settings={("plugins", "entries", "conduit", "allow_gateway_injection"): True},
        wake_settings_purpose="to be woken in a gateway's sessions. Its classic CLI needs none",
        next_step="Hermes asks once, at its next start, whether to run the hook.",
    )


def _describe_claude(home: Path) -> Host:
    directory = get_directory_from_environment("CLAUDE_CONFIG_DIR", home / ".claude")
    rewake = HookEvent("idle", HookOutput.REWAKE)
    return Host(
        name="claude",
        title="Claude Code",
        programs=("claude",),
        package="/claude-code/",
        directory=directory,
        skills_directory=directory / "skills",
        mcp_file=get_directory_from_environment("CLAUDE_CONFIG_DIR", home) / ".claude.json",
        mcp_key="mcpServers",
        hooks_file=directory / "settings.json",
        hooks={
            "SessionStart": rewake,
            "UserPromptSubmit": _TURN_CONTEXT,
            "PermissionRequest": _BLOCKED,
            "PostToolUse": _TURN_CONTEXT,
            "Stop": rewake,
            "StopFailure": _IDLE,
        },
        wake_route=WakeRoute.REWAKE_HOOK,
        headless_arguments=("-p", "--print"),
    )


def _describe_codex(home: Path) -> Host:
    directory = get_directory_from_environment("CODEX_HOME", home / ".codex")
    return Host(
        name="codex",
        title="Codex",
        programs=("codex",),
        directory=directory,
        skills_directory=home / ".agents/skills",
        mcp_file=directory / "config.toml",
        mcp_key="mcp_servers",
        mcp_options={"startup_timeout_sec": 30},
        hooks_file=directory / "hooks.json",
        hooks={
            "UserPromptSubmit": _TURN_CONTEXT,
            "PermissionRequest": _BLOCKED,
            "PostToolUse": _TURN_CONTEXT,
            "Stop": _TURN_END,
            "Interrupt": _IDLE,
            "SessionEnd": HookEvent("idle", ends_session=True),
        },
        wake_route=WakeRoute.CODEX_QUEUE,
        headless_arguments=("exec", "e", "review"),
        next_step="In Codex, trust the new hooks when it asks, or with /hooks.",
    )


def _describe_gemini(home: Path) -> Host:
    root = get_directory_from_environment("GEMINI_CLI_HOME", home)
    settings_file = root / ".gemini/settings.json"
    return Host(
        name="gemini",
        title="Gemini CLI",
        programs=("gemini",),
        directory=settings_file.parent,
        skills_directory=root / ".agents/skills",
        mcp_file=settings_file,
        mcp_key="mcpServers",
        hooks_file=settings_file,
        hooks={
            "SessionStart": _IDLE,
            "BeforeAgent": _TURN_CONTEXT,
            "Notification": _BLOCKED,
            "AfterTool": _TURN_CONTEXT,
            "AfterAgent": _TURN_END,
        },
        wake_route=WakeRoute.BACKGROUND_COMMAND,
        headless_arguments=("-p", "--prompt", "--acp", "--experimental-acp"),
        settings_file=settings_file,
        wake_settings={
            ("experimental", "modelSteering"): True,
            ("tools", "shell", "backgroundCompletionBehavior"): "inject",
        },
        wake_settings_purpose="to be woken. Every background command that ends then starts a turn",
    )


def _describe_opencode(home: Path) -> Host:
    directory = get_directory_from_environment("XDG_CONFIG_HOME", home / ".config") / "opencode"
    jsonc_file = directory / "opencode.jsonc"
    return Host(
        name="opencode",
        title="OpenCode",
        programs=("opencode",),
        directory=directory,
        skills_directory=home / ".agents/skills",
        mcp_file=jsonc_file if jsonc_file.exists() else directory / "opencode.json",
        mcp_key="mcp",
        wake_route=WakeRoute.PLUGIN,
        headless_arguments=("run", "acp", "serve", "web", "mcp", "models", "debug", "export"),
        plugin_files={directory / "plugins/conduit.js": "opencode.js"},
    )


def _describe_copilot(home: Path) -> Host:
    directory = get_directory_from_environment("COPILOT_HOME", home / ".copilot")
    turn_context = HookEvent("working", HookOutput.ADDITIONAL_CONTEXT)
    return Host(
        name="copilot",
        title="Copilot CLI",
        programs=("copilot",),
        package="/@github/copilot/",
        directory=directory,
        skills_directory=home / ".agents/skills",
        mcp_file=directory / "mcp-config.json",
        mcp_key="mcpServers",
        mcp_options={"type": "local", "tools": ["*"]},
        hooks_file=directory / "hooks/conduit.json",
        hooks={
            "UserPromptSubmit": turn_context,
            "Notification": _BLOCKED,
            "PostToolUse": turn_context,
            "Stop": _TURN_END,
        },
        wake_route=WakeRoute.PLUGIN,
        headless_arguments=("-p", "--prompt", "--acp"),
        plugin_files={directory / "extensions/conduit/extension.mjs": "copilot.js"},
        settings_file=directory / "settings.json",
        wake_settings={("experimental",): True},
        wake_settings_purpose="to be woken. It also turns on Copilot's other experimental features",
    )


def _describe_cursor(home: Path) -> Host:
    directory = home / ".cursor"
    return Host(
        name="cursor",
        title="Cursor",
        programs=("cursor-agent",),
        package="/cursor-agent/",
        directory=directory,
        skills_directory=home / ".agents/skills",
        mcp_file=directory / "mcp.json",
        mcp_key="mcpServers",
        hooks_file=directory / "hooks.json",
        hooks={"stop": HookEvent("idle", HookOutput.FOLLOW_UP)},
        next_step="Approve the server with `agent mcp enable conduit`.",
    )
