"""A short chaos run, and evidence that its checker detects each kind of violation."""

import pytest

from soak.chaos import run_chaos
from soak.checker import PRIVATE_TEXT, Observation, SentMessage, find_violations
from soak.faults import FAULTS
from tests.support.cluster import nats_cluster


def test_no_invariant_is_violated_under_any_fault(clocks, nodes, tmp_path):
    report = run_chaos(tmp_path, nodes, 2000, 6, max_fault_seconds=0.5)
    assert not any(report["violations"].values()), report
    counts = report["messages"]
    assert counts["member"] + counts["guest"] == 2000
    assert counts["guest"] > 100 and counts["handler"] > 100
    assert report["faults"].keys() == FAULTS.keys()


@pytest.mark.needs("nats-server")
def test_a_team_on_a_nats_cluster_loses_nothing_when_its_server_is_killed(nodes, tmp_path):
    laptop, lab = nodes("laptop"), nodes("lab")
    with nats_cluster(tmp_path) as (servers, url):
        lab.join_via_broker(laptop, url)
        sender = laptop.agent()
        for index in range(200):
            status = sender.send("lab", "count", index, until="queued")
            if index == 100:
                servers[0].kill()
        assert sender.wait(status.request_id, until="delivered", timeout=90).ok
    assert [message.params for message in lab.agent().inbox()] == list(range(200))


A, B = Observation("a", 1, False), Observation("b", 1, False)
A_REDELIVERED = Observation("a", 2, True)
ANSWERED, EXPIRED, INTERRUPTED = ({"outcome": o} for o in ("answered", "expired", "interrupted"))
FAILED = {"outcome": "handler_failed", "must_fail": True, "error_text": PRIVATE_TEXT}


@pytest.mark.parametrize(
    ("expected", "agent", "outcomes", "observations", "killed_pids"),
    [
        (None, "once", [ANSWERED, ANSWERED], [A, B], []),
        (None, "retry", [ANSWERED], [A, A_REDELIVERED], [1]),
        (None, "once", [INTERRUPTED], [A], [1]),
        (None, "once", [FAILED], [A], []),
        (None, "once", [EXPIRED | {"ttl": 1, "finished_by": 2}], [], []),
        ("reordered", "once", [ANSWERED, ANSWERED], [B, A], []),
        ("lost", "once", [{"outcome": "delivered"}], [], []),
        ("lost", "once", [{"outcome": "pruned"}], [A], []),
        ("repeated", "retry", [ANSWERED], [A, A_REDELIVERED], []),
        ("repeated", "once", [ANSWERED], [A, A_REDELIVERED], [1]),
        ("repeated", "inbox", [ANSWERED], [A, A], []),
        ("over concurrency", "serial", [ANSWERED], [A._replace(running_count=2)], []),
        ("wrong ttl", "once", [EXPIRED | {"ttl": 600, "finished_by": 4}], [], []),
        ("wrong ttl", "once", [ANSWERED | {"ttl": 3}], [A._replace(observed_at=60)], []),
        ("leaked", "once", [FAILED | {"is_from_guest": True}], [A], []),
        ("falsely reported", "once", [ANSWERED], [], []),
        ("falsely reported", "once", [ANSWERED | {"result": ["b", 0]}], [A], []),
        ("falsely reported", "once", [FAILED | {"must_fail": False}], [A], []),
        ("falsely reported", "once", [EXPIRED], [], []),
        ("falsely reported", "once", [EXPIRED | {"ttl": 1, "finished_by": 2}], [A], []),
        ("falsely reported", "once", [INTERRUPTED], [A], [2]),
        ("falsely reported", "once", [INTERRUPTED], [], []),
        ("falsely reported", "retry", [INTERRUPTED], [A], [1]),
    ],
)
def test_the_checker_names_each_violation(expected, agent, outcomes, observations, killed_pids):
    address = f"{agent}@lab"
    messages = {
        request_id: SentMessage("stream", index, address, **{"result": [request_id, 0]} | outcome)
        for index, (request_id, outcome) in enumerate(zip("ab", outcomes, strict=False))
    }
    violations = find_violations(messages, {address: observations}, {address: set(killed_pids)})
    assert [name for name, ids in violations.items() if ids] == ([expected] if expected else [])
