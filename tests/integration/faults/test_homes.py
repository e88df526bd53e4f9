"""Homes that are restored, cloned and wiped."""

import shutil

from soak.outages import link_nodes, measure_clone_detection
from tests.support.brokers import broker
from tests.support.machines import DAY, copy_home, shift_clock
from tests.support.nodes import wait_until


def collect_texts(node):
    with node.agent() as agent:
        return [message.text for message in agent.inbox() if message.kind == "request"]


def deliver_text(sender, to, text):
    status = sender.call("send", to=to, params={"text": text}, timeout=30)
    assert status["state"] == "delivered", status
    return status


def test_new_messages_are_not_treated_as_duplicates_after_a_restore(clocks, nodes, tmp_path):
    laptop, lab = nodes("laptop"), nodes("lab")
    for node in (laptop, lab):
        shift_clock(node, -7 * DAY)
    lab.join(laptop)
    deliver_text(laptop, "lab", "unread in the backup")
    laptop.down()
    lab.call("send", to="laptop", params={"text": "unsent in the backup"}, until="queued")
    copy_home(lab.home, tmp_path / "backup")

    lab.call("register", name="forgotten")
    laptop.wait_for_agent("forgotten@lab")
    before = deliver_text(lab, "laptop", "since the backup")
    assert collect_texts(laptop) == ["unsent in the backup", "since the backup"]
    assert collect_texts(lab) == ["unread in the backup"]

    lab.down()
    copy_home(tmp_path / "backup", lab.home)
    for node in (laptop, lab):
        shift_clock(node, 0)
    after = deliver_text(lab, "laptop", "new")
    assert after["number"] == before["number"]
    deliver_text(laptop, "lab", "also new")
    assert collect_texts(laptop) == ["new"]
    assert collect_texts(lab) == ["unread in the backup", "also new"]  # The repeat is documented.
    wait_until(lambda: "forgotten" not in [card["name"] for card in laptop.call("agents")])


def test_a_cloned_home_is_detected_and_named(nodes, tmp_path):
    with link_nodes(nodes, tmp_path, "broker") as (laptop, lab, _):
        duplicate = nodes("laptop", "twin")
        measure_clone_detection(laptop, duplicate, lab)
        assert "laptop cloned" in " ".join(lab.run("nodes").stdout.split())
        status = lab.call("send", to="laptop", params={"text": "once"}, timeout=1)
        assert status["error"]["code"] == "cloned"
        assert collect_texts(laptop) + collect_texts(duplicate) == []


def test_a_wiped_machine_rejoins_under_its_old_name(nodes, tmp_path):
    laptop, lab, desk = nodes("laptop"), nodes("lab"), nodes("desk")
    with broker(tmp_path) as server:
        lab.join_via_broker(laptop, server.url)
        desk.join_via_broker(laptop, server.url)
        assert lab.call("send", to="laptop", request_id="first", params={"text": "old"})["ok"]
        assert collect_texts(laptop) == ["old"]
        lab.down()
        shutil.rmtree(lab.home)
        pending_id = laptop.call("send", to="lab", until="queued")["request_id"]

        refusal = lab.run_expecting_error("join", laptop.call("invite")["code"])
        assert refusal["code"] == "name_taken"
        assert "first remove that node" in refusal["message"]
        laptop.call("remove", node="lab")
        assert laptop.call("status", request_id=pending_id)["state"] == "failed"
        lab.join_via_broker(laptop, server.url)

        assert lab.call("send", to="laptop", request_id="first", params={"text": "new"})["ok"]
        desk.wait_for_agent("lab@lab")
        deliver_text(desk, "lab", "welcome back")
        assert (collect_texts(laptop), collect_texts(lab)) == (["new"], ["welcome back"])
