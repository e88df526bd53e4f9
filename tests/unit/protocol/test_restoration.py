"""A restored node never implies that a request did not run, if it may have run since the backup."""

import pytest

from conduit.model.cards import Card, Method
from conduit.protocol.storage import RecordKind
from tests.support.protocol_harness import list_unread


def restart_as_restored(harness, node):
    node.storage.put_record(RecordKind.RESTORATION, "backup", b"1")
    node.storage.commit()
    node.shut_down(0)
    harness.run_for()
    harness.set_connected(node, True)
    harness.run_for(10)


@pytest.mark.parametrize("is_in_backup", [False, True])
def test_a_refusal_by_the_restored_card_reports_the_possible_run(harness, is_in_backup):
    ann = harness.add_node("ann")
    bob = harness.add_node("bob", ann)
    harness.set_connected(bob, is_in_backup)
    message = harness.send(ann, "desk@bob")
    harness.run_for()
    assert (message.transmitted, len(list_unread(bob))) == (True, is_in_backup)
    bob.engine.put_card(Card("desk", methods={"other": Method()}))
    restart_as_restored(harness, bob)
    assert bob.engine.collect("desk", "holder", 1) == []
    harness.run_for()
    assert (message.state, message.error.code) == ("failed", "interrupted")
    assert "may have run" in message.error.message
    assert "'work'" in message.error.message
