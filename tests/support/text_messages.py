"""Sending and awaiting text messages through a node's socket."""

import uuid

from tests.support.nodes import TIMEOUT_SECONDS, wait_until


def queue_text(node, to, text, **fields):
    """Queue a message, and return its id."""
    return send_text(node, to, text, until="queued", **fields)["request_id"]


def send_text(node, to, text, until="answered", **fields):
    """Return the message's status when it reaches `until` or a terminal state."""
    request = {"to": to, "params": {"text": text}, "request_id": uuid.uuid4().hex}
    return node.call("send", until=until, timeout=TIMEOUT_SECONDS, **request | fields)


def wait_for_status(node, request_id, until="answered", **fields):
    return node.call("wait", request_id=request_id, until=until, timeout=TIMEOUT_SECONDS, **fields)


def wait_for_unread(node, **fields):
    """Return the only message in an inbox, without marking it read."""
    (message,) = wait_until(lambda: node.call("inbox", peek=True, **fields)["messages"])
    return message
