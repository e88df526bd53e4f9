"""A node's socket that the test itself answers, for responses that a real node rarely gives."""

import json
import socket

from conduit import __version__
from conduit.home import Home
from tests.support.nodes import TIMEOUT_SECONDS


class ScriptedNode:
    def __init__(self, home_path):
        self.home = Home(home_path)
        self.home.create()
        self._listener = socket.create_server(self.home.socket, family=socket.AF_UNIX)
        self._listener.settimeout(TIMEOUT_SECONDS)
        self._connection = self._stream = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.disconnect()
        self._listener.close()

    def accept(self):
        self._connection = self._listener.accept()[0]
        self._connection.settimeout(TIMEOUT_SECONDS)
        self._stream = self._connection.makefile("rb")
        self._write({"type": "connected", "id": "server", "data": {"version": __version__}})

    def disconnect(self):
        if self._connection:
            self._stream.close()
            self._connection.close()

    def receive(self, expected_type):
        request = json.loads(self._stream.readline())
        assert request["type"] == expected_type, str(request)[:200]
        return request

    def respond(self, request, data=None, error=None):
        outcome = {"status": "error", "error": error} if error else {"status": "ok", "data": data}
        self._write({"type": "response", "id": request["id"], **outcome})

    def send_event(self, name, **data):
        self._write({"type": "event", "id": name, "data": data})

    def send_work(self, number, text):
        fields = {"request_id": str(number), "from": "a@n", "to": "b@n", "method": "message"}
        fields |= {"params": {"text": text}, "ts": 0, "kind": "request", "reply_to": None}
        fields |= {"thread": "", "verified": True, "attachments": [], "redelivered": False}
        self.send_event("work", number=number, **fields)

    def _write(self, line):
        self._connection.sendall(json.dumps(line).encode() + b"\n")
