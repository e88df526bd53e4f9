"""What is sent without an acknowledgement is bounded, and no window waits for another."""

from conduit.protocol.transport.congestion import MIN_WINDOW_BYTES
from conduit.protocol.transport.window import WINDOW_BYTES, WINDOW_ITEMS, SendWindow
from tests.support.protocol_harness import list_states, list_unread
from tests.support.records import create_record


def create_records(count):
    records = [create_record(f"m{index}") for index in range(count)]
    for row_id, record in enumerate(records, 1):
        record.row_id = row_id
    return records


def test_window_closes_at_the_item_limit_and_reopens_on_removal():
    window = SendWindow()
    for record in create_records(WINDOW_ITEMS):
        assert window.has_capacity
        window.add(record, 1, 0.0)
    assert not window.has_capacity
    assert window.remove(WINDOW_ITEMS + 1) is None
    assert not window.has_capacity
    assert window.remove(1).message.row_id == 1
    assert window.has_capacity


def test_window_stays_closed_until_its_bytes_are_below_the_limit():
    window, (small, large) = SendWindow(), create_records(2)
    window.add(small, 1, 0.0)
    window.add(large, WINDOW_BYTES, 0.0)
    window.remove(small.row_id)
    assert not window.has_capacity
    window.remove(large.row_id)
    assert window.has_capacity


def test_only_one_window_of_requests_is_sent_without_a_report(harness, ann, bob):
    harness.get_link(bob).blackhole_count = 1
    messages = [harness.send(ann, "desk@bob") for _ in range(WINDOW_ITEMS + 50)]
    harness.run_for(0.5)
    assert sum(message.transmitted for message in messages) == WINDOW_ITEMS

    harness.get_link(bob).blackhole_count = 0
    harness.run_for(2)
    received_ids = [record.envelope.id for record in list_unread(bob)]
    assert received_ids == [message.envelope.id for message in messages]


def test_only_one_window_of_bytes_is_sent_without_a_report(harness, ann, bob):
    harness.get_link(bob).blackhole_count = 1
    params = b'"%s"' % (b"x" * (MIN_WINDOW_BYTES // 20))
    messages = [harness.send(ann, "desk@bob", params) for _ in range(30)]
    harness.run_for(0.5)
    assert sum(message.transmitted for message in messages) == 20


def test_backlog_of_one_sender_does_not_starve_another(harness, ann, bob):
    for _ in range(4 * WINDOW_ITEMS):
        harness.send(ann, "desk@bob")
    harness.send(ann, "desk@bob", sender="other")
    harness.run_for()
    senders = [record.envelope.sender for record in list_unread(bob)]
    assert senders.index("other") <= WINDOW_ITEMS


def test_full_windows_of_cancels_in_both_directions_are_acknowledged(harness, ann, bob):
    routes = [(ann, "desk@bob"), (bob, "desk@ann")] * (WINDOW_ITEMS + 1)
    sent = [(node, harness.send(node, to)) for node, to in routes]
    harness.run_for()
    for node, message in sent:
        node.engine.cancel(message)
    harness.run_for()
    assert {message.error.code for _, message in sent} == {"cancelled"}
    assert {*list_states(ann), *list_states(bob)} == {"cancelled"}
