"""Reusable invitations, the role of a worker, and the rights of guests."""

import pytest

from tests.support.nodes import wait_until


def get_roles(node):
    return {row["name"]: row.get("team_role", row["role"]) for row in node.call("nodes")}


def test_reusable_invitation_admits_workers_until_it_is_revoked(nodes):
    laptop, first, second, late = map(nodes, ("laptop", "first", "second", "late"))
    assert "full rights" in laptop.run("invite", "--listen", "127.0.0.1:0").stderr
    invitation = laptop.json("invite", "--uses", "3", "--expires", "3600")
    assert "as a worker" in first.run("join", invitation["code"]).stdout
    second.call("join", code=invitation["code"])
    roles = {"laptop": "member", "first": "worker", "second": "worker"}
    wait_until(lambda: all(get_roles(node) == roles for node in (laptop, first, second)))
    first.wait_for_agent("second@second")
    assert first.call("send", to="second")["ok"]
    for args in (("invite",), ("remove", "second"), ("config", "broker", "mqtt://127.0.0.1:1")):
        error = first.run_expecting_error(*args)
        assert (error["code"], "laptop" in error["message"]) == ("not_allowed", True)

    assert f"--revoke {invitation['id']}" in laptop.run("remove", "second").stdout
    wait_until(lambda: "second" not in get_roles(first))
    assert "was removed" in wait_until(lambda: second.call("node")["removal"])
    assert laptop.json("invite", "--revoke", invitation["id"])["used_by"] == ["first", "second"]
    assert late.run_expecting_error("join", invitation["code"])["code"] == "revoked_code"
    assert [row["state"] for row in laptop.json("invite", "--list")] == ["open", "revoked"]

    first.call("join", code=laptop.call("invite")["code"])
    assert get_roles(first)["first"] == get_roles(laptop)["first"] == "member"
    second.call("join", code=laptop.call("invite")["code"], name="renamed")
    assert (second.call("node")["removal"], "renamed" in get_roles(laptop)) == (None, True)


def test_members_list_guests_and_a_guests_access_expires(pair, nodes):
    (laptop, lab), guest, other = pair, nodes("guest"), nodes("other")
    other.call("join", code=laptop.call("invite", agents=["laptop"], access_duration=3600)["code"])
    assert other.call("send", to="laptop", request_id="unanswered")["ok"]
    (listed,) = wait_until(lambda: lab.call("guests"))
    assert (listed["name"], listed["host"], listed["agents"]) == ("other", "laptop", ["laptop"])
    assert listed["expires"]
    laptop.call("remove", node="other")
    notice = wait_until(lambda: other.call("node")["removal"])
    assert notice == "This node was removed as a guest of laptop."
    assert notice in other.call("status", request_id="unanswered")["error"]["message"]

    code = laptop.call("invite", agents=["laptop"], access_duration=2, uses=2)["code"]
    guest.call("join", code=code)
    notice = wait_until(lambda: guest.call("node")["removal"])
    assert notice == "This node's access as a guest of laptop has expired."
    wait_until(lambda: not lab.call("guests"))
    assert guest.run_expecting_error("join", code)["code"] == "used_code"


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (("--expires", "0"), "minimum of 1 second"),
        (("--guest", "--agent", "lab", "--access-duration", "0"), "minimum of 1 second"),
        (("--uses", "10001"), "--uses is at most 10,000"),
    ],
)
def test_invite_names_the_limit_of_an_option(nodes, args, expected):
    assert expected in nodes("lab").run("invite", *args, expect=2).stderr
