"""The engine continues while a validation is pending, and keeps each sender's order."""

from concurrent.futures import Future

import pytest

from conduit.model import cards
from conduit.model.schemas import ValidationPending
from conduit.protocol.delivery import receiver
from conduit.protocol.jobs import pool_workers
from tests.support.protocol_harness import list_unread

SLOW_PARAMS = b'"slow"'


def make_validation_slow(monkeypatch, module):
    """Return a future. Until it is done, `module` finds the validation of SLOW_PARAMS pending."""
    future = Future()

    def check_call(card, address, method, params):
        if params == SLOW_PARAMS and not future.done():
            raise ValidationPending(future)
        cards.check_call(card, address, method, params)

    monkeypatch.setattr(module, "check_call", check_call)
    return future


@pytest.mark.parametrize("seconds", [0.1, 6])
def test_a_pending_request_holds_back_only_its_own_stream(harness, monkeypatch, seconds):
    ann = harness.add_node("ann")
    bob = harness.add_node("bob", ann)
    future = make_validation_slow(monkeypatch, receiver)
    first = harness.send(ann, "desk@bob", SLOW_PARAMS)
    harness.run_for()
    second, other = (harness.send(ann, "desk@bob", sender=name) for name in ("desk", "other"))
    harness.run_for(seconds)
    assert [message.envelope.id for message in list_unread(bob)] == [other.envelope.id]
    assert ann.engine.get_peer_status(bob.id).path
    future.set_result(b"")
    harness.run_for()
    expected_ids = [message.envelope.id for message in (other, first, second)]
    assert [message.envelope.id for message in list_unread(bob)] == expected_ids


def test_a_held_pool_job_is_assigned_once_its_validation_ends(harness, monkeypatch):
    ann = harness.add_node("ann")
    list_jobs = harness.serve(ann, card_fields={"slots": 1})
    job = harness.send(ann, "any:bot", SLOW_PARAMS, delay=0.1)
    future = make_validation_slow(monkeypatch, pool_workers)
    harness.run_for(1)
    assert list_jobs() == []
    future.set_result(b"")
    harness.run_for()
    assert list_jobs() == [job]


def test_a_pool_holds_a_job_whose_validation_is_deferred(harness, monkeypatch):
    ann = harness.add_node("ann")
    list_jobs = harness.serve(ann, card_fields={"slots": 1})
    future = make_validation_slow(monkeypatch, pool_workers)
    job = harness.send(ann, "any:bot", SLOW_PARAMS, defers_validation=True)
    harness.run_for()
    assert list_jobs() == []
    future.set_result(b"")
    harness.run_for()
    assert list_jobs() == [job]
