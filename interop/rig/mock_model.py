#!/usr/bin/env python3
"""An OpenAI-compatible chat server on loopback that answers by rule. Standard library only.

The first rule that matches the newest message wins:

  a tool result                      -> "Tool result: <that result>"
  CALL <tool> <JSON>                 -> a call of the offered tool whose name ends so
  a relay outcome waking the sender  -> "Noted: <that outcome>"
  TELL <target>: <text>              -> a message_agent call with the rest of the message
  FAIL <400-599>                     -> that HTTP status
  SAY <text>                         -> exactly <text>
  Codeword ZEBRA-9174: what is 17*23?  -> "Codeword ZEBRA-9174: 391"
  anything else                      -> "Echo: <the message>"

"SLEEP <seconds>" ahead of any TELL delays the answer. Prints one JSON line when listening.
"""

import argparse
import contextlib
import json
import operator
import re
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "mock"
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
OUTCOME = re.compile(r"(?:Reply from|Delivery to|No reply from) @.*", re.S)
TELL = re.compile(r"\bTELL (\S+?): (.+)", re.S)
CALL = re.compile(r"\bCALL (\w+) (\{.*\})")
KEYWORD = re.compile(r"\b(?:TELL|FAIL|SAY|SLEEP) ")
ARITHMETIC = re.compile(r"what is (-?\d{1,18}) *([-+*/]) *(-?\d{1,18})", re.I)


def get_text(message):
    content = message.get("content") or ""
    if isinstance(content, list):
        return "\n".join(part.get("text", "") for part in content)
    return content


def find_instruction(text):
    """Return the text from its last paragraph that matches a rule.

    Hermes appends a note to a profile's first message and may join an unanswered message to the
    next one; neither should change the answer.
    """
    paragraphs = text.split("\n\n[System note:")[0].split("\n\n")
    starts = [
        i for i, part in enumerate(paragraphs) if KEYWORD.search(part) or ARITHMETIC.search(part)
    ]
    return "\n\n".join(paragraphs[max(starts, default=0) :])


def solve_arithmetic(text):
    """Return the result of the expression in `text` after any codeword, or None."""
    match = ARITHMETIC.search(text)
    if not match:
        return None
    try:
        value = OPERATORS[match[2]](int(match[1]), int(match[3]))
    except ZeroDivisionError:
        value = "undefined"
    answer = str(value).removesuffix(".0")
    codeword = re.search(r"Codeword [\w-]+", text)
    return f"{codeword[0]}: {answer}" if codeword else answer


def create_tool_call(tool, arguments):
    function = {"name": tool, "arguments": arguments}
    call = {"id": f"call_{uuid.uuid4().hex[:12]}", "type": "function", "function": function}
    return {"content": None, "tool_calls": [call]}


def create_response(request):
    """Return the assistant message for `request`, or an HTTP status to fail with."""
    newest = request["messages"][-1]
    text = get_text(newest)
    if newest.get("role") == "tool":
        return {"content": f"Tool result: {text}"}
    offered = [tool.get("function", {}).get("name", "") for tool in request.get("tools") or []]
    if call := CALL.search(text):
        return create_tool_call(
            next((name for name in offered if name.endswith(call[1])), call[1]), call[2]
        )
    if outcome := OUTCOME.search(text):
        return {"content": f"Noted: {outcome[0]}"}
    text = find_instruction(text)
    tell = TELL.search(text)
    if delay := re.search(r"\bSLEEP (\d+(?:\.\d+)?)", text[: tell.start()] if tell else text):
        time.sleep(float(delay[1]))
    if tell:
        if "message_agent" not in offered:
            return {"content": "message_agent is not offered in this chat."}
        return create_tool_call(
            "message_agent", json.dumps({"target": tell[1], "message": tell[2].strip()})
        )
    if failure := re.search(r"\bFAIL ([45]\d\d)\b", text):
        return int(failure[1])
    if literal := re.search(r"\bSAY (.+)", text, re.S):
        return {"content": literal[1]}
    return {"content": solve_arithmetic(text) or f"Echo: {text}"}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_body(self, status, body, content_type="application/json"):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        with contextlib.suppress(ConnectionError):  # an interrupted turn disconnects early
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def send_failure(self, status, message):
        self.send_body(status, {"error": {"message": message, "code": status}})

    def do_GET(self):
        if self.path != "/v1/models":
            return self.send_failure(404, "no such route")
        return self.send_body(200, {"object": "list", "data": [{"id": MODEL, "object": "model"}]})

    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        if self.path != "/v1/chat/completions":
            return self.send_failure(404, "no such route")
        try:
            request = json.loads(raw)
            if self.server.request_log:
                with open(self.server.request_log, "a", encoding="utf-8") as log:
                    log.write(json.dumps(request) + "\n")
            response = create_response(request)
        except ValueError, LookupError, TypeError, AttributeError:
            return self.send_failure(400, "expected a JSON object with a non-empty messages list")
        if isinstance(response, int):
            return self.send_failure(response, "the mock model fails on request")

        message = {"role": "assistant", **response}
        finish = "tool_calls" if "tool_calls" in message else "stop"
        common_fields = {
            "id": f"chatcmpl-{uuid.uuid4().hex[:12]}",
            "created": int(time.time()),
            "model": MODEL,
        }
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        if not request.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": finish}
            return self.send_body(
                200,
                {**common_fields, "object": "chat.completion", "choices": [choice], "usage": usage},
            )
        for index, call in enumerate(message.get("tool_calls", [])):
            call["index"] = index
        common_fields["object"] = "chat.completion.chunk"
        chunks = [
            {**common_fields, "choices": [{"index": 0, "delta": message, "finish_reason": None}]},
            {
                **common_fields,
                "choices": [{"index": 0, "delta": {}, "finish_reason": finish}],
                "usage": usage,
            },
        ]
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        return self.send_body(200, events + "data: [DONE]\n\n", "text/event-stream")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    parser.add_argument("--log", help="append every chat request to this file, one JSON per line")
    args = parser.parse_args()
    with ThreadingHTTPServer(("127.0.0.1", args.port), Handler) as server:
        server.request_log = args.log
        print(json.dumps({"url": f"http://127.0.0.1:{server.server_port}/v1"}), flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()


if __name__ == "__main__":
    main()
