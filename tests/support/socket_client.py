"""Socket clients that use only the documented JSON lines, and none of the code of conduit."""

import itertools
import json
import socket
import uuid
from collections import deque

from tests.support.nodes import TIMEOUT_SECONDS


class SocketClient:
    """One connection that never reconnects, so a disconnect by the node fails the test."""

    def __init__(self, node, *, socket_path=None):
        """Connect to `socket_path`, or else start `node` if necessary and connect to it."""
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(TIMEOUT_SECONDS)
        self._socket.connect(socket_path or node.call("node")["socket"])
        self._lines = self._socket.makefile("rb")
        self._call_ids = map(str, itertools.count())
        self._events = deque()
        self._read_line()

    def call(self, operation, **fields):
        """Return the data of the response. `agent_name` is sent as `as`."""
        return self.call_many(operation, [fields])[0]

    def call_many(self, operation, requests):
        """Pipeline one call for each dict in `requests`, and return their data in that order."""
        responses = {}
        for batch in itertools.batched(requests, 100, strict=False):
            call_ids = []
            for fields in batch:
                call_ids.append(call_id := next(self._call_ids))
                header = {"type": operation, "id": call_id, "as": fields.get("agent_name", "")}
                self._socket.sendall(json.dumps(fields | header).encode() + b"\n")
            responses |= dict.fromkeys(call_ids)
            for _ in call_ids:
                response = json.loads(self._read_response())
                assert response["status"] == "ok", response
                responses[response["id"]] = response["data"]
        return list(responses.values())

    def begin_call(self, operation, **fields):
        """Send a request. `read_result` returns its data."""
        header = {"type": operation, "id": next(self._call_ids), "as": fields.get("agent_name", "")}
        self._socket.sendall(json.dumps(fields | header).encode() + b"\n")

    def read_result(self):
        response = json.loads(self._read_response())
        assert response["status"] == "ok", response
        return response["data"]

    def exchange_line(self, line):
        """Send the bytes `line`, and return the undecoded response."""
        self._socket.sendall(line + b"\n")
        return self._read_response()

    def read_event(self, name):
        """Return the data of the next event called `name`, and discard other events before it."""
        while True:
            event = self._events.popleft() if self._events else json.loads(self._read_line())
            if event["id"] == name:
                return event["data"]

    def take_events(self, name):
        """Return the data of the events called `name` that the node has already sent."""
        self.call("node")
        events = [event["data"] for event in self._events if event["id"] == name]
        self._events.clear()
        return events

    def close(self):
        self._lines.close()
        self._socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _read_response(self):
        while (decoded := json.loads(line := self._read_line()))["type"] == "event":
            self._events.append(decoded)
        return line

    def _read_line(self):
        line = self._lines.readline()
        assert line, "the node closed the connection"
        return line


class SocketHandler(SocketClient):
    """A handler for `agent` that the test drives step by step. Closing it simulates a crash.

    `options` are fields of the `serve` operation.
    """

    def __init__(self, node, agent, **options):
        super().__init__(node)
        self._agent = agent
        self.call("serve", agent_name=agent, token=uuid.uuid4().hex, **options)

    def read_request(self):
        return self.read_event("work")

    def take_requests(self):
        return self.take_events("work")

    def reply(self, request, result=None):
        identity = {"request_id": request["request_id"], "number": request["number"]}
        return self.call("reply", agent_name=self._agent, result=result, **identity)

    def answer_requests(self, count):
        """Answer the next `count` requests with their own params, and return the requests."""
        requests = []
        for _ in range(count):
            requests.append(request := self.read_request())
            self.reply(request, request["params"])
        return requests
