"""Input above a limit is refused quickly, and no client can exhaust the memory of a node."""

import contextlib
import json
import resource
import socket
import subprocess

import pytest

from conduit import ConduitError
from conduit.limits import GIB, KIB, MIB
from tests.support.machines import get_cpu_seconds, get_peak_megabytes
from tests.support.nodes import CONDUIT

pytestmark = pytest.mark.needs("prlimit")

MEMORY_LIMIT_BYTES = 256 * MIB


@pytest.fixture
def lab(nodes):
    lab = nodes("lab")
    resource.prlimit(pid := lab.pid, resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    yield lab
    assert lab.pid == pid
    assert get_peak_megabytes(pid) < 150


def get_refusal_code(node, operation, **fields):
    """Return the error code. The time limit is in CPU time, which machine load does not affect."""
    initial_cpu_seconds = get_cpu_seconds(pid := node.pid)
    with pytest.raises(ConduitError) as caught:
        node.call(operation, **fields)
    assert get_cpu_seconds(pid) - initial_cpu_seconds < 1
    return caught.value.code


def build_nested_list(depth):
    return json.loads("[" * depth + "]" * depth)


@contextlib.contextmanager
def connect_socket(node):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(node.call("node")["socket"])
        yield client


def test_each_size_is_accepted_at_its_limit_and_refused_above_it(lab):
    largest = "x" * (8 * MIB - 2)
    assert lab.call("send", to="lab", request_id="i" * 128, params=largest)["ok"]
    assert lab.call(
        "send", to="lab", request_id="deep", params=build_nested_list(64), agent_name="n" * 64
    )["ok"]
    for body in (largest + "x", build_nested_list(65)):
        assert get_refusal_code(lab, "send", to="lab", params=body) == "too_large"
        assert get_refusal_code(lab, "reply", request_id="deep", result=body) == "too_large"
    assert get_refusal_code(lab, "send", to="lab", request_id="i" * 129) == "invalid_id"
    assert get_refusal_code(lab, "register", name="n" * 65) == "invalid_name"
    assert get_refusal_code(lab, "register", name="big", metadata="x" * 256 * KIB) == "too_large"
    assert [status["state"] for status in lab.call("log")] == ["delivered"] * 2


def test_a_full_mailbox_refuses_until_it_is_read(lab):
    bundle = {"folder": "0" * 32, "files": [{"name": "big", "size": GIB - 2, "sha256": ""}]}
    for _ in range(2):
        assert lab.call("send", to="lab", bundle=bundle)["ok"]
    assert get_refusal_code(lab, "send", to="lab") == "mailbox_full"
    with lab.agent() as agent:
        agent.inbox(limit=1)
        assert agent.send("lab", "there is room").ok


def test_a_chain_is_limited_in_hops_and_in_messages(lab):
    parent = ""
    for _ in range(1 + 16):
        parent = lab.call("send", to="lab", parent=parent)["request_id"]
    assert get_refusal_code(lab, "send", to="lab", parent=parent) == "hop_limit"

    root = lab.call("send", to="lab")["request_id"]
    with connect_socket(lab) as client, client.makefile() as lines:
        client.sendall(f'{{"type":"send","to":"lab","parent":"{root}"}}\n'.encode() * 1000)
        assert all('"error":{' not in lines.readline() for _ in range(1 + 1000))
    assert get_refusal_code(lab, "send", to="lab", parent=root) == "hop_limit"


def test_the_cli_refuses_huge_input_without_reading_it(lab, tmp_path):
    huge = tmp_path / "huge"
    with huge.open("wb") as file:
        file.truncate(GIB + 1)
    for arguments in (["--attach", huge, "hi"], ["--params", f"@{huge}"], ["--params", "-"]):
        argv = [
            "prlimit",
            f"--data={MEMORY_LIMIT_BYTES}",
            "--cpu=1",
            CONDUIT,
            "send",
            "--json",
            "--to",
            "lab",
        ]
        with huge.open() as stdin:
            process = subprocess.run(
                argv + arguments, env=lab.env, stdin=stdin, capture_output=True
            )
        assert (process.returncode, json.loads(process.stdout)["error"]["code"]) == (2, "too_large")


def test_a_line_over_the_limit_closes_the_connection(lab):
    with connect_socket(lab) as client, pytest.raises(ConnectionError):
        for _ in range(1024):
            client.sendall(b"x" * MIB)


@pytest.mark.parametrize(
    "line",
    [
        b'{"type":"node"}',
        b'{"type":"inbox","peek":true}',
        b'{"type":"log","most_bytes":null}',
        b'{"type":"status","request_id":"large"}',
    ],
)
def test_a_client_that_stops_reading_cannot_exhaust_the_memory_of_the_node(lab, line):
    lab.call("send", to="lab", request_id="large")
    lab.call("reply", request_id="large", result="x" * 7 * MIB, brief=True)
    with connect_socket(lab) as client:
        client.settimeout(0.3)
        with pytest.raises(TimeoutError):  # The node applies backpressure.
            for _ in range(10_000):
                client.sendall((line + b"\n") * 1000)
        assert lab.call("send", to="lab")["ok"]


def test_a_follower_that_stops_reading_is_disconnected(lab):
    lab.call("send", to="lab", request_id="slow")
    progress_line = b'{"type":"progress","request_id":"slow","text":"%b"}\n' % (b"x" * 1000)
    with (
        connect_socket(lab) as follower,
        connect_socket(lab) as handler,
        handler.makefile() as lines,
    ):
        follower.sendall(b'{"type":"wait","request_id":"slow","follow":true}\n')
        for _ in range(250):  # More than the kernel's buffer and the node's queue hold.
            handler.sendall(progress_line * 100)
            assert all(lines.readline() for _ in range(100))
        with pytest.raises(ConnectionError):
            follower.sendall(b"\n")
