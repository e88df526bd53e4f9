"""Checking the node, its links, and the route to one agent."""

import asyncio
from collections.abc import Awaitable

from conduit.api.requests import DoctorCall
from conduit.bridges.base import Check
from conduit.node.client_connection import Call
from conduit.node.hooks import RECIPIENT_CHECK_HOOKS, SETUP_CHECK_HOOKS
from conduit.node.operation_table import operation
from conduit.node.serializer import Json
lazy from conduit.node import diagnostics


@operation(DoctorCall, requires_storage=False)
async def run_doctor(call: Call, request: DoctorCall) -> Json:
    runtime = call.runtime
    deadline = runtime.scheduler.loop.time() + diagnostics.TIME_LIMIT_SECONDS
    checks = await diagnostics.check_node(runtime)
    if not runtime.error:
        setup_checks = [*await hook(runtime, request) for hook in SETUP_CHECK_HOOKS]
        has_recipient = bool(request.to) and all(check.ok for check in setup_checks)
        connection_checks, recipient_checks = await asyncio.gather(
            diagnostics.check_connections(runtime, deadline),
            diagnostics.run_bounded(
                "route", _check_recipient(call, request, has_recipient), deadline
            ),
        )
        checks += [*setup_checks, *connection_checks, *diagnostics.check_team(runtime)]
        if notice := runtime.engine.removal_notice:
            checks.append(Check("removed", False, notice, "To return, join with a new invitation."))
        checks += diagnostics.check_paths(runtime)
        checks += await diagnostics.check_messages(runtime, has_recipient_checks=bool(request.to))
        checks += await diagnostics.check_unread_answers(runtime)
        checks += [*runtime.notifier.run_checks(), *recipient_checks]
    for check in checks:
        if not (check.ok or check.fix):
            check.fix = "See the node's log."
    return {"ok": all(check.ok for check in checks), "checks": checks}


async def _check_recipient(call: Call, request: DoctorCall, is_enabled: bool) -> list[Check]:
    if not is_enabled:
        return []
    hooks = (hook(call.runtime, request, call.get_agent(request)) for hook in RECIPIENT_CHECK_HOOKS)
    checks: Awaitable[list[Check]] | None = next(filter(None, hooks), None)
    return await (checks or diagnostics.check_recipient(call.runtime, request.to))
