"""Attachments between real nodes."""

import filecmp
import os
from pathlib import Path

import psutil
import pytest

from conduit import staging
from conduit.client.connection import Connection
from conduit.frontends.cli.progress_display import call_with_attachments
from conduit.home import Home
from tests.support.nodes import TIMEOUT_SECONDS, wait_until
from tests.support.proxy import join_directly
from tests.support.socket_client import SocketClient


@pytest.fixture
def proxied_pair(nodes):
    laptop, lab = nodes("laptop"), nodes("lab")
    with join_directly(lab, laptop) as proxy:
        yield laptop, lab, proxy


def test_a_request_and_its_answer_both_carry_attachments(pair, tmp_path):
    laptop, lab = pair
    (tmp_path / "other").mkdir()
    sources = [tmp_path / "a b.txt", tmp_path / "other" / "A b.txt", tmp_path / "empty"]
    for path, data in zip(sources, (b"one", os.urandom(300_000), b""), strict=True):
        path.write_bytes(data)
    lab.serve("mirror", "--", "sh", "-c", 'cp "$CONDUIT_ATTACHMENTS"/* "$CONDUIT_REPLY_DIR"')
    laptop.wait_for_agent("mirror@lab")
    attach = [argument for path in sources for argument in ("--attach", path)]
    returned = laptop.json("ask", "--to", "mirror", *attach)["attachments"]
    assert {
        attachment["name"]: Path(attachment["path"]).read_bytes() for attachment in returned
    } == {
        "a b.txt": b"one",
        "A b-2.txt": sources[1].read_bytes(),
        "empty": b"",
    }


def test_a_large_transfer_resumes_after_a_crash_and_blocks_only_its_own_stream(
    proxied_pair, tmp_path
):
    laptop, lab, proxy = proxied_pair
    proxy.bytes_per_second = 4 * 2**20  # So that the transfer cannot finish before the crash.
    source = tmp_path / "large"
    with source.open("wb") as file:
        for _ in range(120):
            file.write(os.urandom(2**20))
    initial_rss = psutil.Process(laptop.pid).memory_info().rss
    lab.down()  # Otherwise most of the file might arrive while it is being copied.
    request_id = laptop.json("send", "--to", "lab", "--attach", source, "--until", "queued")[
        "request_id"
    ]
    pid = lab.call("node")["pid"]
    [partial] = wait_until(lambda: list((lab.home / "files").glob("*/large")))
    wait_until(lambda: partial.stat().st_size)
    unrelated = laptop.call("send", to="lab", agent_name="other", timeout=30)
    psutil.Process(pid).kill()
    proxy.bytes_per_second = None
    assert unrelated["state"] == "delivered"
    assert laptop.call("status", request_id=request_id)["state"] == "queued"
    assert 0 < partial.stat().st_size < source.stat().st_size
    with partial.open("rb") as original:  # Kept open, so that its inode is not reused.
        lab.run("up")
        laptop.run("wait", request_id, "--until", "delivered", "--timeout", 80)
        assert os.path.samestat(os.fstat(original.fileno()), partial.stat())
    assert lab.json("inbox")[1]["attachments"][0]["path"] == str(partial)
    assert filecmp.cmp(source, partial, shallow=False)
    for node in (laptop, lab):
        assert psutil.Process(node.pid).memory_info().rss - initial_rss < 50 * 2**20


def send_with_cli(node, path):
    fields = {"to": "lab", "request_id": "large"}
    with Connection(Home(node.home)) as connection:
        return call_with_attachments(connection, "send", fields, [path], None)["ok"]


def send_with_sdk(node, path):
    return node.agent().send("lab", "see the file", attach=[path]).ok


@pytest.mark.parametrize("send", [send_with_cli, send_with_sdk])
def test_a_large_file_travels_while_it_is_being_copied(pair, tmp_path, monkeypatch, send):
    laptop, lab = pair
    source = tmp_path / "large"
    source.write_bytes(os.urandom(16 * 2**20))
    early_sizes = []

    def wait_for_transfer(*_):
        paths = wait_until(lambda: list((lab.home / "files").glob("*/large")))
        early_sizes.append(wait_until(lambda: paths[0].stat().st_size))
        assert lab.call("inbox", peek=True)["messages"] == []

    monkeypatch.setattr(staging, "_check_unchanged", wait_for_transfer)  # The copy's last step.
    assert send(laptop, source)
    assert early_sizes
    assert filecmp.cmp(source, lab.json("inbox")[0]["attachments"][0]["path"], shallow=False)


def test_an_attachment_with_a_wrong_hash_fails_the_message(pair, tmp_path):
    laptop, lab = pair
    lab.down()
    (tmp_path / "f").write_text("true")
    sent = laptop.json("send", "--to", "lab", "--attach", tmp_path / "f", "--until", "queued")
    next((laptop.home / "files").glob("*/f")).write_text("fake")
    lab.run("up")
    assert laptop.json("wait", sent["request_id"], expect=1)["error"]["code"] == "damaged_file"
    assert lab.json("inbox") == []


def test_invalid_attachments_are_refused_and_leave_no_files(nodes, tmp_path):
    solo = nodes("solo")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**30 + 1)
    (tmp_path / "fine").touch()
    for to, name, code in [
        ("solo", "huge", "too_large"),
        ("solo", "missing", "invalid_attachment"),
        ("solo", ".", "invalid_attachment"),
        ("nobody", "fine", "unknown_agent"),
    ]:
        assert (
            solo.run_expecting_error("send", "--to", to, "--attach", tmp_path / name)["code"]
            == code
        )
    assert list((solo.home / "files").iterdir()) == []


def test_a_repeated_send_or_reply_keeps_one_copy_of_its_files(nodes, tmp_path):
    lab, notes = nodes("lab"), tmp_path / "notes"
    notes.write_text("once")
    agent = lab.agent()
    for _ in range(3):
        agent.send("lab", "see this", id="job", attach=[notes])
    [message] = agent.inbox()
    for _ in range(3):
        status = agent.reply(message, "seen", attach=[notes])
    used_directories = {Path(item.attachments[0].path).parent for item in (message, status)}
    wait_until(lambda: set((lab.home / "files").iterdir()) == used_directories)
    assert [(directory / "notes").read_text() for directory in used_directories] == ["once", "once"]


@pytest.mark.parametrize("replacement", ["directory", "symlink_loop"])
def test_an_unreadable_attachment_fails_only_its_own_message(pair, tmp_path, replacement):
    laptop, lab = pair
    lab.down()
    (source := tmp_path / "notes").write_text("contents")
    sender = laptop.agent()
    sender.send("lab", "with a file", id="unreadable", attach=[source], until="queued")
    sender.send("lab", "plain", id="next", until="queued")
    [stored] = (laptop.home / "files").glob("*/notes")
    stored.unlink()
    if replacement == "directory":
        stored.mkdir()
    else:
        stored.symlink_to(stored)

    with SocketClient(laptop) as bystander:
        lab.call("node")
        status = bystander.call("wait", request_id="unreadable", timeout=TIMEOUT_SECONDS / 2)
        assert (status["state"], status["error"]["code"]) == ("failed", "damaged_file")
        assert bystander.call("wait", request_id="next", until="delivered")["ok"]
    assert [message.request_id for message in lab.agent().inbox()] == ["next"]
