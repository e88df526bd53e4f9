"""The user who runs this process, and whether that user has a display."""

import os
import sys


def get_user_id() -> int:
    return os.getuid()


def has_display() -> bool:
    """Return whether a web browser can be opened."""
    variables = ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")
    return sys.platform == "darwin" or any(map(os.environ.get, variables))
