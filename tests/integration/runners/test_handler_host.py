"""Detached handlers share one process, and stay independent of each other."""

import json
import os

from tests.support.nodes import wait_until


def detach(node, name, *options, directory="/", stdin="null", **variables):
    environment = {"PATH": os.environ["PATH"], **variables}
    fields = {"args": [name, *options], "stdin": stdin, "cwd": str(directory), "env": environment}
    return node.call("detach", agent=name, **fields)


def list_handler_processes(node):
    node_pid = node.pid
    return [process for process in node.processes() if process.pid != node_pid]


def test_fifty_idle_handlers_take_less_than_150_mb(nodes, tmp_path):
    solo = nodes("solo")
    caller = solo.agent()
    for index in range(50):
        (directory := tmp_path / str(index)).mkdir()
        command = ("--", "sh", "-c", 'echo "$INDEX $PWD"')
        detach(solo, f"h{index}", *command, directory=directory, INDEX=str(index))
    for index in range(50):
        assert caller.ask(f"h{index}", "x") == f"{index} {tmp_path / str(index)}"
    resident_bytes = sum(process.memory_info().rss for process in list_handler_processes(solo))
    print(f"resident: {resident_bytes / 1e6:.0f} MB")
    assert resident_bytes < 150e6

    assert solo.call("unserve", agent_name="h0")["stopped"] == 1
    assert caller.ask("h1", "x").startswith("1 ")


def test_host_exits_with_its_last_handler(nodes):
    solo = nodes("solo")
    for _ in range(2):
        detach(solo, "echo", "--", "cat")
        assert solo.agent().ask("echo", "x") == "x"
        solo.call("unserve", agent_name="echo")
        wait_until(lambda: not list_handler_processes(solo))


def test_stored_argv_with_a_repeated_option_still_starts(nodes):
    options = ("--method", "m", "--schema", "deleted.json", "--schema", "-", "--", "cat")
    schema = {"required": ["topic"]}
    card = detach(nodes("solo"), "old", *options, stdin=json.dumps(schema))
    assert card["methods"]["m"]["params"] == schema
