"""The stored content of a node, in the JSON fields that every release shares."""

_MESSAGE_FIELDS = ("request_id", "from", "to", "method", "params", "result", "thread", "reply_to")
_CARD_FIELDS = ("address", "description", "capabilities", "metadata", "served")

RESUMING_AGENTS = ("stalled@lab", "retrying@lab")
"""Agents whose requests change state as soon as the node `lab` starts."""


def take_snapshot(node):
    log = node.call("log", limit=1000)
    status = node.call("node")
    return {
        "messages": [
            _describe_message(record)
            for record in log
            if node.name != "lab" or record["to"] not in RESUMING_AGENTS
        ],
        "inbox": [
            [message["kind"], message["request_id"]]
            for message in node.call("inbox", peek=True)["messages"]
        ],
        "cards": [
            {field: card[field] for field in _CARD_FIELDS}
            | {"methods": {name: method["params"] for name, method in card["methods"].items()}}
            for card in node.call("agents")
            if card["node"] == node.name
        ],
        "team": [[peer["name"], peer["role"], peer["fingerprint"]] for peer in node.call("nodes")],
        "connections": sorted([link["name"], link["kind"]] for link in status["links"]),
    }


def _describe_message(record):
    is_finished = record["state"] in ("failed", "expired", "cancelled")
    return {field: record[field] for field in _MESSAGE_FIELDS} | {
        "history": record["history"],
        "state": record["state"],
        "error_code": record["error"]["code"] if is_finished else None,
        "files": [
            [[file["name"], file["size"]] for file in record[field]]
            for field in ("request_attachments", "attachments")
        ],
    }
