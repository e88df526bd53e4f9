"""Running a `conduit` command for a program, when the command's rules live in the CLI."""

import asyncio
import os
from subprocess import PIPE
from typing import Any

import msgspec

from conduit.errors import ConduitError, ErrorCode
from conduit.home import Home
from conduit.platform.spawning import get_module_command


async def run_command(home: Home, name: str, *arguments: str, stdin: str = "") -> Any:
    """Return the output of `conduit NAME --json ARGUMENTS`, or raise its error."""
    process = await asyncio.create_subprocess_exec(
        *get_module_command("conduit", name, "--json", *arguments),
        env=os.environ | {"CONDUIT_HOME": home.path},
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
    )
    try:
        stdout, stderr = await process.communicate(stdin.encode())
    finally:
        if process.returncode is None:
            process.kill()
    try:
        data = msgspec.json.decode(stdout)
    except ValueError:
        detail = stderr.decode(errors="replace").strip()[-300:]
        cause = f"`conduit {name}` exited with status {process.returncode}: {detail}"
        raise ConduitError(ErrorCode.INTERNAL_ERROR, cause) from None
    if process.returncode:
        raise ConduitError.from_json(data["error"])
    return data
