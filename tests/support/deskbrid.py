"""A client that uses only the protocol of Deskbrid's daemon."""

import json
import socket

from conduit.home import Home
from tests.support.nodes import TIMEOUT_SECONDS, wait_until


class DeskbridClient:
    def __init__(self, node, session=None):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(TIMEOUT_SECONDS)
        self.socket.connect(Home(node.start().home).socket)
        self._lines = self.socket.makefile("rb")
        self.events = []
        self.greeting = self.read()
        if session:
            self.call("connect", session=session)

    def write(self, *requests):
        lines = (
            message if isinstance(message, str) else json.dumps(message) for message in requests
        )
        self.socket.sendall("".join(f"{line}\n" for line in lines).encode())

    def read(self):
        self.last_line = self._lines.readline()
        return json.loads(self.last_line) if self.last_line else None

    def exchange(self, action, **fields):
        self.write({"type": action, "id": "r", **fields})
        while (line := self.read())["type"] == "event":
            self.events.append(line)
        return line

    def call(self, action, **fields):
        response = self.exchange(action, **fields)
        assert (response["status"], response["id"]) == ("ok", "r"), response
        return response["data"]

    def get_error(self, action, **fields):
        return self.exchange(action, **fields)["error"]

    def send(self, to, body=None, **fields):
        return self.call("agent.message", to_session=to, body=body, **fields)

    def collect_messages(self):
        return self.call("agent.mailbox")["messages"]

    def collect_bodies(self):
        return [message["body"] for message in self.collect_messages()]

    def wait_for_message(self):
        [message] = wait_until(self.collect_messages)
        return message

    def get_agent(self, name):
        return self.call("agent.get", name=name)["agent"]

    def read_event(self):
        line = self.events.pop(0) if self.events else self.read()
        assert (line["type"], line["id"]) == ("event", line["data"]["event"])
        return line["data"]

    def close(self):
        self._lines.close()
        self.socket.close()
