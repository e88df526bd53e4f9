"""`conduit config broker`, and the credentials and CA of a team's broker."""

import pytest

from tests.support.brokers import broker
from tests.support.nodes import wait_until
from tests.support.text_messages import wait_for_status

pytestmark = pytest.mark.needs("mosquitto")


def list_brokers(node):
    return [link["address"] for link in node.call("node")["links"]]


def test_team_and_guests_move_with_an_offline_member_and_its_queued_message(nodes, tmp_path):
    laptop, lab, spare, guest = everyone = list(map(nodes, ("laptop", "lab", "spare", "guest")))
    with broker(tmp_path) as old, broker(tmp_path, tls=True, users={"me": "hunter2"}) as new:
        for node in (laptop, lab, spare):
            node.call("config", key="direct_paths", value=False)
        lab.join(laptop, broker=old.url)
        spare.join(laptop, broker=old.url)
        guest.call("join", code=lab.call("invite", agents=["lab"])["code"])
        spare.down()
        laptop.call("send", to="spare", request_id="queued", until="accepted", timeout=30)

        new_url, new_label = new.url.replace("//", "//me:hunter2@"), new.url.partition("?")[0]
        assert (
            laptop.run("config", "broker", "-", input=new_url).stdout == f"broker = {new_label}\n"
        )
        wait_until(lambda: list_brokers(guest) == [new_label])
        assert list_brokers(laptop) == [old.url, new_label]
        assert "spare" in next(
            check["detail"]
            for check in laptop.call("doctor")["checks"]
            if check["name"] == "broker move"
        )
        assert laptop.call("invite")["route"] == new_label

        new.ca_file.unlink()
        spare.run("up")
        wait_until(lambda: all(list_brokers(node) == [new_label] for node in everyone))
        old.kill()
        assert wait_for_status(laptop, "queued", until="delivered")["state"] == "delivered"
        for sender, recipient in [(guest, "lab"), (spare, "laptop")]:
            assert sender.call("send", to=recipient, timeout=30)["state"] == "delivered"
        assert "hunter2" not in spare.run("config").stdout + spare.log


def test_refused_password_changes_nothing_and_is_not_stored(nodes, tmp_path):
    laptop = nodes("laptop")
    with broker(tmp_path, users={"me": "correct"}) as server:
        url = server.url.replace("//", "//me:mistyped-secret@")
        for command in (
            ["invite", "--broker"],
            ["config", "broker"],
            ["connect", "--open", "--broker"],
        ):
            assert laptop.run_expecting_error(*command, url)["code"] == "broker_refused"
    assert list_brokers(laptop) == []
    laptop.kill()  # The write-ahead log then still has every write.
    for path in filter(lambda path: path.is_file(), laptop.home.rglob("*")):
        assert b"mistyped-secret" not in path.read_bytes(), path


def test_invitation_carries_the_private_ca(nodes, tmp_path):
    laptop, lab = nodes("laptop"), nodes("lab")
    with broker(tmp_path, tls=True) as server:
        code = laptop.call("invite", broker=server.url)["code"]
        server.ca_file.unlink()
        assert lab.call("join", code=code)["joined"] == "laptop"


def test_config_lists_reads_and_validates_settings(nodes):
    laptop = nodes("laptop")
    assert laptop.json("config").items() >= {"broker": "", "direct_paths": True}.items()
    laptop.run("config", "Direct-Paths", " False ")
    laptop.down()
    assert laptop.run("config", "direct_paths").stdout == "false\n"
    assert "'broker'" in laptop.run_expecting_error("config", "brokr")["message"]
    for key, expected_hint in [
        ("direct_paths", "Use true or false."),
        ("chain_limit", "Use an integer from 1 to 1000000000."),
        ("retention_days", "Use a number from 0 to 36500."),
    ]:
        error = laptop.run_expecting_error("config", key, "maybe")
        assert (error["code"], error["hint"]) == ("usage", expected_hint)
    assert laptop.run_expecting_error("config", "broker", "lab:1883")["code"] == "invalid_broker"
