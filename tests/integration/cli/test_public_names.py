"""Removing a public name fails this test, and adding one does not.

To pin the names that have been added, run: python -m tests.integration.cli.test_public_names
"""

import inspect
import json
import tempfile
from pathlib import Path

import msgspec

import conduit
import conduit.deskbrid
from conduit.errors import ErrorCode
from conduit.frontends.cli.commands import COMMANDS, build_parser
from conduit.node.adapters import load_adapters
from conduit.node.operation_table import OPERATIONS
from conduit.node.operations import load_operations
from tests.support.nodes import Nodes

PINNED_PATH = Path(__file__).with_name("public_names.json")


def list_sdk_names():
    yield "sdk exports", conduit.__all__
    yield "sdk deskbrid exports", conduit.deskbrid.__all__
    for cls in (conduit.Agent, conduit.AsyncAgent, conduit.deskbrid.Deskbrid):
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            if name == "__init__" or not name.startswith("_"):
                yield f"sdk {cls.__name__}.{name}", list(inspect.signature(method).parameters)[1:]
    for name in ("Card", "Message", "Question", "Reply", "Room", "Status"):
        yield f"sdk {name}", [field for field in dir(getattr(conduit, name)) if field[0] != "_"]


def list_cli_names():
    for command in COMMANDS:
        actions = build_parser(command)[0]._actions
        yield f"cli {command}", [option for action in actions for option in action.option_strings]


def list_socket_names():
    load_operations()
    load_adapters()
    for cls in OPERATIONS:
        fields = [field.encode_name for field in msgspec.structs.fields(cls)]
        yield f"socket {cls.__struct_config__.tag}", fields


def list_json_fields(node):
    """Yield the fields that a real node sends, which the CLI prints with --json."""
    (attachment := node.home.parent / "attachment").write_text("x")
    sent = node.json("send", "--as", "a", "--to", node.name, "--attach", attachment)
    [request] = node.call("inbox")["messages"]
    node.call("reply", request_id=sent["request_id"], result=1)
    card = node.serve("echo", "--method", "m", "--", "cat")
    values = {
        "status": sent,
        "status history": sent["history"][0],
        "request": request,
        "attachment": request["attachments"][0],
        "answer": node.call("inbox", agent_name="a")["messages"][0],
        "log entry": node.call("log")[0],
        "card": card,
        "card method": card["methods"]["m"],
        "handler": node.call("handlers")[0],
        "metrics": (metrics := node.call("metrics")),
        "metrics agent": metrics["agents"]["echo"],
        "broadcast": node.call("broadcast", method="m"),
        "unserve": node.call("unserve", agent_name="echo"),
        "unregister": node.call("unregister", name="echo"),
        "node": node.call("node"),
        "nodes": node.call("nodes")[0],
        "invite": node.call("invite", listen="127.0.0.1:0"),
        "invitation": node.call("invitations")[0],
        "room": node.call("room.create", name="standup"),
        "config": node.call("config"),
        "apply": node.call("apply", handlers=[], dry_run=True),
        "backup": node.call("backup", path=str(node.home.parent / "backup")),
        "delete": (deletion := node.call("delete", request_ids=[sent["request_id"]])),
        "deleted message": deletion["deleted"][0],
        "doctor": node.call("doctor"),
        "refusal": node.run_expecting_error("send", "hello"),
    }
    return [(f"json {name}", list(value)) for name, value in values.items()]


def collect_public_names(node):
    groups = [*list_sdk_names(), *list_cli_names(), *list_socket_names(), *list_json_fields(node)]
    return dict(groups) | {"error codes": [code.value for code in ErrorCode]}


def test_no_public_name_was_removed(nodes):
    current, removed = collect_public_names(nodes("solo")), []
    for group, names in json.loads(PINNED_PATH.read_text()).items():
        if group not in current:
            removed.append(group)
        removed += [f"{group}: {name}" for name in names if name not in current.get(group, names)]
    assert removed == []
    assert all(getattr(conduit, name) for name in conduit.__all__)


def pin_current_names():
    pinned = json.loads(PINNED_PATH.read_text())
    with tempfile.TemporaryDirectory() as directory, Nodes(Path(directory)) as create_node:
        for group, names in collect_public_names(create_node("solo")).items():
            pinned[group] = sorted({*pinned.get(group, ()), *names})
    lines = [f"  {json.dumps(group)}: {json.dumps(pinned[group])}" for group in sorted(pinned)]
    PINNED_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    pin_current_names()
