"""Making a node prune now, instead of after 30 days."""

import uuid

from conduit import ConduitError
from tests.support.nodes import wait_until

SHORT_RETENTION_DAYS = 0.0000002  # 17 ms


def prune_finished_messages(node):
    """Return once `node` has pruned every message that was prunable at the time of the call.

    A marker message finishes last, so its pruning shows that a pass has covered the others.
    """
    marker = {"agent_name": "marker", "request_id": uuid.uuid4().hex}
    node.call("register", name="marker")
    node.call("send", to=f"marker@{node.name}", **marker)
    node.call("reply", result="done", **marker)
    with node.agent("marker") as agent:
        agent.inbox()
    node.call("config", key="retention_days", value=SHORT_RETENTION_DAYS)
    wait_until(lambda: is_pruned(node, **marker))
    node.call("config", key="retention_days", value=30)


def is_pruned(node, **fields):
    """Whether the message that `fields` identify is gone, or is only a tombstone."""
    try:
        error = node.call("status", **fields)["error"]
    except ConduitError as refusal:
        if refusal.code != "unknown_message":
            raise
        return True
    return error is not None and error["code"] == "pruned"
