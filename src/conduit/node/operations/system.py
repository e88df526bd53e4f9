"""The node itself: its status, settings and events, and stopping it."""

import os
from functools import partial

import msgspec

from conduit import __version__
from conduit.api.requests import ConfigCall, ConfigureCall, ListenCall, NodeCall, StopCall
from conduit.api.responses import NodeStatus
from conduit.node.client_connection import Call
from conduit.node.operation_table import operation
from conduit.node.serializer import Json


@operation(NodeCall, requires_storage=False)
def get_node_status(call: Call, request: NodeCall) -> NodeStatus:
    runtime = call.runtime
    connections = () if runtime.error else runtime.connections.by_name.values()
    return NodeStatus(
        node=runtime.engine.node_name,
        pid=os.getpid(),
        socket=runtime.home.socket,
        links=[connection.describe() for connection in connections],
        outbox=None if runtime.error else runtime.storage.count_pending_requests(),
        home=runtime.home.path,
        version=__version__,
        fingerprint=runtime.engine.node_id,
        notified=runtime.notifier.list_mailboxes(),
        removal=runtime.engine.removal_notice or None,
        commits=runtime.storage.commit_count,
        error=runtime.error.as_json() if runtime.error else None,
    )


@operation(ConfigureCall)
def set_chain_limit(call: Call, request: ConfigureCall) -> Json:
    call.runtime.engine.change_setting("chain_limit", request.chain_limit)
    return {}


@operation(ConfigCall)
async def access_settings(call: Call, request: ConfigCall) -> Json:
    runtime, engine = call.runtime, call.runtime.engine
    if request.value is not msgspec.UNSET and request.key == "broker":
        await runtime.broker_migration.start_move(str(request.value))
    elif request.value is not msgspec.UNSET:
        engine.change_setting(request.key, request.value)
        runtime.retention_changed.set()
        runtime.direct_paths.reconcile()
    broker = runtime.broker_migration.get_team_broker()
    label = broker.connector.label if broker else ""
    if request.key:
        return {request.key: label if request.key == "broker" else engine.get_setting(request.key)}
    return msgspec.structs.asdict(engine.settings) | {"broker": label}


@operation(ListenCall)
def subscribe(call: Call, request: ListenCall) -> Json:
    subscribe_to = partial(call.runtime.subscriptions.subscribe, call.connection)
    subscribe_to(frozenset(request.topics))
    call.connection.call_on_close(call.runtime, lambda: subscribe_to(frozenset()))
    return {}


@operation(StopCall, requires_storage=False)
def stop_node(call: Call, request: StopCall) -> Json:
    call.runtime.request_stop(request.replacing)
    return {"pid": os.getpid()}
