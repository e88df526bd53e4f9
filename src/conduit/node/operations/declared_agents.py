"""Making the detached handlers that `apply` manages match a declaration."""

import asyncio
from itertools import takewhile

from conduit import limits
from conduit.api.requests import ApplyCall, DeclaredHandler
from conduit.api.responses import AgentChange, ApplyResult
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model.names import parse_name
from conduit.node.client_connection import Call
from conduit.node.contracts import check_contract
from conduit.node.operation_table import operation
from conduit.node.runtime import Runtime
from conduit.node.supervisor import HandlerSpec

type SpecsByMethod = dict[str | None, HandlerSpec]


@operation(ApplyCall)
async def apply_declarations(call: Call, request: ApplyCall) -> ApplyResult:
    runtime = call.runtime
    expected = _group_specs([_create_spec(handler) for handler in request.handlers])
    # A client that disconnects must not leave the change half made.
    task = runtime.scheduler.spawn(_reconcile(runtime, expected, request.dry_run))
    outcome = await asyncio.shield(task)
    if isinstance(outcome, ConduitError):
        raise outcome
    return ApplyResult(dry_run=request.dry_run, changes=outcome)


def _create_spec(handler: DeclaredHandler) -> HandlerSpec:
    mailbox = parse_name(handler.agent)
    try:
        if handler.contract:
            check_contract(handler.contract)
    except ConduitError as error:
        cause = f"The agent {mailbox}: {error.cause} Nothing was changed."
        raise ConduitError(error.code, cause, hint=error.hint) from None
    return HandlerSpec(mailbox, handler.args, handler.stdin, handler.cwd, handler.env, True)


def _group_specs(specs: list[HandlerSpec]) -> dict[str, SpecsByMethod]:
    groups: dict[str, SpecsByMethod] = {}
    for spec in specs:
        if groups.setdefault(spec.agent, {}).setdefault(spec.method, spec) is not spec:
            cause = f"{spec.agent} has two handlers for {spec.method or 'any method'}."
            raise ConduitError(ErrorCode.INVALID_CONFIG, cause, hint="Give each its own `method`.")
    return groups


async def _reconcile(
    runtime: Runtime, expected: dict[str, SpecsByMethod], is_dry_run: bool
) -> list[AgentChange] | ConduitError:
    """Return the changes, or the error after which they were undone."""
    async with runtime.handlers.declaration_lock:
        try:
            actual = _group_specs([s for s in runtime.handlers.list_specs() if s.is_declared])
            changes = _plan_changes(runtime, actual, expected)
            if not is_dry_run:
                await _make_changes(runtime, changes, actual, expected)
        except ConduitError as error:
            return error
    return changes


def _plan_changes(
    runtime: Runtime, actual: dict[str, SpecsByMethod], expected: dict[str, SpecsByMethod]
) -> list[AgentChange]:
    changes = []
    for name, specs in expected.items():
        if specs == actual.get(name):
            continue
        if runtime.handlers.has_undeclared_handler(name):
            raise ConduitError(
                ErrorCode.NAME_TAKEN,
                f"{name} has a handler that `apply` did not create. Nothing was changed.",
                hint="Stop it first, or remove it from the file.",
                example=Example("serve", name, stop=True),
            )
        keys = _list_changed_keys(actual[name], specs) if name in actual else []
        changes.append(AgentChange(name, "replace" if name in actual else "add", keys))
    return changes + [AgentChange(name, "stop", []) for name in actual if name not in expected]


def _list_changed_keys(old: SpecsByMethod, new: SpecsByMethod) -> list[str]:
    """Return the names of what differs, and never a value, since a variable may be a secret."""
    keys = set() if old.keys() == new.keys() else {"method"}
    for method in old.keys() & new.keys():
        before, after = _get_settings(old[method]), _get_settings(new[method])
        keys |= {key for key in before | after if before.get(key) != after.get(key)}
    return sorted(keys)


def _get_settings(spec: HandlerSpec) -> dict[str, list[str]]:
    options = list(takewhile(lambda argument: argument != "--", spec.args))
    settings = {f"${name}": [value] for name, value in spec.env.items()}
    settings |= {"command": spec.args[len(options) :], "directory": [spec.cwd]}
    for option in filter(lambda argument: argument.startswith("--"), options):
        name, _, value = option[2:].partition("=")
        settings.setdefault(name.replace("-", "_"), []).append(value)
    return settings | {"schema": [spec.stdin]}


async def _make_changes(
    runtime: Runtime,
    changes: list[AgentChange],
    actual: dict[str, SpecsByMethod],
    expected: dict[str, SpecsByMethod],
) -> None:
    """If a handler does not start, return each agent to `actual`."""
    existing_names, begun_names = set(runtime.engine.local_cards), []
    try:
        for change in changes:
            begun_names.append(change.name)
            await _replace_handlers(runtime, change.name, expected.get(change.name, {}))
    except ConduitError as error:
        failures = []
        for name in begun_names:
            try:
                await _replace_handlers(runtime, name, actual.get(name, {}))
            except ConduitError as rollback_error:
                failures.append(rollback_error.cause)
            is_new = name not in existing_names and name in runtime.engine.local_cards
            if is_new and not runtime.engine.get_unread_count(name):
                runtime.handlers.delete_contracts(name)
                runtime.engine.unregister_agent(name)
        outcome = "The earlier handlers were restored" + (", except: " if failures else ".")
        cause = f"{error.cause} {outcome}{' '.join(failures)}"
        raise ConduitError(error.code, cause, hint=error.hint) from None


async def _replace_handlers(runtime: Runtime, mailbox: str, specs: SpecsByMethod) -> None:
    """Running requests finish first, as after a second `serve --detach`."""
    handlers = runtime.handlers
    has_dropped_method = handlers.drain_declared(mailbox, kept_methods=specs.keys())
    for spec in specs.values():
        # A card loses a method only when a handler attaches.
        if has_dropped_method or spec not in handlers.list_specs():
            await handlers.start_detached(spec, limits.HANDLER_START_SECONDS)
