"""What a restored node learns from the nodes that survived."""

import shutil
import time
from pathlib import Path

from tests.support.brokers import broker
from tests.support.fake_gateway import FakeGateway
from tests.support.nodes import wait_until
from tests.support.plain_peer import build_envelope, connect_plain_peer
from tests.support.text_messages import queue_text, send_text, wait_for_status

RECORD_RUN = ("--", "sh", "-c", 'echo "$CONDUIT_REQUEST_ID" >> "$0"')


def restore_store(node, path):
    """Restore into the old home, whose `prekeys` file stays. Return what `restore` printed."""
    node.destroy()
    for entry in node.home.iterdir():
        if entry.name != "prekeys":
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    return node.run("restore", path).stdout


def list_runs(path):
    return sorted(Path(path).read_text().split()) if path.exists() else []


def test_a_request_whose_receipt_was_lost_does_not_run_twice_unmarked(nodes, tmp_path):
    laptop, lab, path, runs = nodes("laptop"), nodes("lab"), tmp_path / "zip", tmp_path / "runs"
    with broker(tmp_path) as server, FakeGateway("ops", dialect="blocking") as gateway:
        laptop.disable_direct_paths()
        lab.join_via_broker(laptop, server.url)
        lab.serve("once", *RECORD_RUN, runs)
        settings = {"url": gateway.url, "token": gateway.token}
        lab.call("connect.add", kind="hermes", name="b", settings=settings)
        for address in ("once@lab", "ops@b"):
            laptop.wait_for_agent(address)
        for room, room_node in (("here", laptop), ("there", lab)):
            room_node.call("room.create", name=room, agent_name="owner")
        wait_until(lambda: all(len(node.call("room.list")) == 2 for node in (laptop, lab)))
        for room in ("here", "there"):
            laptop.call("room.join", name=room)
            lab.call("room.join", name=room, agent_name="once")
        lab.call("backup", path=str(path))

        # The broker delivers these while their sender is down, and then loses the receipts.
        lab.down()
        wait_until(lambda: not laptop.call("nodes")[1]["online"])
        queue_text(laptop, "room:here", "@once", request_id="mention")
        queue_text(laptop, "room:there", "@once", request_id="post")
        for to, request_id in (("lab", "mail"), ("once", "job"), ("once", "cancelled")):
            send_text(laptop, to, "x", until="accepted", request_id=request_id)
        send_text(laptop, "ops@b", "SAY x", until="accepted", request_id="bridged")
        laptop.down()
        lab.run("up")
        first_runs = ["cancelled", "job", "mention", "post"]
        wait_until(lambda: list_runs(runs) == first_runs)
        restore_store(lab, path)
        server.kill()
        server.start()

        laptop.call("cancel", request_id="cancelled", timeout=0)
        lab.run("up")
        for request_id in ("job", "post", "bridged"):
            assert wait_for_status(laptop, request_id)["error"]["code"] == "interrupted"
        wait_until(
            lambda: laptop.call("status", request_id="cancelled")["error"]["code"] == "cancelled"
        )
        assert "may have run" in laptop.call("status", request_id="cancelled")["error"]["message"]
        wait_for_status(laptop, "mail", until="delivered")
        assert [m["redelivered"] for m in lab.call("inbox", peek=True)["messages"]] == [True]
        wait_until(lambda: "interrupted" in str(laptop.call("room.history", name="here")))

        # A retransmission to the same incarnation is an ordinary one.
        lab.down()
        wait_until(lambda: not laptop.call("nodes")[1]["online"])
        send_text(laptop, "once", "x", until="accepted", request_id="new")
        laptop.down()
        server.kill()
        server.start()
        lab.run("up")
        assert wait_for_status(laptop, "new")["ok"]
        assert list_runs(runs) == sorted([*first_runs, "new"])


def test_an_open_request_from_before_the_restore_does_not_run_again(nodes, tmp_path, monkeypatch):
    lab, path, runs = nodes("lab"), tmp_path / "zip", tmp_path / "runs"
    with broker(tmp_path) as server, connect_plain_peer(server) as peer:
        monkeypatch.setenv("CONDUIT_BROKER", server.url)
        lab.serve("dusk", "--open", *RECORD_RUN, runs)
        lab.call("backup", path=str(path))
        peer.subscribe("dusk/card")
        peer.receive(online=True)
        request = build_envelope("old", ts=time.time())
        peer.publish("vader/dusk/msg", request)
        wait_until(lambda: list_runs(runs))
        assert "plain MQTT peers, to dusk" in restore_store(lab, path)
        lab.run("up")
        new_request = build_envelope("new", ts=time.time())

        def repeat_requests():
            for body in (request, new_request):
                peer.publish("vader/dusk/msg", body)
            return "new" in list_runs(runs)

        wait_until(repeat_requests)
        assert list_runs(runs) == ["new", "old"]


def test_a_guest_that_lost_access_after_the_backup_does_not_regain_it(pair, nodes, tmp_path):
    (host, member), path, runs = pair, tmp_path / "zip", tmp_path / "runs"
    kept, removed, narrowed = guests = [nodes(name) for name in ("kept", "removed", "narrowed")]
    host.serve(
        "job",
        "--allow",
        "*@kept",
        "--allow",
        "*@removed",
        "--allow",
        "*@narrowed",
        *RECORD_RUN,
        runs,
    )
    for guest in guests:
        guest.call("join", code=host.call("invite", agents=["job", "laptop"])["code"])
        guest.wait_for_agent("job@laptop")
    host.call("backup", path=str(path))
    narrowed.call("join", code=host.call("invite", agents=["laptop"])["code"])
    removed.down()  # So it is never told.
    host.call("remove", node="removed")
    wait_until(lambda: {guest["name"] for guest in member.call("guests")} == {"kept", "narrowed"})
    member.down()

    printed = restore_store(host, path)
    assert "guest removed, to job, laptop" in printed
    assert "member lab" in printed
    assert "*@kept, *@narrowed, *@removed, to job (--allow)" in printed
    host.run("up")
    for guest in (kept, removed):
        wait_until(lambda guest=guest: guest.call("nodes")[1]["online"])
        queue_text(guest, "job", "x", request_id=guest.name)
        wait_until(
            lambda guest=guest: "restored" in str(guest.call("status", request_id=guest.name))
        )
    assert list_runs(runs) == []

    member.run("up")
    assert wait_for_status(kept, "kept")["ok"]
    assert wait_for_status(removed, "removed")["error"]["code"] == "not_allowed"
    assert [guest["name"] for guest in host.call("guests")] == ["kept"]
    assert list_runs(runs) == ["kept"]
    removed.call("join", code=host.call("invite", agents=["job"])["code"])
    removed.wait_for_agent("job@laptop")
    assert send_text(removed, "job", "x")["ok"]
