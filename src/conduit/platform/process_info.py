"""Inspecting other processes."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self

import psutil


class SystemProcess:
    """One process. Its attributes are empty if it has exited or belongs to another user."""

    def __init__(self, pid: int) -> None:
        self.pid = pid

    @cached_property
    def start_time(self) -> float:
        """Distinguishes this process from a later one with the same pid. Zero once it exited."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if process.status() != psutil.STATUS_ZOMBIE:
                # On Linux, create_time() changes when the clock is set.
                return round(process.create_time() - (psutil.boot_time() if psutil.LINUX else 0), 2)
        return 0

    @cached_property
    def environment(self) -> dict[str, str]:
        with suppress(psutil.Error):
            return psutil.Process(self.pid).environ()
        return {}

    def is_running(self) -> bool:
        return SystemProcess(self.pid).start_time == self.start_time != 0

    def get_argv(self) -> list[str]:
        with suppress(psutil.Error):
            return psutil.Process(self.pid).cmdline()
        return []

    def get_directory(self) -> Path:
        with suppress(psutil.Error):
            return Path(psutil.Process(self.pid).cwd())
        return Path.home()

    def get_executable(self) -> str:
        with suppress(psutil.Error):
            return psutil.Process(self.pid).exe()
        return next(iter(self.get_argv()), "")

    def list_ancestors(self) -> list[Self]:
        """Return the ancestors, parent first."""
        with suppress(psutil.Error):
            return [type(self)(parent.pid) for parent in psutil.Process(self.pid).parents()]
        return []
