"""Checking that a command can be executed, before it is served."""

import os
import shutil
from contextlib import suppress

from conduit.errors import ConduitError, ErrorCode


def check_executable(program: str, search_path: str, directory: str | None = None) -> None:
    """Raise `unknown_command` unless `program` can run in `directory` with PATH=`search_path`."""
    directory = directory or os.curdir
    local_path = os.path.join(directory, program)
    entries = (os.path.join(directory, entry) for entry in search_path.split(os.pathsep))
    path = shutil.which(local_path if os.sep in program else program, path=os.pathsep.join(entries))
    if path is None:
        hint = _get_missing_program_hint(program, local_path)
        raise ConduitError(ErrorCode.UNKNOWN_COMMAND, f"Cannot run {program!r}.", hint=hint)
    with suppress(OSError), open(path, "rb") as file:
        line = file.readline(256)
        if line.startswith(b"\xef\xbb\xbf#!") or (line[:2], line[-2:]) == (b"#!", b"\r\n"):
            raise ConduitError(
                ErrorCode.UNKNOWN_COMMAND,
                f"Cannot run {program!r}: its #! line has a BOM or a Windows line ending.",
                hint=f"Remove them, for example with: dos2unix {program}",
            )


def _get_missing_program_hint(program: str, local_path: str) -> str:
    if os.path.isfile(local_path):
        is_executable = os.access(local_path, os.X_OK)
        return f"Run it as ./{program}" if is_executable else f"Run: chmod +x {program}"
    if " " in program:
        return "It runs without a shell: omit the quotes, or use: sh -c '...'"
    return "Check its spelling and your PATH."
