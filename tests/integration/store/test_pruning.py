from tests.support.machines import copy_home
from tests.support.nodes import wait_until
from tests.support.retention import prune_finished_messages


def test_duplicate_of_a_pruned_message_is_not_delivered_again(pair, tmp_path):
    laptop, lab = pair
    (tmp_path / "notes.txt").write_text("notes")
    lab.down()
    old = laptop.agent().send("lab", "old", until="queued", attach=[tmp_path / "notes.txt"])
    laptop.down()
    copy_home(laptop.home, tmp_path / "backup")
    laptop.call("node")
    with lab.agent() as mailbox:
        mailbox.reply(*mailbox.inbox(wait=30), "done")
    assert laptop.call("wait", request_id=old.request_id, timeout=30)["ok"]
    assert laptop.call("send", to="lab", request_id="unread")["ok"]
    laptop.down()

    assert list(lab.home.glob("files/*"))
    prune_finished_messages(lab)
    assert [entry["request_id"] for entry in lab.call("log")] == ["unread"]
    wait_until(lambda: not list(lab.home.glob("files/*")))

    copy_home(tmp_path / "backup", laptop.home)
    assert laptop.call("wait", request_id=old.request_id, timeout=30)["error"]["code"] == "pruned"
    assert [message.request_id for message in lab.agent().inbox()] == ["unread"]


def test_node_log_rotates_at_one_megabyte(nodes):
    lab = nodes("lab")
    lab.home.mkdir()
    for name in ("node.log", "node.log.1"):
        (lab.home / name).write_text("x" * 999_999)
    lab.run("up")
    sizes = sorted(path.stat().st_size for path in lab.home.glob("node.log*"))
    assert sizes == [len(lab.log), 999_999]
    assert len(lab.log) < 1000
