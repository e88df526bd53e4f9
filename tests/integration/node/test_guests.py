"""What a guest can reach, learn and consume, and how its host revokes that."""

import os
import re
import uuid

import pytest

from conduit import ConduitError
from tests.support.nodes import TIMEOUT_SECONDS, wait_until
from tests.support.socket_client import SocketClient, SocketHandler


@pytest.fixture(scope="module")
def visitor(shared_nodes):
    return shared_nodes("visitor")


def join_as_guest(guest, host, *agents):
    guest.call("join", code=host.call("invite", listen="127.0.0.1:0", agents=agents)["code"])
    wait_until(lambda: list_visible_agents(guest, host) == set(agents))


def list_visible_agents(guest, host):
    return {card["name"] for card in guest.call("agents") if card["node"] == host.name}


def queue_requests(node, to, count, agent_names=("",)):
    """Deliver `count` requests to `to`, from each of `agent_names` in turn. Return the last one."""
    requests = [
        {"to": to, "agent_name": agent_names[index % len(agent_names)], "timeout": TIMEOUT_SECONDS}
        for index in range(count)
    ]
    with SocketClient(node) as client:
        statuses = client.call_many("send", requests)
    assert all(status["ok"] for status in statuses)
    return statuses[-1]


def queue_sparse_file(node, to, size):
    """Queue a request with an attachment of `size` bytes, without hashing it."""
    directory = node.home / "files" / uuid.uuid4().hex
    directory.mkdir()
    with (directory / "sparse").open("wb") as file:
        file.truncate(size)
    files = [{"name": "sparse", "size": size, "sha256": "0" * 64}]
    return node.call("send", to=to, bundle={"folder": directory.name, "files": files}, timeout=0)


@pytest.mark.parametrize("owner", ["teammate", "own_node"])
def test_a_bare_name_shared_with_an_outside_agent_is_ambiguous(shared_pair, shared_nodes, owner):
    laptop, lab = shared_pair
    name, team_node = f"reviewer-{owner}", laptop if owner == "teammate" else lab
    team_node.call("inbox", agent_name=name)  # First use creates the agent.
    non_member = shared_nodes(f"outside-{owner}")
    non_member.call("register", name=name)
    join_as_guest(lab, non_member, name)
    lab.wait_for_agent(f"{name}@{team_node.name}")

    with pytest.raises(ConduitError) as refusal:
        lab.call("send", to=name)
    assert refusal.value.code == "ambiguous_agent"
    assert non_member.call("log") == []
    assert lab.call("send", to=f"{name}@{non_member.name}")["ok"]


def test_an_invitation_to_an_agent_elsewhere_is_refused_with_a_forwarding_command(
    shared_pair, shared_nodes
):
    laptop, lab = shared_pair
    lab.serve("upper", "--", "tr", "a-z", "A-Z")
    laptop.wait_for_agent("upper@lab")
    with pytest.raises(ConduitError, match="only this node's own agents") as refusal:
        laptop.call("invite", listen="127.0.0.1:0", agents=["upper@lab"])
    laptop.run(*refusal.value.hint.partition(": conduit ")[2].split())
    guest = shared_nodes("proxy-guest")
    join_as_guest(guest, laptop, "upper-proxy")
    assert guest.agent().ask("upper-proxy", "hi") == "HI"


def test_a_guest_learns_nothing_from_a_handler_error(shared_pair, visitor):
    laptop, lab = shared_pair
    laptop.call("register", name="payroll")
    laptop.serve("front", "--", "sh", "-c", "pwd >&2; conduit send --to payrol hello")
    join_as_guest(visitor, laptop, "front")
    lab.wait_for_agent("front@laptop")

    status = visitor.call("send", to="front", until="answered")
    assert status["error"]["code"] == "handler_failed"
    assert not re.search(rf"payrol|@lab\b|{re.escape(os.getcwd())}", str(visitor.call("log")))
    assert "payroll" in laptop.call("status", request_id=status["request_id"])["error"]["message"]
    assert "payroll" in lab.call("send", to="front", until="answered")["error"]["message"]


@pytest.mark.parametrize("removed_first", [False, True])
def test_joining_again_gives_a_guest_exactly_the_new_agents(shared_pair, visitor, removed_first):
    laptop, _ = shared_pair
    for name in ("old", "new", "newer"):
        laptop.call("register", name=name)
    join_as_guest(visitor, laptop, "old")
    if removed_first:
        laptop.call("remove", node="visitor")
    join_as_guest(visitor, laptop, "new", "newer")

    for node in (laptop, visitor):
        node.kill()
    laptop.call("node")
    assert visitor.call("send", to="new", timeout=TIMEOUT_SECONDS)["ok"]
    assert list_visible_agents(visitor, laptop) == {"new", "newer"}
    with pytest.raises(ConduitError) as refusal:
        visitor.call("send", to="old")
    assert refusal.value.code == "unknown_agent"


def test_removing_a_guest_fails_its_requests_and_deletes_its_partial_files(shared_pair, visitor):
    laptop, _ = shared_pair
    with SocketHandler(laptop, "builder") as handler:
        join_as_guest(visitor, laptop, "builder")
        last_id = queue_requests(visitor, "builder", 3000)["request_id"]
        running = handler.read_request()
        queue_sparse_file(visitor, "builder", 900_000_000)
        wait_until(lambda: list(laptop.home.rglob("sparse")))
        visitor.kill()

        assert laptop.call("remove", node="visitor")["expelled"] == ["visitor"]
        assert handler.read_event("cancel")["number"] == running["number"]
        wait_until(lambda: laptop.call("agents", name="builder")["unread"] == 0)
        assert laptop.call("status", request_id=last_id)["state"] == "failed"
        assert handler.take_requests() == []
        wait_until(lambda: not list(laptop.home.rglob("sparse")))
    wait_until(lambda: visitor.call("status", request_id=last_id)["state"] == "failed")


def test_a_budget_covers_all_agents_of_a_guest_and_survives_a_restart(shared_pair, visitor):
    laptop, lab = shared_pair

    def assert_held(sender, agent_name):
        identity = {"agent_name": agent_name, "request_id": uuid.uuid4().hex}
        sender.call("send", to="model", timeout=TIMEOUT_SECONDS, **identity)
        status = wait_until(
            lambda: (
                (status := sender.call("status", **identity))
                and (status["error"] or status["state"] != "delivered")
                and status
            )
        )
        assert (status["state"], (status["error"] or {}).get("code")) == (
            "delivered",
            "turn_budget",
        )

    with SocketHandler(laptop, "model", budget=2) as handler:
        join_as_guest(visitor, laptop, "model")
        lab.wait_for_agent("model@laptop")
        queue_requests(visitor, "model", 2, agent_names=("first", "second"))
        queue_requests(lab, "model", 2, agent_names=("member",))
        handler.answer_requests(4)
        assert_held(visitor, "third")
    laptop.kill()
    with SocketHandler(laptop, "model", budget=2) as handler:
        assert visitor.call("send", to="model", agent_name="first", timeout=TIMEOUT_SECONDS)["ok"]
        assert_held(lab, "member")
        lab.call("send", to="model", agent_name="other-member")
        assert handler.read_request()["from"] == "other-member@lab"


def test_a_guest_backlog_does_not_starve_other_senders(shared_pair, visitor):
    laptop, lab = shared_pair
    with SocketHandler(laptop, "popular") as handler:
        join_as_guest(visitor, laptop, "popular")
        lab.wait_for_agent("popular@laptop")
        queue_requests(
            visitor, "popular", 40, agent_names=[f"alias-{index}" for index in range(10)]
        )
        queue_requests(lab, "popular", 1)
        senders = [request["from"] for request in handler.answer_requests(41)]
    assert senders.index("lab@lab") <= 2


@pytest.mark.parametrize("content", ["params", "attachment"])
def test_a_guest_cannot_exceed_its_disk_quota(shared_pair, shared_nodes, content):
    laptop, lab = shared_pair
    guest, name = shared_nodes(f"guest-{content}"), f"archive-{content}"
    laptop.call("register", name=name)
    join_as_guest(guest, laptop, name)
    lab.wait_for_agent(f"{name}@laptop")
    laptop.call("config", key="guest_quota_bytes", value=100_000)
    try:
        assert guest.call("send", to=name, params="x" * 60_000, agent_name="first")["ok"]
        if content == "params":
            laptop.kill()
            laptop.call("node")
            excess = guest.call("send", to=name, params="x" * 60_000, timeout=0)
        else:
            excess = queue_sparse_file(guest, name, 60_000)
        error = wait_until(lambda: guest.call("status", request_id=excess["request_id"])["error"])
        assert "quota" in error["message"]
        assert lab.call("send", to=name, params="x" * 200_000, timeout=TIMEOUT_SECONDS)["ok"]
        senders = [message.sender for message in laptop.agent(name).inbox(peek=True)]
        assert senders == [f"first@{guest.name}", "lab@lab"]
        assert not list(laptop.home.rglob("sparse"))
    finally:
        laptop.call("config", key="guest_quota_bytes", value=2**30)
