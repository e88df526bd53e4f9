"""The process that runs all of a node's detached handlers. The node's supervisor starts it."""

import asyncio
import os
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from conduit.api.requests import DetachCall
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli.commands import build_parser
from conduit.frontends.cli.serving import serve_command
from conduit.platform.shared_host import TaskHost, TaskResources
from conduit.platform.signals import add_stop_handler
from conduit.runners.executables import check_executable

_MAX_THREADS = 256  # One handler's large attachments must not delay another's cancellation.


async def run_detached_handler(resources: TaskResources) -> None:
    """Serve one handler, and log why it failed. Its spec is `[key, fields of detach]`, as JSON."""
    try:
        key, fields = msgspec.json.decode(resources.spec)
        spec = msgspec.convert(fields, DetachCall)
        parser, _ = build_parser("serve")
        parser.allows_repeats = True
        args = parser.parse(spec.args)
        environment = {**os.environ, **spec.env, "CONDUIT_HOME": os.environ["CONDUIT_HOME"]}
        if not os.path.isdir(spec.cwd):
            raise ConduitError(ErrorCode.HANDLER_FAILED, f"Its directory {spec.cwd} is missing.")
        check_executable(args.command[0], environment.get("PATH", os.defpath), spec.cwd)
        await serve_command(
            args,
            msgspec.json.decode(spec.stdin) if args.schema else None,
            environment,
            directory=spec.cwd,
            detached_key=key,
            lock_descriptors=[resources.lock_descriptor],
        )
    except (Exception, SystemExit) as error:
        text = error.message if isinstance(error, ConduitError) else traceback.format_exc()
        with suppress(OSError):
            os.write(resources.log_descriptor, f"{text}\n".encode(errors="replace"))


async def run_host() -> None:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(_MAX_THREADS))
    host = TaskHost(run_detached_handler)
    add_stop_handler(lambda _: host.stop())
    await host.run()


if __name__ == "__main__":
    asyncio.run(run_host())
