"""OpenTelemetry spans, by the semantic conventions for messaging.

The SDK imports this module only in a program that has set a tracer provider.
"""

from collections.abc import Awaitable, Coroutine
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from conduit import __version__
from conduit.api.requests import BroadcastCall, RetryCall, SendCall
from conduit.api.responses import Outcome
from conduit.errors import ConduitError
from conduit.model import states
from conduit.model.message import ErrorInfo
from conduit.sdk.values import WorkItem

_tracer = trace.get_tracer("conduit", __version__)
_propagator = TraceContextTextMapPropagator()


async def trace_send[T](request: SendCall | BroadcastCall | RetryCall, call: Awaitable[T]) -> T:
    """Await `call`, which sends `request`, in a span that becomes the message's `traceparent`."""
    has_current_span = trace.get_current_span().get_span_context().is_valid
    context = None if has_current_span else _extract_context(request.traceparent)
    destination = request.to if isinstance(request, SendCall) else ""
    request_id = request.new_id if isinstance(request, RetryCall) else request.request_id
    span = _start_span("send", SpanKind.PRODUCER, destination, request_id, context)
    carrier: dict[str, str] = {}
    _propagator.inject(carrier, trace.set_span_in_context(span))
    request.traceparent = carrier.get("traceparent", request.traceparent)
    try:
        response = await call
        if isinstance(response, Outcome) and response.state in states.FAILURE_STATES:
            _record_error(span, response.error.code if response.error else response.state)
        return response
    except BaseException as error:
        _record_error(span, error.code if isinstance(error, ConduitError) else type(error).__name__)
        raise
    finally:
        span.end()


async def trace_job(work: WorkItem, job: Coroutine[Any, Any, ErrorInfo | None]) -> ErrorInfo | None:
    """Await `job`, which handles `work` and returns its error, in a child of the sender's span."""
    context = _extract_context(work.traceparent or "")
    span = _start_span("process", SpanKind.CONSUMER, work.to, work.request_id, context)
    span.set_attribute("messaging.message.conversation_id", work.thread)
    with trace.use_span(span, end_on_exit=True, record_exception=False):
        if error := await job:
            _record_error(span, error.code)
        return error


def _extract_context(traceparent: str) -> Context:
    return _propagator.extract({"traceparent": traceparent}, Context())


def _start_span(
    operation: str, kind: SpanKind, destination: str, request_id: str, context: Context | None
) -> Span:
    attributes = {
        "messaging.system": "conduit",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.message.id": request_id,
    }
    if destination:
        attributes["messaging.destination.name"] = destination
    links = []
    if kind == SpanKind.CONSUMER:  # The conventions require a link, and permit a parent.
        producer = trace.get_current_span(context).get_span_context()
        links = [trace.Link(producer)] if producer.is_valid else []
    return _tracer.start_span(
        f"{operation} {destination}".strip(), context, kind, attributes, links
    )


def _record_error(span: Span, code: str) -> None:
    """Record only the code, since an error's message can quote the request."""
    span.set_attribute("error.type", str(code))
    span.set_status(StatusCode.ERROR)
