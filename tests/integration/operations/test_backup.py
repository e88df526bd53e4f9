"""`conduit backup` and `conduit restore`."""

import shutil
import stat
import zipfile
from pathlib import Path

from tests.support.nodes import wait_until
from tests.support.text_messages import queue_text, send_text, wait_for_status, wait_for_unread

# It records each run, and blocks until the file "$0" exists.
RECORD_RUN = (
    'echo "$CONDUIT_REQUEST_ID" >> "$0.runs"; '
    'for i in $(seq 2000); do [ -e "$0" ] && break; sleep 0.02; done; cat'
)


def restore_node(node, path):
    """Lose the machine of `node`, and recreate its home from the backup `path`."""
    node.destroy()
    shutil.rmtree(node.home)
    node.run("restore", path)


def test_a_backup_is_private_and_restores_the_whole_node(pair, tmp_path):
    laptop, lab = pair
    path, large_text = tmp_path / "lab.zip", "large " * 50_000
    (attachment := tmp_path / "data").write_text("content")
    lab.serve("echo", "--", "cat")
    send_text(laptop, "lab", large_text, until="delivered", attach=[str(attachment)])
    lab.call("invite", listen="127.0.0.1:0")
    assert "private key" in lab.run("backup", path).stdout
    assert lab.agent().backup(path).size == path.stat().st_size
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert (lab.home / "prekeys").exists()
    with zipfile.ZipFile(path) as archive:
        names = {name.partition("/")[0] for name in archive.namelist()}
    assert names == {"conduit-backup.json", "store.db", "payloads", "files"}
    for destination in (attachment, tmp_path, tmp_path / "missing/x", lab.home / "x"):
        assert lab.run_expecting_error("backup", destination)["code"] == "backup_failed"
    for destination in ("-", "/dev/stdout"):
        assert "stdout" in lab.run_expecting_error("backup", destination, cwd=tmp_path)["message"]
    assert attachment.read_text() == "content"
    assert lab.run_expecting_error("restore", path)["code"] == "home_exists"

    lab.down()
    shutil.rmtree(lab.home)
    wait_until(lambda: not laptop.call("nodes")[1]["online"])
    offline_id = queue_text(laptop, "echo", "sent to the dead machine")
    content, damaged = path.read_bytes(), tmp_path / "damaged.zip"
    for data in (b"", content[:-100], content.replace(b"large large", b"large l4rge", 1)):
        damaged.write_bytes(data)
        assert lab.run_expecting_error("restore", damaged)["code"] == "invalid_backup"
    lab.run("restore", path)
    message = wait_for_unread(lab)
    assert (message["params"]["text"], message["redelivered"]) == (large_text, True)
    assert Path(message["attachments"][0]["path"]).read_text() == "content"
    assert wait_for_status(laptop, offline_id)["result"] == "sent to the dead machine"
    assert [invitation["state"] for invitation in lab.call("invitations")] == ["revoked"]


def test_what_ran_since_the_backup_is_marked_or_not_run_again(pair, tmp_path):
    laptop, lab = pair
    path, gate = tmp_path / "lab.zip", tmp_path / "gate"
    lab.serve("once", "--", "sh", "-c", RECORD_RUN, gate)
    lab.serve("safe", "--retry-safe", "--", "sh", "-c", RECORD_RUN, gate)
    laptop.serve("remote", "--", "sh", "-c", RECORD_RUN, gate)
    laptop.wait_for_agent("safe@lab")
    lab.wait_for_agent("remote@laptop")
    for to in ("once", "safe"):
        send_text(laptop, to, "x", until="read", request_id=f"{to}-running")
        send_text(laptop, to, "x", until="delivered", request_id=f"{to}-unread")
    send_text(lab, "any:remote", "x", until="read", request_id="sent")
    held = send_text(lab, "any:remote", "x", until="queued", request_id="pool")
    assert held["to"] == "any:remote"
    queue_text(lab, "remote", "x", request_id="delayed-remote", delay=1)
    queue_text(lab, "once", "x", request_id="delayed-local", delay=1)
    queue_text(lab, "once", "x", request_id="not-due", delay=3600)
    lab.call("backup", path=str(path))

    gate.touch()
    for request_id in ("once-unread", "safe-unread"):
        assert wait_for_status(laptop, request_id)["ok"]
    for request_id in ("sent", "pool", "delayed-remote", "delayed-local"):
        assert wait_for_status(lab, request_id)["ok"]
    gate.unlink()
    send_text(laptop, "once", "x", until="read", request_id="once-after")
    send_text(laptop, "lab", "x", until="delivered", request_id="mail-after")
    wait_until(lambda: "once-after" in Path(f"{gate}.runs").read_text())
    Path(f"{gate}.runs").unlink()
    restore_node(lab, path)
    gate.touch()

    def get_outcome(node, request_id):
        def find_finished():
            (entry,) = [e for e in node.call("log") if e["request_id"] == request_id]
            return entry["state"] in ("answered", "failed") and entry

        status = wait_until(find_finished)
        return status["error"]["code"] if status["error"] else status["state"]

    for request_id in ("once-running", "once-unread", "delayed-local", "pool"):
        assert get_outcome(lab, request_id) == "interrupted", request_id
    for request_id in ("safe-running", "safe-unread", "sent", "delayed-remote"):
        assert get_outcome(lab, request_id) == "answered"
    assert get_outcome(laptop, "once-after") == "interrupted"
    assert get_outcome(laptop, "once-unread") == "answered"
    assert lab.call("status", request_id="not-due")["state"] == "queued"
    assert send_text(laptop, "once", "x", request_id="new")["ok"]
    assert Path(f"{gate}.runs").read_text().split() == ["safe-running", "safe-unread", "new"]
    inbox = {m["request_id"]: m["redelivered"] for m in lab.call("inbox")["messages"]}
    assert inbox == dict.fromkeys(
        ("sent", "pool", "delayed-remote", "delayed-local", "mail-after"), True
    )


def test_a_restored_room_host_reuses_no_sequence_number(pair, tmp_path):
    laptop, lab = pair
    path = tmp_path / "lab.zip"

    def list_posts(node):
        return [post["params"]["text"] for post in node.call("room.history", name="team")]

    lab.call("room.create", name="team")
    wait_until(lambda: laptop.call("room.list"))
    laptop.call("room.join", name="team")
    expected = ["before"]
    send_text(lab, "room:team", "before")
    lab.call("backup", path=str(path))
    for text in ("after the backup", "after a restore", "after the same restore"):
        if len(expected) > 1:
            restore_node(lab, path)
        send_text(lab, "room:team", text)
        expected.append(text)
        wait_until(lambda: list_posts(laptop) == expected)
    assert list_posts(lab) == ["before", "after the same restore"]
