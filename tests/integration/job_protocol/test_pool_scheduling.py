"""Pools, through the socket, with handlers that the test drives."""

import pytest

from conduit import ConduitError
from tests.support.machines import advance_time
from tests.support.nodes import wait_until
from tests.support.text_messages import wait_for_status


def send_jobs(client, count, pool="any:review", prefix="job"):
    requests = [{"to": pool, "request_id": f"{prefix}{i}", "params": i} for i in range(count)]
    return client.call_many("send", requests)


def test_jobs_stay_queued_until_a_worker_is_free(pair, connect):
    laptop, lab = pair
    slow = connect(lab, "slow", capabilities=["review"])
    laptop.wait_for_agent("slow@lab")
    client = connect(laptop)
    assert all(status["ok"] for status in send_jobs(client, 6))
    first = slow.read_request()
    waiting = client.call("status", request_id="job1")
    assert (waiting["state"], waiting["to"], waiting["pool"]) == (
        "queued",
        "any:review",
        "any:review",
    )
    assert "waits for a free worker" in waiting["reason"]

    fast = connect(laptop, "review")
    assert [request["request_id"] for request in fast.answer_requests(5)] == [
        f"job{index}" for index in range(1, 6)
    ]
    assert slow.take_requests() == []
    slow.reply(first, "slow")
    statuses = [client.call("wait", request_id=f"job{index}") for index in (0, 5)]
    assert [(s["to"], s["result"]) for s in statuses] == [
        ("slow@lab", "slow"),
        ("review@laptop", 5),
    ]
    assert client.call("send", to="ANY:review", request_id="job5", params=5)["result"] == 5


def test_contract_is_checked_first_and_selects_the_worker(nodes, connect):
    lab = nodes("lab")
    handlers = {
        kind: connect(lab, kind, capabilities=["add"], methods={"add": {"params": {"type": kind}}})
        for kind in ("integer", "string")
    }
    for fields, code in [
        ({"to": "any:ad"}, "unknown_agent"),
        ({"to": "any:add@lab"}, "invalid_name"),
        ({"to": "any:add", "method": "sum"}, "unknown_method"),
        ({"to": "any:add", "method": "add", "params": []}, "invalid_params"),
    ]:
        with pytest.raises(ConduitError) as caught:
            lab.call("send", **fields)
        assert caught.value.code == code
    for params in (1, 2, "a"):
        lab.call("send", to="any:add", method="add", params=params)
    assert handlers["string"].read_request()["params"] == "a"
    assert [request["params"] for request in handlers["integer"].answer_requests(2)] == [1, 2]


def test_backlog_survives_a_restart_and_can_be_cancelled_or_expire(pair, connect):
    laptop, lab = pair
    connect(lab, "review").close()
    laptop.wait_for_agent("review@lab", online=False)
    send_jobs(connect(laptop), 3)
    laptop.call("send", to="any:review", request_id="short", ttl=0.2)
    assert (
        laptop.call("status", request_id="job0")["reason"] == "No worker of any:review is online."
    )
    assert laptop.call("cancel", request_id="job1")["ok"]
    assert laptop.call("wait", request_id="short")["state"] == "expired"
    laptop.kill()
    laptop.call("node")
    worker = connect(lab, "review")
    first = worker.read_request()
    laptop.call("wait", request_id="job0", until="read")
    laptop.kill()
    laptop.wait_for_agent("review@lab")
    assert laptop.call("status", request_id="job2")["to"] == "any:review"
    worker.reply(first)
    assert [first["params"], worker.read_request()["params"]] == [0, 2]


def test_two_senders_with_backlogs_both_progress(pair, connect):
    laptop, lab = pair
    worker = connect(lab, "review")
    laptop.wait_for_agent("review@lab")
    send_jobs(connect(lab), 2000, prefix="local")
    wait_until(lambda: laptop.call("agents", name="review")["activity"] == "working")
    send_jobs(connect(laptop), 5, prefix="remote")
    senders = []
    while senders.count("laptop@laptop") < 5:
        request = worker.read_request()
        senders.append(request["from"])
        # The test paces the worker by a round trip through the other node.
        lab.call("send", to="laptop", until="delivered")
        worker.reply(request)
    assert len(senders) < 1000
    assert len(senders) - senders.index("laptop@laptop") < 100


def test_unread_job_moves_after_a_confirmed_withdrawal(pair, connect):
    laptop, lab = pair
    stopped = connect(lab, "review", acknowledges=True)
    laptop.wait_for_agent("review@lab")
    laptop.call("send", to="any:review", request_id="job", until="delivered")
    stopped.read_request()
    stopped.close()
    other = connect(lab, "other", capabilities=["review"])
    assert other.answer_requests(1)[0]["request_id"] == "job"
    status = laptop.call("wait", request_id="job")
    assert (status["ok"], status["to"]) == (True, "other@lab")
    assert sorted(entry["state"] for entry in lab.call("log")) == ["answered", "cancelled"]
    assert connect(lab, "review").take_requests() == []


def test_only_a_retry_safe_job_moves_from_an_offline_node(pair, connect):
    laptop, lab = pair
    for name in ("safe", "unsafe"):
        connect(lab, name, retry_safe=name == "safe")
        laptop.wait_for_agent(f"{name}@lab")
        laptop.call("send", to=f"any:{name}", request_id=name, until="read")
    lab.down()
    spare = connect(laptop, "spare", capabilities=["safe", "unsafe"], concurrency=2)
    assert spare.answer_requests(1)[0]["request_id"] == "safe"
    assert laptop.call("wait", request_id="safe")["to"] == "spare@laptop"
    status = laptop.call("status", request_id="unsafe")
    assert (status["to"], "not retry-safe" in status["reason"]) == ("unsafe@lab", True)
    wait_until(lambda: lab.call("status", request_id="safe")["state"] == "cancelled")
    assert spare.take_requests() == []


def test_handler_can_wait_for_its_own_pool(nodes, connect):
    lab = nodes("lab")
    worker, child = connect(lab, "split"), connect(lab)
    lab.call("send", to="any:split", request_id="parent")
    parent = worker.read_request()
    fields = {"agent_name": "split", "parent": "parent", "to": "any:split", "until": "answered"}
    child.begin_call("send", params="child", **fields)
    worker.answer_requests(1)
    assert child.read_result()["result"] == "child"
    worker.reply(parent)


def test_delayed_message_survives_a_restart_and_keeps_its_ttl(clocks, pair):
    laptop, lab = pair

    def list_unread(node):
        messages = node.call("inbox", peek=True)["messages"]
        return [message["request_id"] for message in messages if message["kind"] == "request"]

    def advance_both(seconds):
        for node in pair:
            node.down()
            advance_time(node, seconds)
        for node in pair:
            node.run("up")

    for request_id, to in (("remote", "lab"), ("local", "laptop"), ("cancelled", "lab")):
        status = laptop.call("send", to=to, request_id=request_id, delay=600, ttl=400)
        assert (status["ok"], status["state"]) == (True, "queued")
    laptop.call("send", to="lab", request_id="immediate", until="delivered", timeout=30)
    assert laptop.call("cancel", request_id="cancelled")["ok"]
    assert (list_unread(laptop), list_unread(lab)) == ([], ["immediate"])
    laptop.kill()
    advance_both(700)
    for request_id in ("remote", "local"):
        assert wait_for_status(laptop, request_id, until="delivered")["ok"]
    assert (list_unread(laptop), list_unread(lab)) == (["local"], ["immediate", "remote"])
    advance_both(1001)
    for request_id in ("remote", "local"):
        assert laptop.call("wait", request_id=request_id)["state"] == "expired"


def test_job_for_a_pool_with_no_worker_yet_waits_and_says_so(pair, connect):
    laptop, lab = pair
    ask = laptop.spawn("ask", "--to", "any:review", "--id", "early", "go")
    assert ask.stderr.readline().endswith("No worker of any:review is online.\n")
    assert (
        "No worker of any:review is online." in laptop.run("send", "--to", "any:review", "x").stdout
    )
    worker = connect(lab, "late", capabilities=["review"])
    worker.reply(worker.read_request(), "done")
    assert (ask.communicate(), ask.returncode) == (("done\n", ""), 0)
    error = laptop.run_expecting_error("send", "--to", "any:reveiw", "x")
    assert (error["code"], "Did you mean any:review?" in error["message"]) == (
        "unknown_agent",
        True,
    )
    assert laptop.call("send", to="any:review-2", text="x")["state"] == "queued"
    assert laptop.run_expecting_error("send", "--to", "any:new", "--method", "a b\x01")


def test_contract_of_a_late_worker_is_checked_and_invalid_jobs_block_no_other(nodes, connect):
    lab = nodes("lab")
    calls = [("add", "text")] * 40 + [("add", 1), ("other", 2)]
    jobs = connect(lab).call_many(
        "send", [{"to": "any:calc", "method": method, "params": value} for method, value in calls]
    )
    worker = connect(lab, "calc", methods={"add": {"params": {"type": "integer"}}})
    assert worker.answer_requests(1)[0]["params"] == 1
    statuses = [lab.call("status", request_id=job["request_id"]) for job in jobs]
    assert {status["error"]["code"] for status in statuses[:40]} == {"invalid_params"}
    assert "that takes its method and sender is online" in statuses[-1]["reason"]
    assert connect(lab, "calc", methods={"other": {}}).read_request()["params"] == 2


def test_pool_named_after_an_agent_outside_the_team_is_refused(nodes, connect):
    lab, guest = nodes("lab"), nodes("guest")
    connect(lab, "review")
    guest.call("join", code=lab.call("invite", listen="127.0.0.1:0", agents=["review"])["code"])
    guest.wait_for_agent("review@lab")
    assert "review@lab" in guest.run_expecting_error("send", "--to", "any:review", "x")["hint"]
