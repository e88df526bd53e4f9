"""Starting the node at login: a systemd user unit on Linux, a launchd agent on macOS."""

import hashlib
import os
import plistlib
import shlex
import subprocess
import sys
from pathlib import Path

from conduit.errors import ConduitError, ErrorCode
from conduit.platform.spawning import get_module_command
from conduit.platform.user_files import get_directory_from_environment, replace_text

NODE_COMMAND = tuple(get_module_command("conduit.node"))
_SYSTEMCTL_TIMEOUT_SECONDS = 30

_UNIT_TEMPLATE = """\
[Unit]
Description=conduit node

[Service]
ExecStart={command}
Environment={home}
# `conduit down` is a clean exit, and so is finding that a node already runs.
Restart=on-failure
RestartSec=2
# Handlers outlive a node that is restarted, and reattach.
KillMode=process

[Install]
WantedBy=default.target
"""


def enable_login_service(home_path: str) -> Path:
    """Start the node of `home_path` at each login, and return the service's file."""
    path = _get_service_path(home_path)
    format_service = _format_launchd_agent if _is_macos() else _format_systemd_unit
    try:
        replace_text(path, format_service(home_path))
    except OSError as error:
        cause = f"Cannot write {path}: {error.strerror}."
        raise ConduitError(ErrorCode.NO_SERVICE, cause) from None
    if not _is_macos() and (failure := _run_systemctl("enable", path.name)):
        path.unlink()
        command = shlex.join(["env", f"CONDUIT_HOME={home_path}", *NODE_COMMAND])
        raise ConduitError(
            ErrorCode.NO_SERVICE,
            f"systemd could not enable the node for this user: {failure.rstrip('.')}.",
            hint=f"Run this from the machine's init system instead: {command}",
        )
    return path


def disable_login_service(home_path: str) -> Path | None:
    """Undo `enable_login_service`, and return the deleted file, if there was one."""
    path = _get_service_path(home_path)
    if not path.exists():
        return None
    if not _is_macos() and (failure := _run_systemctl("disable", path.name)):
        cause = f"systemd could not disable {path.name}: {failure}"
        raise ConduitError(ErrorCode.NO_SERVICE, cause)
    path.unlink()
    return path


def _is_macos() -> bool:
    return sys.platform == "darwin"


def _get_service_name(home_path: str) -> str:
    if home_path == os.path.realpath(Path.home() / ".conduit"):
        return "conduit"
    return f"conduit-{hashlib.sha256(os.fsencode(home_path)).hexdigest()[:8]}"


def _get_service_path(home_path: str) -> Path:
    if _is_macos():
        return Path.home() / f"Library/LaunchAgents/local.{_get_service_name(home_path)}.plist"
    config_directory = get_directory_from_environment("XDG_CONFIG_HOME", Path.home() / ".config")
    return config_directory / f"systemd/user/{_get_service_name(home_path)}.service"


def _format_systemd_unit(home_path: str) -> str:
    return _UNIT_TEMPLATE.format(
        command=" ".join(map(_quote_for_systemd, NODE_COMMAND)),
        home=_quote_for_systemd(f"CONDUIT_HOME={home_path}"),
    )


def _quote_for_systemd(word: str) -> str:
    escapes = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "%": "%%"}
    return f'"{word.translate(str.maketrans(escapes))}"'


def _format_launchd_agent(home_path: str) -> str:
    agent = {
        "Label": f"local.{_get_service_name(home_path)}",
        "ProgramArguments": NODE_COMMAND,
        "EnvironmentVariables": {"CONDUIT_HOME": home_path},
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},
        "AbandonProcessGroup": True,
    }
    return plistlib.dumps(agent).decode()


def _run_systemctl(*arguments: str) -> str | None:
    """Run systemctl for this user, and return its error message if it fails."""
    command = ["systemctl", "--user", *arguments]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=_SYSTEMCTL_TIMEOUT_SECONDS
        )
    except FileNotFoundError:
        return "systemctl is not installed."
    except subprocess.TimeoutExpired:
        return f"systemctl did not exit within {_SYSTEMCTL_TIMEOUT_SECONDS} s."
    return (result.stderr.strip() or "systemctl failed.") if result.returncode else None
