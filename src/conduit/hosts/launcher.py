"""The command with which a host runs this installation of conduit, whatever its environment."""

import os
import shlex
import sys
from dataclasses import dataclass
from typing import Self

from conduit.home import Home
from conduit.platform.spawning import get_module_command


@dataclass(frozen=True)
class Launcher:
    """The absolute `argv` prefix, and `home` if it is not the default home."""

    argv: tuple[str, ...]
    home: str | None

    @classmethod
    def from_current_process(cls) -> Self:
        program = os.path.abspath(sys.argv[0])
        is_script = os.path.basename(program) == "conduit"
        argv = [program] if is_script else get_module_command("conduit")
        home = Home().path
        return cls(tuple(argv), None if home == Home("~/.conduit").path else home)

    def build_argv(self, *arguments: str) -> list[str]:
        variables = ["env", f"CONDUIT_HOME={self.home}"] if self.home else []
        return [*variables, *self.argv, *arguments]

    def format_command(self, *arguments: str) -> str:
        return shlex.join(self.build_argv(*arguments))
