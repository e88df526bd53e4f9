"""Running the handler that the options of `conduit serve` describe."""

import asyncio
import os
from argparse import Namespace
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from conduit.api.requests import ServeCall
from conduit.client.node_client import NodeClient
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import output
from conduit.handler_log import HandlerLog
from conduit.model.cards import Method
from conduit.model.tracing import TRACEPARENT_VARIABLE
from conduit.platform.signals import add_stop_handler
from conduit.platform.watchdog import Watchdog
from conduit.runners.command import CommandRunner, build_plain_invocation
from conduit.runners.launcher import CommandLauncher
from conduit.sdk.runtime import HandlerRuntime, WorkerLock
lazy from conduit.presentation.prompts import DEFAULT_TURN_BUDGET
lazy from conduit.runners.acp import AcpAgent
lazy from conduit.runners.acp_runner import AcpRunner
lazy from conduit.runners.prompt import build_prompt_invocation
lazy from conduit.sdk.signatures import Handler

_REQUEST_VARIABLES = (TRACEPARENT_VARIABLE, "CONDUIT_REQUEST_ID", "CONDUIT_EXTRA")


async def serve_in_foreground(args: Namespace, schema: dict[str, Any] | None) -> None:
    """Serve until a signal arrives, or the node stops the handler."""

    def announce() -> None:
        if args.json:
            output.print_json({"ok": True, "name": args.name})
        else:
            output.print_stderr(f"Serving {args.name}. Ctrl-C stops it, and its messages are kept.")

    task = asyncio.create_task(serve_command(args, schema, dict(os.environ), on_ready=announce))
    add_stop_handler(lambda _: task.cancel())
    with suppress(asyncio.CancelledError):
        await task


async def serve_command(
    args: Namespace,
    schema: dict[str, Any] | None,
    environment: Mapping[str, str],
    *,
    directory: str | None = None,
    detached_key: str = "",
    lock_descriptors: Sequence[int] = (),
    on_ready: Callable[[], None] | None = None,
) -> None:
    """Serve `args.command` until cancelled or stopped.

    If this process is killed, `lock_descriptors` stay open until the commands have exited.
    """
    async with NodeClient() as client:
        with WorkerLock(client.home) as lock:
            watchdog = Watchdog(client.home.run, [lock.descriptor, *lock_descriptors])
            # This `serve` may itself run in a handler, whose request is not the commands'.
            environment = {k: v for k, v in environment.items() if k not in _REQUEST_VARIABLES}
            log = HandlerLog(client.home, args.name)
            launcher = CommandLauncher(args.command, environment, directory, watchdog, log)
            registration = create_registration(args, schema, lock.token)
            registration.detached_as = detached_key
            try:
                async with _open_handler(args, client, launcher, registration) as handler:
                    runtime = HandlerRuntime(client, lock, {args.method: handler}, registration)
                    if not detached_key:
                        notice = f"Finishing running requests, for up to {args.grace_period:g} s."
                        runtime.on_grace_period = partial(output.print_stderr, notice)
                    await runtime.run(on_ready)
            except ConduitError as error:
                if error.code != ErrorCode.STOPPED:
                    raise
            finally:
                watchdog.close()


def create_registration(args: Namespace, schema: dict[str, Any] | None, token: str) -> ServeCall:
    """Return the request by which the handler that `args` describe attaches to the node."""
    is_model = args.runner == "acp" or args.prompt
    return ServeCall(
        agent_name=args.name,
        token=token,
        methods={}
        if args.method is None
        else {args.method: Method(args.description or "", schema)},
        any_method=args.method is None,
        description=args.description,
        capabilities=args.capability,
        allow=args.allow,
        concurrency=args.concurrency,
        retry_safe=args.retry_safe,
        budget=args.budget or (DEFAULT_TURN_BUDGET if is_model else 0),
        is_persistent=args.runner == "acp",
        plain_command=not is_model,
        open=args.open,
        timeout=args.timeout or 0,
        max_attempts=args.max_attempts,
        grace_period=args.grace_period,
        command=args.command,
    )


@asynccontextmanager
async def _open_handler(
    args: Namespace, client: NodeClient, launcher: CommandLauncher, registration: ServeCall
) -> AsyncIterator[Handler]:
    if args.runner != "acp":
        yield CommandRunner(
            launcher,
            client,
            registration.token,
            build_invocation=build_prompt_invocation if args.prompt else build_plain_invocation,
            streams=args.stream,
            echo_stderr=not registration.detached_as,
        ).handle
        return
    # The agent outlives any one request, so the node infers the parent of what it sends.
    environment = {
        **launcher.environment,
        "CONDUIT_HOME": client.home.path,
        "CONDUIT_AGENT": args.name,
        "CONDUIT_WARM": "1",
    }
    agent = AcpAgent(replace(launcher, environment=environment), args.permit)
    try:
        await agent.start()
        yield AcpRunner(agent, client, launcher.log, args.approver).handle
    finally:
        await agent.close()
