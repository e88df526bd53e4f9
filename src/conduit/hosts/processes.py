"""Recognizing hosts among this process's ancestors."""

import os
from functools import cached_property

from conduit.hosts.catalog import Host, get_hosts
from conduit.platform.process_info import SystemProcess

_INTERPRETERS = ("python", "node", "bun")
_SHELLS = {"sh", "bash", "dash", "zsh", "fish"}
_WRAPPERS = _SHELLS | {"env", "timeout", "uv", "uvx", "pipx", "mcp_stdio_watchdog"}


class ProcessInfo(SystemProcess):
    """A process, with what its command line says about its program."""

    @cached_property
    def command_line(self) -> list[str]:
        """The argv without its interpreter: `[gemini.js, -p]` for `node --flag gemini.js -p`."""
        argv = self.get_argv()
        if argv and os.path.basename(argv[0]).lower().startswith(_INTERPRETERS):
            scripts = (i for i, word in enumerate(argv) if i and not word.startswith("-"))
            return argv[next(scripts, 0) :]
        return argv

    @property
    def script(self) -> str:
        return next(iter(self.command_line), "")

    @property
    def arguments(self) -> list[str]:
        return self.command_line[1:]

    @property
    def program(self) -> str:
        """The name of `script`, in lower case and without an extension."""
        return os.path.basename(self.script).lower().lstrip(".-").partition(".")[0]

    @property
    def is_wrapper(self) -> bool:
        """Whether it only runs commands for its parent, as a shell does."""
        return self.program in _WRAPPERS

    @property
    def is_helper(self) -> bool:
        """Whether it is a Hermes worker or a Copilot extension, which acts for its ancestor."""
        is_extension = any(word.endswith("/extension_bootstrap.mjs") for word in self.command_line)
        return is_extension or self.program == "tui_gateway"

    @cached_property
    def host(self) -> Host | None:
        """The host that this process is named after."""
        scripts = [word for word in self.command_line[:3] if word.endswith(".js")]
        for host in get_hosts().values():
            if self.program in host.programs:
                return host
            if host.package and any(host.package in script for script in scripts):
                return host
        return None


def get_current_process() -> ProcessInfo:
    return ProcessInfo(os.getpid())


def find_caller() -> ProcessInfo | None:
    """Return the program that ran this process, skipping shells and the helpers of hosts."""
    ancestors = [p for p in get_current_process().list_ancestors() if not p.is_wrapper]
    if ancestors and ancestors[0].is_helper:
        return next((p for p in ancestors if p.host and not p.is_helper), ancestors[0])
    return next(iter(ancestors), None)
