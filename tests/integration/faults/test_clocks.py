import pytest

from soak.outages import link_nodes, measure_resume
from tests.support.brokers import broker
from tests.support.machines import advance_time, shift_clock
from tests.support.nodes import wait_until
from tests.support.socket_client import SocketHandler
from tests.support.text_messages import send_text

pytestmark = pytest.mark.usefixtures("clocks")


@pytest.mark.parametrize("route", ["broker", "dialling"])
def test_delivery_resumes_within_five_seconds_after_a_suspend_of_one_day(nodes, tmp_path, route):
    with link_nodes(nodes, tmp_path, route) as (laptop, lab, network):
        assert measure_resume(0, laptop, lab, network) < 5


@pytest.mark.parametrize("skew", [600, -600])
def test_a_ttl_keeps_its_length_under_clock_skew(nodes, tmp_path, skew):
    laptop, lab = nodes("laptop"), nodes("lab")
    shift_clock(lab, skew)
    with broker(tmp_path) as server:
        lab.join_via_broker(laptop, server.url)
        assert laptop.call("send", to="lab", request_id="live", ttl=300)["state"] == "delivered"

        # The broker stores this request, so lab must apply its stored clock offset.
        lab.down()
        assert send_text(laptop, "lab", "", until="accepted", request_id="held", ttl=300)["ok"]
        laptop.down()
        mailbox = lab.agent()
        assert lab.call("inbox", peek=True)["messages"]
        laptop.call("wait", request_id="held", until="delivered", timeout=30)
        assert [message.request_id for message in mailbox.inbox()] == ["live", "held"]

        assert laptop.call("send", to="lab", request_id="unread", ttl=300)["state"] == "delivered"
        laptop.down()
        advance_time(lab, 200)
        assert [message.request_id for message in mailbox.inbox(peek=True)] == ["unread"]
        advance_time(lab, 301)
        assert mailbox.inbox() == []
        status = laptop.call("wait", request_id="unread", timeout=30)
        assert (status["state"], status["error"]["code"]) == ("expired", "expired")


def test_expiry_after_an_unconfirmed_lease_is_reported_as_interrupted(nodes):
    lab = nodes("lab")
    lab.call("send", to="lab", request_id="taken", ttl=30)
    assert lab.call("inbox")["leased"]  # The connection closes without a `confirm`.
    advance_time(lab, 31)
    status = lab.call("wait", request_id="taken", timeout=30)
    assert (status["state"], status["error"]["code"]) == ("expired", "interrupted")


@pytest.mark.parametrize("step_seconds", [3600, -3600])
@pytest.mark.parametrize("stepped_node", ["recipient", "sender"])
def test_a_clock_step_does_not_change_the_length_of_a_ttl(pair, stepped_node, step_seconds):
    laptop, lab = pair

    def send_requests(suffix):
        for sender in pair:
            for ttl in (600, 1.5):
                request_id = f"{sender.name}-{ttl}-{suffix}"
                send_text(sender, "lab", "", until="delivered", request_id=request_id, ttl=ttl)

    send_requests("before")
    shift_clock(lab if stepped_node == "recipient" else laptop, step_seconds)
    send_requests("after")
    for suffix in ("before", "after"):
        for sender in pair:
            status = sender.call("wait", request_id=f"{sender.name}-1.5-{suffix}", timeout=15)
            assert status["state"] == "expired"
    requests = [message.request_id for message in lab.agent().inbox() if message.kind == "request"]
    assert requests == ["laptop-600-before", "lab-600-before", "laptop-600-after", "lab-600-after"]


def test_a_clock_step_does_not_change_whether_doctor_reports_stuck_messages(pair):
    laptop, lab = pair

    def is_stuck(node):
        return any(c["name"] == "mail" and not c["ok"] for c in node.call("doctor")["checks"])

    with SocketHandler(lab, "busy") as handler:
        laptop.wait_for_agent("busy@lab")
        for _ in range(2):
            request_id = laptop.call("send", to="busy")["request_id"]
        handler.read_request()
        wait_until(lambda: "busy with" in str(laptop.call("status", request_id=request_id)))
        for node in pair:
            shift_clock(node, 3600)
            # After the clock's step, the peer counts as offline until its next frame.
            wait_until(lambda node=node: not is_stuck(node))
        for node in pair:
            shift_clock(node, -3600)
            advance_time(node, 90)
        for node in pair:
            wait_until(lambda node=node: is_stuck(node))


@pytest.mark.parametrize("step_seconds", [3600, -3600])
def test_a_clock_step_does_not_make_a_wait_for_input_count_towards_the_timeout(nodes, step_seconds):
    lab = nodes("lab")
    with SocketHandler(lab, "asker", timeout=100) as handler:
        lab.call("send", to="asker", request_id="job")
        handler.read_request()
        handler.begin_call("request_input", agent_name="asker", request_id="job", text="Continue?")
        question = lab.call("wait", request_id="job")["question"]
        advance_time(lab, 200)
        lab.call("reply", request_id=question["request_id"], result="yes")
        handler.read_result()
        shift_clock(lab, step_seconds)
        advance_time(lab, 270)
        lab.call("send", to="lab")  # Runs the timers that are due.
        assert handler.take_events("cancel") == []
        advance_time(lab, 305)
        lab.call("send", to="lab")
        assert handler.read_event("cancel")
