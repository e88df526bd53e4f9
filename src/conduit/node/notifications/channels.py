"""Validating a notification target, and delivering to it. No error here contains its URL."""

import asyncio
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec

import msgspec

from conduit.api.requests import NotificationTarget
from conduit.errors import ConduitError, ErrorCode
from conduit.model.names import quote_text
from conduit.node.notifications import apprise_worker
from conduit.node.notifications.content import Notification
from conduit.platform.process_groups import start_silent_process_group, terminate_process_group
from conduit.platform.spawning import get_module_command

_TIMEOUT_SECONDS = 30


async def validate_target(target: NotificationTarget) -> None:
    """Raise an error if `target` could never deliver. Nothing is sent."""
    if bool(target.command) == bool(target.url):
        raise ConduitError(ErrorCode.USAGE, "Notifications need either a command or a URL.")
    if target.url:
        if find_spec("apprise") is None:
            raise ConduitError(
                ErrorCode.MISSING_EXTRA,
                "A notification URL needs the `notify` extra.",
                hint="In a clone of conduit, run: pip install '.[notify]'",
            )
        await _run_apprise({"url": target.url}, target.env)
        return
    if any("\0" in text for text in (*target.command, *target.env, *target.env.values())):
        raise ConduitError(ErrorCode.USAGE, "The notification command contains a NUL character.")
    program = target.command[0]
    path = os.path.join(target.cwd, program) if os.sep in program else program
    if not shutil.which(path, path=target.env.get("PATH")):
        raise ConduitError(
            ErrorCode.USAGE,
            f"The notification command {quote_text(program)} is not an executable program.",
            hint="Check its path and permissions. It runs without a shell.",
        )


async def deliver_notification(target: NotificationTarget, notification: Notification) -> None:
    """Raise an error unless `target` accepted `notification`."""
    if target.url:
        request = {"url": target.url, "title": notification.title, "body": notification.body}
        await _run_apprise(request, target.env)
        return
    first = notification.requests[0]
    variables = {
        "CONDUIT_AGENT": notification.recipient.partition("@")[0],
        "CONDUIT_NOTIFY_TITLE": notification.title,
        "CONDUIT_NOTIFY_COUNT": str(notification.count),
        "CONDUIT_NOTIFY_KIND": first.kind,
        "CONDUIT_NOTIFY_FROM": first.sender,
        "CONDUIT_NOTIFY_ID": first.request_id,
    }
    status = await _run_process(
        target.command, notification.body.encode(), target.env | variables, target.cwd
    )
    if status:
        raise ConduitError(
            ErrorCode.OS_ERROR,
            f"The command {quote_text(target.command[0])} exited with status {status}.",
            hint="Run it in a terminal to see its output.",
        )


async def _run_apprise(request: Mapping[str, str], variables: Mapping[str, str]) -> None:
    argv = get_module_command(apprise_worker.__name__)
    status = await _run_process(argv, msgspec.json.encode(request), variables, "")
    if status == apprise_worker.EXIT_INVALID_URL:
        raise ConduitError(
            ErrorCode.USAGE,
            "Apprise does not recognize the notification URL.",
            hint="Use its format for your service, such as ntfy://TOPIC or tgram://TOKEN/CHAT_ID.",
        )
    if status == apprise_worker.EXIT_NOT_SENT:
        raise ConduitError(
            ErrorCode.OS_ERROR,
            "The notification service is unreachable, or refused the notification.",
            hint="For the reason, run: apprise -vv -b test URL",
        )
    if status:
        raise ConduitError(
            ErrorCode.OS_ERROR,
            f"Apprise exited with status {status}.",
            hint="Reinstall conduit's `notify` extra.",
        )


async def _run_process(
    argv: Sequence[str], stdin: bytes, variables: Mapping[str, str], directory: str
) -> int:
    """Return the exit status. After a timeout or a cancellation, the process tree is ended."""
    try:
        process = await start_silent_process_group(
            argv,
            environment={**os.environ, **variables},
            directory=directory if os.path.isdir(directory) else None,
        )
    except (OSError, ValueError) as error:
        cause = f"Cannot run {quote_text(argv[0])}: {error}."
        raise ConduitError(ErrorCode.OS_ERROR, cause) from None
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            assert process.stdin
            with suppress(RuntimeError):  # uvloop raises it if the process has already exited.
                process.stdin.write(stdin)
                process.stdin.close()
            return await process.wait()
    except TimeoutError:
        cause = f"The notification was not sent within {_TIMEOUT_SECONDS} s."
        raise ConduitError(ErrorCode.OS_ERROR, cause) from None
    finally:
        if process.returncode is None:
            await terminate_process_group(process.pid, asyncio.ensure_future(process.wait()))
