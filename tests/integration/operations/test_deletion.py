"""`conduit delete`: the bytes leave the disk, and only those."""

from pathlib import Path

import pytest

from conduit import ConduitError
from tests.support.nodes import wait_until
from tests.support.text_messages import queue_text, send_text, wait_for_status

MARKER = "zq7xkw9vjmarker"


def find_marker(node, marker=MARKER):
    """Return the paths in the home of `node` whose name or content has `marker`."""
    files = [path for path in node.home.rglob("*") if path.is_file()]
    return [p.name for p in files if marker in p.name or marker.encode() in p.read_bytes()]


def test_deleted_messages_leave_no_byte_in_either_home(pair, tmp_path):
    laptop, lab = pair
    lab.serve("echo", "--", "cat")
    lab.serve("failer", "--", "sh", "-c", "cat >&2; exit 1")
    laptop.wait_for_agent("failer@lab")
    (attachment := tmp_path / f"{MARKER}.txt").write_text(MARKER)
    kept_texts = {f"kept-{index}": f"text {index} " * 10 ** (index % 5) for index in range(20)}
    secrets = {  # In a row, in overflow pages, in the payload log, and in an error.
        "small": ("echo", MARKER),
        "medium": ("echo", f"{MARKER} " * 700),
        "large": ("echo", f"{MARKER} " * 20_000),
        "failed": ("failer", MARKER),
    }
    for index, (request_id, (to, text)) in enumerate(secrets.items()):
        send_text(laptop, to, text, request_id=request_id, attach=[str(attachment)])
        for kept_id in list(kept_texts)[index::4]:
            send_text(laptop, "echo", kept_texts[kept_id], request_id=kept_id)
    for node in pair:
        assert len(node.call("log", search=MARKER)) == 4
        assert find_marker(node)
    assert "24 for laptop; `conduit inbox --as laptop`" in laptop.run("doctor").stdout

    assert "lab has its own copy" in laptop.run("delete", *secrets).stdout
    assert (find_marker(laptop), bool(find_marker(lab))) == ([], True)
    assert lab.agent().delete(*secrets).deleted[0].other_copies == ["laptop"]
    for node in pair:
        assert find_marker(node) == []
        assert node.call("log", search=MARKER) == []
        node.down()
        assert find_marker(node) == []
        entries = node.call("log", most_bytes=None)
        assert {e["request_id"]: e["result"].strip() for e in entries if e["result"]} == {
            request_id: text.strip() for request_id, text in kept_texts.items()
        }
    repeat = send_text(laptop, "echo", MARKER, request_id="small", attach=[str(attachment)])
    assert (repeat["state"], repeat["error"]["code"]) == ("answered", "pruned")


def test_delete_refuses_all_ids_if_one_is_unfinished_unknown_or_ambiguous(nodes):
    lab = nodes("lab")
    lab.serve("echo", "--", "cat")
    for sender in ("ann", "bob"):
        send_text(lab, "echo", f"from {sender}", request_id="shared", agent_name=sender)
    finished_id = send_text(lab, "echo", "kept")["request_id"]
    for request_id, code in (
        (queue_text(lab, "lab", "unread"), "not_finished"),
        ("missing", "unknown_message"),
        ("shared", "ambiguous_message"),
    ):
        assert lab.run_expecting_error("delete", finished_id, request_id)["code"] == code
    assert wait_for_status(lab, finished_id)["result"] == "kept"
    lab.run("delete", "shared", "--as", "ann")
    assert wait_for_status(lab, "shared", agent_name="ann")["error"]["code"] == "pruned"
    assert wait_for_status(lab, "shared", agent_name="bob")["result"] == "from bob"


def test_deleting_a_post_erases_its_copies_and_its_excerpts(nodes):
    lab = nodes("lab")
    lab.serve("bot", "--", "true")
    lab.call("room.create", name="team", agent_name="ann")
    for member in ("bob", "bot"):
        lab.call("room.join", name="team", agent_name=member)
    post_id = send_text(lab, "room:team", MARKER, agent_name="ann")["request_id"]
    send_text(lab, "room:team", "@bot, see above", agent_name="ann")
    with lab.agent("bob") as bob:
        assert len(bob.inbox()) == 2
    wait_until(lambda: not lab.call("log", unfinished=True))
    lab.run("delete", post_id)
    assert find_marker(lab) == []
    history = lab.call("room.history", name="team", agent_name="ann")
    assert [post["params"]["text"] for post in history] == ["@bot, see above"]


def test_files_stay_for_a_retry_and_go_with_a_cancel(nodes, tmp_path):
    lab = nodes("lab")
    lab.serve("echo", "--", "cat")
    (attachment := tmp_path / "data").write_text(MARKER)
    first_id = send_text(lab, "echo", "x", attach=[str(attachment)])["request_id"]
    second_id = lab.call("retry", request_id=first_id, until="answered")["request_id"]
    assert lab.json("delete", first_id)["deleted"][0]["files_shared_with"] == [second_id]
    assert find_marker(lab) == ["data"]
    lab.run("delete", second_id)
    assert find_marker(lab) == []

    request_id = queue_text(lab, "lab", "x", attach=[str(attachment)])
    path = Path(lab.call("inbox", peek=True)["messages"][-1]["attachments"][0]["path"])
    assert path.exists()
    lab.call("cancel", request_id=request_id)
    wait_until(lambda: not path.exists())
    with pytest.raises(ConduitError, match="deleted when it was cancelled"):
        lab.call("retry", request_id=request_id)


def test_the_newest_message_frees_its_files_when_it_is_due(nodes, tmp_path):
    lab = nodes("lab")
    (attachment := tmp_path / "data").write_text("x")
    queue_text(lab, "lab", "x", attach=[str(attachment)], no_reply=True)
    with lab.agent() as agent:
        path = Path(agent.inbox()[0].attachments[0].path)
    assert path.exists()
    lab.run("config", "retention_days", "0.0000002")
    wait_until(lambda: not path.exists())
