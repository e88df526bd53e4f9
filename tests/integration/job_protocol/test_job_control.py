"""Output, questions, timeouts, retries and deadlocks, through the socket."""

import psutil
import pytest

from conduit import ConduitError
from tests.support.machines import advance_time
from tests.support.nodes import wait_until


def identify(request):
    agent = request["to"].partition("@")[0]
    return {"agent_name": agent, "request_id": request["request_id"], "number": request["number"]}


def get_error_code(node, operation, **fields):
    with pytest.raises(ConduitError) as caught:
        node.call(operation, **fields)
    return caught.value.code


@pytest.fixture(params=["local", "remote"])
def route(request, nodes):
    """The sender's node and the handler's node."""
    if request.param == "remote":
        return request.getfixturevalue("pair")
    return (nodes("lab"),) * 2


def test_output_resumes_from_a_cursor_and_adds_up_to_the_result(route, connect):
    sender, lab = route
    worker, client = connect(lab, "writer"), connect(sender)
    sender.wait_for_agent("writer@lab")
    client.begin_call("send", to="writer", request_id="job", until="answered", stream=True)
    job = identify(worker.read_request())
    assert worker.call("output", text="Grü", offset=0, **job) == {"size": 4}
    first = client.read_event("output")
    assert worker.call("output", text="gap", offset=9, **job) == {"size": 4}
    large = "ße " + "é" * 200_000
    worker.call("output", text="Grü" + large, offset=0, **job)

    client = connect(sender)
    client.begin_call("wait", request_id="job", stream=True, cursor=first["cursor"])
    text = first["text"]
    while len(text) < len("Grü" + large):
        event = client.read_event("output")
        assert event["offset"] == len(text.encode())
        text += event["text"]
    worker.call("reply", result=text + "end", **job)
    assert client.read_result()["result"] == "Grü" + large + "end"
    assert [event["text"] for event in client.take_events("output")] == ["end"]


def test_rerun_restarts_different_output_and_a_failure_keeps_its_output(route, connect):
    sender, lab = route
    worker, client = connect(lab, "writer", max_attempts=2), connect(sender)
    sender.wait_for_agent("writer@lab")
    client.begin_call("send", to="writer", until="answered", stream=True)
    job, error = identify(worker.read_request()), {"code": "handler_failed", "message": "Busy."}
    worker.call("output", text="one", offset=0, **job)
    assert client.read_event("output")["text"] == "one"
    worker.call("reply", error=error, is_temporary=True, retry_after=0.05, **job)
    assert worker.read_request()["redelivered"]
    worker.call("output", text="second", offset=0, **job)
    worker.call("reply", error=error, is_temporary=True, **job)
    status = client.read_result()
    assert (status["state"], status["error"], status["attempt_count"]) == ("failed", error, 2)
    assert [(e["offset"], e["text"]) for e in client.take_events("output")] == [(0, "second")]


def test_backoff_keeps_the_order_of_a_handler_with_one_slot(nodes, connect):
    lab = nodes("lab")
    worker = connect(lab, "db", max_attempts=3)
    for request_id in ("migrate", "delete"):
        lab.call("send", to="db", request_id=request_id)
    error = {"code": "handler_failed", "message": "Locked."}
    job = identify(worker.read_request())
    status = worker.call("reply", error=error, is_temporary=True, retry_after=0.3, **job)
    assert (status["state"], status["error"]["code"]) == ("read", "retry_later")
    assert [request["request_id"] for request in worker.answer_requests(2)] == ["migrate", "delete"]

    assert lab.call("retry", request_id="delete", new_id="again")["state"] == "delivered"
    assert worker.read_request()["request_id"] == "again"
    assert get_error_code(lab, "retry", request_id="again") == "not_finished"


def test_guest_answers_a_question_across_restarts(nodes, connect):
    lab, guest = nodes("lab"), nodes("guest")
    worker, asker = connect(lab, "deploy"), connect(lab)
    guest.call("join", code=lab.call("invite", listen="127.0.0.1:0", agents=["deploy"])["code"])
    guest.wait_for_agent("deploy@lab")
    guest.call("send", to="deploy", request_id="job")
    job = identify(worker.read_request())
    asker.begin_call("request_input", text="Region?", choices=["eu", "us"], question_id="q", **job)
    status = guest.call("wait", request_id="job")
    assert (status["ok"], status["state"], status["error"]["code"]) == (
        False,
        "read",
        "input_required",
    )
    guest.kill()
    question = guest.call("wait", request_id="job")["question"]
    assert (question["request_id"], question["text"], question["choices"]) == (
        "q",
        "Region?",
        ["eu", "us"],
    )
    assert guest.call("inbox", peek=True)["messages"][0]["question"] == question
    assert get_error_code(guest, "reply", request_id="q", result="asia") == "invalid_params"
    guest.call("reply", request_id="q", result=" EU\n")
    assert asker.read_result()["result"] == "eu"
    assert guest.call("status", request_id="job")["error"] is None
    worker.call("reply", result="done", **job)
    assert guest.call("wait", request_id="job")["result"] == "done"


def test_cancel_ends_open_questions_approvals_and_awaited_children(route, connect):
    sender, lab = route
    worker, calling_handler = connect(lab, "deploy"), connect(sender, "caller")
    sender.call("register", name="owner")
    lab.wait_for_agent(f"owner@{sender.name}")
    sender.wait_for_agent("deploy@lab")
    sender.call("send", agent_name="caller", to="deploy", request_id="job")
    job = identify(worker.read_request())
    asking = {"text": "Drop the tables?", "timeout": 0, **job}
    assert get_error_code(lab, "request_input", approver="caller", **asking) == "not_allowed"
    worker.call("request_input", question_id="approval", approver="owner", **asking)
    worker.call("request_input", question_id="question", **asking)
    child = {"agent_name": "deploy", "parent": "job", "to": "owner", "timeout": 0}
    worker.call("send", request_id="awaited", until="answered", **child)
    worker.call("send", request_id="detached", **child)
    assert sender.call("wait", request_id="job")["question"]["request_id"] == "question"
    wait_until(lambda: len(sender.call("inbox", agent_name="owner", peek=True)["messages"]) == 3)
    for agent_name in ("", "caller"):
        code = get_error_code(
            sender, "reply", agent_name=agent_name, request_id="approval", result="yes"
        )
        assert code == "unknown_message"
    assert calling_handler.take_requests() == []

    sender.call("cancel", request_id="job", timeout=0)
    code = get_error_code(sender, "reply", agent_name="caller", request_id="question", result="yes")
    assert code == "already_finished"
    for request_id in ("approval", "awaited"):
        wait_until(lambda: sender.call("status", request_id=request_id)["state"] == "cancelled")  # noqa: B023
    assert sender.call("status", request_id="detached")["state"] == "delivered"


def test_timeout_excludes_the_wait_for_input_and_the_owner_can_cancel(clocks, pair, connect):
    laptop, lab = pair
    worker = connect(lab, "slow", timeout=600)
    laptop.wait_for_agent("slow@lab")
    laptop.call("send", to="slow", request_id="timed")
    job, stopped = identify(worker.read_request()), {"code": "cancelled", "message": "Stopped."}
    worker.call("request_input", text="?", question_id="q", timeout=0, **job)
    assert laptop.call("wait", request_id="timed")["question"]["request_id"] == "q"
    for node in pair:  # Both machines sleep for 8 hours.
        advance_time(node, 8 * 3600)
    lab.call("send", to="lab")  # Runs the timers that are due.
    assert worker.take_events("cancel") == []
    assert lab.call("handlers")[0]["running"][0]["request_id"] == "timed"
    laptop.call("reply", request_id="q", result="go")
    assert lab.call("wait", request_id="q")["result"] == "go"
    for node in pair:
        advance_time(node, 8 * 3600 + 601)
    lab.call("send", to="lab")
    assert worker.read_event("cancel") == {"number": job["number"]}
    worker.call("reply", error=stopped, **job)
    status = laptop.call("wait", request_id="timed")
    assert (status["state"], status["error"]["code"]) == ("failed", "handler_timeout")

    laptop.call("send", to="slow", request_id="unwanted", agent_name="scout")
    job = identify(worker.read_request())
    lab.call("cancel", request_id="unwanted", timeout=0)
    worker.read_event("cancel")
    worker.call("reply", error=stopped, **job)
    (outcome,) = laptop.call("inbox", agent_name="scout", timeout=30)["messages"]
    assert (outcome["state"], outcome["error"]["message"]) == (
        "cancelled",
        "Cancelled by the owner of slow@lab.",
    )


def test_one_of_two_chains_that_wait_for_each_other_fails(pair, connect):
    laptop, lab = pair
    handlers = {"left": connect(laptop, "left"), "right": connect(lab, "right")}
    laptop.wait_for_agent("right@lab")
    lab.wait_for_agent("left@laptop")
    jobs = {}
    for node, name in ((laptop, "left"), (lab, "right")):
        node.call("send", to=name, request_id=name)
        jobs[name] = handlers[name].read_request()
    for node, name, other in ((laptop, "left", "right"), (lab, "right", "left")):
        fields = {"agent_name": name, "parent": name, "request_id": f"to-{other}"}
        connect(node).begin_call("send", to=other, until="answered", **fields)

    def list_failed():
        return [entry for entry in laptop.call("log") if entry["state"] == "failed"]

    (failed,) = wait_until(list_failed)
    assert failed["error"]["code"] == "deadlock"
    assert all(address in failed["error"]["message"] for address in ("left@laptop", "right@lab"))
    assert failed["history"][-1]["ts"] - failed["history"][0]["ts"] < 10
    unblocked = failed["from"].partition("@")[0]
    handlers[unblocked].reply(jobs[unblocked])
    assert handlers[unblocked].read_request()["request_id"] == f"to-{unblocked}"


def test_stalled_stream_readers_do_not_grow_the_node(route, connect):
    sender, receiver = route
    worker, process = connect(receiver, "writer"), psutil.Process(sender.pid)
    sender.wait_for_agent("writer@lab")
    output, readers, sizes = 'é\n"' * 400_000, [], []
    for index in range(16):
        readers.append(reader := connect(sender))
        reader.begin_call(
            "send", to="writer", request_id=f"j{index}", until="answered", stream=True
        )
        request = worker.read_request()
        if index % 2:  # The others stall in the response, with no output event before it.
            worker.call("output", text=output[:3], offset=0, **identify(request))
            assert reader.read_event("output")["text"] == output[:3]
        worker.call("reply", result=output, brief=True, **identify(request))
        sender.call("wait", request_id=f"j{index}", brief=True)
        sizes.append(process.memory_info().rss)
    assert min(sizes[-4:]) - max(sizes[:4]) < 16_000_000  # The results between them are 36 MB.
    assert readers[-1].read_event("output")["text"] == output[3:]
    assert all(reader.read_result()["result"] == output for reader in readers[-2:])
