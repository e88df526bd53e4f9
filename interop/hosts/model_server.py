"""A mock model that speaks the four streaming APIs that the hosts use.

For each `CALL <tool> <JSON> END<number>` in the input, one response calls the offered tool whose
name ends with `<tool>`. Every other response is the text "Done."
"""

import contextlib
import json
import re
import threading
import time
import uuid
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CALL_PATTERN = re.compile(r"\bCALL (\w+) (\{.*?\}) END(\d+)")
RESPONSE_TEXT = "Done."


@dataclass(frozen=True)
class ModelRequest:
    received_at: float  # time.monotonic()
    text: str  # Every string of the conversation, joined.


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    namespace: str | None = None


def iterate_strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from iterate_strings(child)


def iterate_tools(tools, namespace=None):
    """Yield (name, namespace) for the tool declarations of any of the four APIs."""
    for tool in tools or []:
        if children := tool.get("tools") or tool.get("functionDeclarations"):
            yield from iterate_tools(children, tool.get("name"))
        elif name := tool.get("function", tool).get("name"):
            yield name, namespace


def build_anthropic_events(call):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
    message |= {"model": "mock", "content": [], "usage": usage}
    if call:
        block = {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": call.name}
        block["input"] = {}
        delta = {"type": "input_json_delta", "partial_json": call.arguments}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": RESPONSE_TEXT}
    stop = {"stop_reason": "tool_use" if call else "end_turn"}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": usage},
        {"type": "message_stop"},
    ]


def build_responses_events(call):
    item_id = uuid.uuid4().hex
    if call:
        item = {"type": "function_call", "call_id": item_id, **vars(call)}
    else:
        content = [{"type": "output_text", "text": RESPONSE_TEXT}]
        item = {"type": "message", "role": "assistant", "id": item_id, "content": content}
    response = {"id": f"resp_{item_id}"}
    return [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": response},
    ]


def build_chat_events(call):
    delta = {"role": "assistant", "content": None if call else RESPONSE_TEXT}
    if call:
        function = {"name": call.name, "arguments": call.arguments}
        call_id = f"call_{uuid.uuid4().hex[:12]}"
        delta["tool_calls"] = [
            {"index": 0, "id": call_id, "type": "function", "function": function}
        ]
    header = {"id": uuid.uuid4().hex, "object": "chat.completion.chunk", "model": "mock"}
    last = {"index": 0, "delta": {}, "finish_reason": "tool_calls" if call else "stop"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    return [
        header | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        header | {"choices": [last], "usage": usage},
        "[DONE]",
    ]


def build_gemini_events(call):
    part = {"text": RESPONSE_TEXT}
    if call:
        part = {"functionCall": {"name": call.name, "args": json.loads(call.arguments)}}
    return [
        {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}
    ]


EVENT_BUILDERS = {
    "/messages": build_anthropic_events,
    "/responses": build_responses_events,
    "/chat/completions": build_chat_events,
    ":streamGenerateContent": build_gemini_events,
}


def format_event(event):
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    return f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n"


class ModelHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        path = self.path.partition("?")[0]
        builder = next((b for suffix, b in EVENT_BUILDERS.items() if path.endswith(suffix)), None)
        if builder is None:
            self.send_error(404)
            return
        data = "".join(map(format_event, builder(self.server.record(json.loads(body))))).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)


class ModelServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), ModelHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self._executed_calls = set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def record(self, request):
        """Record one request, and return the tool call that it orders and that has not run."""
        conversation = request.get("messages") or request.get("input") or request.get("contents")
        text = "\n".join(iterate_strings(conversation))
        tools = list(iterate_tools(request.get("tools")))
        if not tools:  # A side request, such as for a title.
            return None
        self.requests.append(ModelRequest(time.monotonic(), text))
        for suffix, arguments, call_number in CALL_PATTERN.findall(text):
            if call_number not in self._executed_calls:
                self._executed_calls.add(call_number)
                offered = (tool for tool in tools if tool[0].endswith(suffix))
                name, namespace = next(offered, (suffix, None))
                return ToolCall(name, arguments, namespace)
        return None

    def find_request(self, text):
        """Return the first request whose conversation contains `text`, or None."""
        return next((request for request in self.requests if text in request.text), None)
