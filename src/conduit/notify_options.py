"""Builds the `notify` field of `register`, from the options of the CLI and the SDK."""

import os
from collections.abc import Sequence
from typing import Any

from conduit.errors import ConduitError, ErrorCode

# The node may have been started elsewhere, and a desktop notification needs the user's session.
_SESSION_VARIABLES = (
    "PATH",
    "DISPLAY",
    "WAYLAND_DISPLAY",
    "DBUS_SESSION_BUS_ADDRESS",
    "XDG_RUNTIME_DIR",
)


def build_notify_fields(
    command: Sequence[str] | None, url: str | None, *, include_text: bool, remove: bool
) -> dict[str, Any]:
    """Return `{"notify": target}`, or nothing if the agent is to keep its present target."""
    if (command is not None) + (url is not None) + remove > 1:
        raise ConduitError(
            ErrorCode.USAGE, "A notification command, a URL and their removal exclude each other."
        )
    if command is None and url is None:
        if include_text:
            cause = "Including the text needs a notification command or URL."
            raise ConduitError(ErrorCode.USAGE, cause)
        return {"notify": None} if remove else {}
    target: dict[str, Any] = {
        "env": {name: os.environ[name] for name in _SESSION_VARIABLES if name in os.environ},
        "include_text": include_text,
    }
    if url is not None:
        return {"notify": target | {"url": url.strip()}}
    arguments = [command] if isinstance(command, str) else list(command or ())
    return {"notify": target | {"command": arguments, "cwd": os.getcwd()}}
