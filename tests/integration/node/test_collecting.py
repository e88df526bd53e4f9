"""Leases, concurrent collectors and expiry in a mailbox."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

from conduit.client.connection import Connection
from conduit.home import Home


def test_concurrent_collectors_partition_the_messages_stored_before_a_crash(nodes):
    lab = nodes("lab")
    sender = lab.agent()
    lab.agent("scout").register()
    for n in range(200):
        sender.send("scout", "count", n)
    lab.kill()

    def drain_mailbox(collector):
        received = []
        while batch := collector.inbox(limit=3):
            received += [message.params for message in batch]
        return received

    with ThreadPoolExecutor() as pool:
        batches = list(pool.map(drain_mailbox, [lab.agent("scout") for _ in range(4)]))
    assert sorted(n for params in batches for n in params) == list(range(200))


def test_an_unconfirmed_lease_is_redelivered_when_its_collector_disconnects(nodes):
    lab = nodes("lab")
    request_id = lab.call("send", to="lab")["request_id"]
    reader, writer = os.pipe()
    os.close(reader)
    assert lab.spawn("inbox", stdout=writer).wait(60) == 1
    os.close(writer)

    abandoned = Connection(Home(lab.home))
    assert abandoned.call("inbox", {"timeout": 30})["leased"]
    assert lab.agent().inbox() == []
    assert lab.call("status", request_id=request_id)["state"] == "delivered"
    abandoned.close()
    [message] = lab.agent().inbox(wait=30)
    assert (message.request_id, message.redelivered) == (request_id, True)


def test_a_waiting_inbox_returns_on_arrival_and_reply_to_links_a_thread(pair):
    laptop, lab = pair
    local, remote = laptop.agent(), lab.agent()
    started_at = time.monotonic()
    with ThreadPoolExecutor() as pool:
        pending_inbox = pool.submit(remote.inbox, wait=60)
        local.send("lab", "noise", ttl=0)
        first = local.send("lab", "one").request_id
        assert [message.text for message in pending_inbox.result()] == ["one"]
    assert time.monotonic() - started_at < 20

    second = remote.send("laptop", "two", reply_to=first).request_id
    local.send("lab", "three", reply_to=second)
    for node in pair:
        thread = node.json("log", "--thread", second)
        assert [status["params"]["text"] for status in thread] == ["one", "two", "three"]


def test_a_message_that_expires_in_a_mailbox_is_never_collected(pair):
    laptop, lab = pair
    status = laptop.agent().send("lab", "soon stale", ttl=0.3, until="read", timeout=30)
    assert (status.state, lab.agent().inbox()) == ("expired", [])
