"""A dead peer or a poison message does not block other messages."""

import json
import os
import socket

from conduit.home import Home
from conduit.platform.locks import wait_for_lock
from tests.support.brokers import broker
from tests.support.machines import suspend_node

UNUSUAL_JSON = [
    b'"\\u0000\\u001b[2J\\u2028"',
    b'"\\ud800"',
    b'"\xff"',
    b"9" * 4400,
    b"-" + b"9" * 4300,
    b"1e999",
    b"1e-999",
    b'{"a":1,\r"a":2}',
    b"[" * 64 + b"]" * 64,
    b"[" * 100_000 + b"]" * 100_000,
]


def test_an_unresponsive_peer_does_not_block_other_peers(nodes, tmp_path):
    laptop, lab, desk = nodes("laptop"), nodes("lab"), nodes("desk")
    with broker(tmp_path) as server:
        lab.join_via_broker(laptop, server.url)
        desk.join_via_broker(laptop, server.url)
        sender = laptop.agent()
        with suspend_node(desk):
            for size in [4_000_000] * 3 + [1000] * 500:  # Exceeds every send window.
                last = sender.send("desk", "x" * size, until="queued")
            assert all(sender.send("lab", "hello", timeout=5).ok for _ in range(20))
            assert sender.status(last.request_id).state in ("queued", "accepted")
        assert sender.wait(last.request_id, until="delivered", timeout=60).ok


def test_unusual_json_is_refused_or_delivered_and_never_blocks_a_mailbox(pair):
    laptop, lab = pair
    accepted_ids = []
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
        connection.connect(laptop.call("node")["socket"])
        lines.readline()
        for index, unusual_value in enumerate([*UNUSUAL_JSON, b'"wholesome"']):
            connection.sendall(
                b'{"type":"send","to":"lab","request_id":"%d","params":%b}\n'
                % (index, unusual_value)
            )
            response = json.loads(lines.readline())
            if response["status"] == "ok":
                accepted_ids.append(response["data"]["request_id"])
            else:
                assert response["error"]["code"].lower() in ("invalid_params", "too_large")
    assert accepted_ids[-1] == str(len(UNUSUAL_JSON))
    assert [message.request_id for message in lab.agent().inbox(peek=True)] == accepted_ids
    lab.run("inbox", "--peek")
    assert [message["request_id"] for message in lab.json("inbox")] == accepted_ids


def test_a_message_that_always_kills_its_handler_fails_after_the_attempt_limit(nodes):
    lab = nodes("lab")
    script = 'read -r text; [ "$text" = poison ] && kill -9 $PPID; echo "$text"'
    lab.serve("fragile", "--retry-safe", "--", "sh", "-c", script)
    sender = lab.agent()
    unusual_value = sender.send("fragile", "poison")
    assert sender.ask("fragile", "wholesome", timeout=100) == "wholesome"
    assert sender.status(unusual_value.request_id).error.code == "interrupted"


def test_the_request_of_a_dead_handler_is_dispatched_before_later_ones(nodes):
    lab = nodes("lab").start()

    def attach_handler(token):
        lock = wait_for_lock(Home(lab.home).worker_lock(token))
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(Home(lab.home).socket)
            lines = connection.makefile("rw")
        print(
            json.dumps({"type": "serve", "token": token, "retry_safe": True}),
            file=lines,
            flush=True,
        )
        return lock, lines

    def read_work_params(lines):
        return next(event for event in map(json.loads, lines) if event["id"] == "work")["data"][
            "params"
        ]

    for index in range(3):
        lab.call("send", to="lab", params=index)
    lock, lines = attach_handler("the-first")
    assert read_work_params(lines) == 0
    with suspend_node(lab):  # The node sees the disconnect and the successor in one step.
        lines.close()
        os.close(lock)
        lock, lines = attach_handler("the-second")
    with lines:
        assert read_work_params(lines) == 0
    os.close(lock)
