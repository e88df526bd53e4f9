"""Handlers: attaching to an agent's requests, leaving, and running detached."""

import asyncio
from typing import Any

import msgspec

from conduit import limits
from conduit.api.requests import (
    DetachCall,
    HandlersCall,
    LeaveCall,
    ServeCall,
    StartedCall,
    UnserveCall,
)
from conduit.api.responses import CardView, HandlerView, RunningRequest, UnserveResult
from conduit.errors import ConduitError, ErrorCode
from conduit.handler_log import HandlerLog
from conduit.model.message import LOCAL_NODE_ID
from conduit.model.names import parse_address, parse_name
from conduit.model.schemas import Schema
from conduit.node.client_connection import Call
from conduit.node.operation_table import operation
from conduit.node.operations.mailbox import acknowledge
from conduit.node.serializer import Json
from conduit.node.supervisor import HandlerSpec


@operation(ServeCall)
def attach_handler(call: Call, request: ServeCall) -> Json:
    runtime, connection, mailbox = call.runtime, call.connection, call.get_agent(request)
    handler = runtime.handlers.attach(mailbox, request, connection)
    connection.call_on_close(
        runtime,
        lambda: runtime.handlers.handle_disconnect(
            handler, has_closed_cleanly=connection.has_closed_cleanly
        ),
    )
    return {"address": runtime.engine.get_address(LOCAL_NODE_ID, mailbox)}


@operation(StartedCall)
def acknowledge_start(call: Call, request: StartedCall) -> Any:
    call.runtime.handlers.acknowledge_start(call.connection, request.row_ids)
    return acknowledge(call, request)


@operation(LeaveCall)
def detach_handler(call: Call, request: LeaveCall) -> Json:
    call.runtime.handlers.leave(request.token, set(request.started_row_ids))
    return {}


@operation(DetachCall)
async def start_detached_handler(call: Call, request: DetachCall) -> CardView:
    try:
        schema = msgspec.json.decode(request.stdin)
    except ValueError as error:
        cause = f"`stdin` must be a schema or null, as JSON: {error}."
        raise ConduitError(ErrorCode.INVALID_REQUEST, cause) from None
    if schema is not None:
        # Refuse it now, and not by way of a handler that fails to start.
        await asyncio.to_thread(Schema, schema)
    mailbox = parse_name(request.agent)
    spec = HandlerSpec(mailbox, request.args, request.stdin, request.cwd, request.env)
    call.ends_at_eof = not call.connection.is_at_eof
    await call.runtime.handlers.start_detached(spec, limits.HANDLER_START_SECONDS)
    return call.runtime.serializer.create_local_card(mailbox, examples=True)


@operation(UnserveCall)
async def stop_handlers(call: Call, request: UnserveCall) -> UnserveResult:
    runtime, mailbox = call.runtime, call.get_agent(request)
    if not runtime.handlers.is_served(mailbox):
        runtime.engine.get_card(mailbox)
    stopped, unresponsive = await runtime.handlers.stop_handlers(mailbox)
    return UnserveResult(
        ok=not unresponsive, name=mailbox, stopped=stopped, unresponsive=unresponsive
    )


@operation(HandlersCall)
def list_handlers(call: Call, request: HandlersCall) -> list[HandlerView]:
    engine, handlers = call.runtime.engine, call.runtime.handlers

    def create_view(mailbox: str, command: list[str], **fields: Any) -> HandlerView:
        return HandlerView(
            address=engine.get_address(LOCAL_NODE_ID, mailbox),
            name=mailbox,
            command=command,
            queue_depth=engine.get_unread_count(mailbox),
            **fields,
        )

    views = [
        create_view(
            handler.config.mailbox,
            handler.command,
            detached=bool(handler.detached_key),
            online=True,
            methods=sorted(handler.config.methods),
            concurrency=handler.config.concurrency,
            running=[
                RunningRequest(
                    job.envelope.id,
                    engine.get_address(job.source_node_id, job.envelope.sender),
                    job.envelope.method,
                    job.history[-1][1],
                )
                for job in engine.list_jobs(handler.config.token)
            ],
        )
        for handler in handlers.list_attached()
    ]
    for spec in handlers.list_unattached_specs():
        command = spec.args[spec.args.index("--") + 1 :] if "--" in spec.args else []
        methods = [spec.method] if spec.method else []
        views.append(create_view(spec.agent, command, detached=True, online=False, methods=methods))
    if request.name:
        mailbox = engine.get_card(parse_address(request.name)[0]).name
        views = [view for view in views if view.name == mailbox]
    for view in views if request.logs else ():
        view.logs = HandlerLog(call.runtime.home, view.name).read()
    return sorted(views, key=lambda view: view.name)
