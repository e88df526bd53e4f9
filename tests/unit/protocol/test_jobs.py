"""Orderings of events that the simulation found, and real processes seldom hit."""

import pytest

from conduit.model.cards import Method
from conduit.model.message import SendRequest
from conduit.model.rooms import RoomAction
from conduit.protocol.delivery.workers import WorkerConfig

METHODS = {"methods": {"write": Method(), "commit": Method()}}


def serve_two_methods(harness, node, **card_fields):
    return [
        harness.serve(
            node, card_fields=METHODS | card_fields, token=method, methods=frozenset({method})
        )
        for method in ("write", "commit")
    ]


def test_clock_step_does_not_shorten_the_handover_between_methods(harness, ann):
    list_writes, list_commits = serve_two_methods(harness, ann)
    harness.send(ann, "bot", method="write")
    harness.run_for(0.01)
    ann.clock_skew += 3600
    harness.send(ann, "bot", method="commit")
    harness.run_for(0.2)
    assert (len(list_writes()), len(list_commits())) == (1, 0)
    harness.run_for(0.1)
    assert len(list_commits()) == 1


def test_request_waits_for_an_earlier_job_whose_handler_has_yet_to_reconnect(harness, ann):
    serve_two_methods(harness, ann)
    for method in ("write", "commit"):
        harness.send(ann, "bot", method=method)
    harness.run_for(0.01)
    ann.crash(0)
    harness.run_for()
    list_commits = harness.serve(
        ann, card_fields=METHODS, token="commit", methods=frozenset({"commit"})
    )
    harness.run_for(9)
    assert not list_commits()
    harness.run_for(1)
    assert len(list_commits()) == 1


def test_deadlock_is_found_between_handlers_that_take_any_declared_method(harness, ann, bob):
    children = []
    list_jobs = {node: harness.serve(node, card_fields=METHODS) for node in (ann, bob)}
    for node in (ann, bob):
        harness.send(node, f"bot@{node.name}", method="write")
    harness.run_for()
    for node, other in ((ann, bob), (bob, ann)):
        [job] = list_jobs[node]()
        children.append(
            harness.send(node, f"bot@{other.name}", method="write", sender="bot", parent=job)
        )
        node.engine.begin_wait(job, children[-1])
    harness.run_for(10)
    assert [child.error.code for child in children if child.error] == ["deadlock"]


def test_deadlock_is_found_through_a_request_that_waits_for_its_retry(harness, ann, bob):
    list_ann_jobs, list_bob_jobs = harness.serve(ann), harness.serve(bob, max_attempts=2)
    harness.send(ann, "bot@ann")
    harness.run_for()
    [ann_job] = list_ann_jobs()
    children = [harness.send(ann, "bot@bob", sender="bot", parent=ann_job)]
    harness.run_for()
    assert bob.engine.retry_later(*list_bob_jobs(), 1)
    harness.send(bob, "bot@bob")  # It takes the slot meanwhile.
    harness.run_for()
    [bob_job] = list_bob_jobs()
    children.append(harness.send(bob, "bot@ann", sender="bot", parent=bob_job))
    ann.engine.begin_wait(ann_job, children[0])
    bob.engine.begin_wait(bob_job, children[1])
    harness.run_for(10)
    assert "deadlock" in [child.error.code for child in children if child.error]


def test_awaited_pool_job_passes_the_queue_when_jobs_of_another_method_fill_the_pool(harness, ann):
    list_writes, list_commits = serve_two_methods(harness, ann, slots=2)
    for method in ("write", "write", "commit"):  # One runs, one is delivered, and one is held.
        harness.send(ann, "any:bot", method=method, sender="bot")
    harness.run_for()
    [job] = list_writes()
    child = harness.send(ann, "any:bot", method="commit", sender="bot", parent=job)
    ann.engine.begin_wait(job, child)
    harness.run_for(2)
    assert list_commits() == [child]


def test_job_keeps_its_borrowed_slot_across_a_restart(harness, ann):
    def send_child(parent, *, is_awaited):
        child = harness.send(ann, "bot", sender="bot", parent=parent)
        if is_awaited:
            ann.engine.begin_wait(parent, child)
        harness.run_for()
        return child

    list_jobs = harness.serve(ann, concurrency=2)
    first, other = harness.send(ann, "bot"), harness.send(ann, "bot")
    harness.run_for()
    borrower = send_child(first, is_awaited=True)
    ann.engine.reply(other, b"null")
    send_child(borrower, is_awaited=False)  # It takes the second slot.
    queued = send_child(borrower, is_awaited=False)
    row_ids = {job.row_id for job in list_jobs()}
    assert len(row_ids) == 3 and queued.row_id not in row_ids

    ann.crash(0)
    harness.run_for()
    ann.engine.attach_handler(WorkerConfig("bot", "bot", concurrency=2), row_ids)
    ann.engine.begin_wait(*(ann.storage.get_message(job.row_id) for job in (first, borrower)))
    harness.run_for()
    assert {job.row_id for job in list_jobs()} == row_ids


def test_post_is_answered_only_after_the_rooms_node_has_committed_it(harness, ann, bob):
    def send_to_room(request_id, action):
        request = SendRequest("desk", "room:hall", "message", b'{"text": "hi"}', request_id)
        bob.engine.send_to_room(request, action)

    ann.engine.create_room("hall", "desk")
    harness.run_for()
    send_to_room("join", RoomAction.JOIN)
    harness.run_for()
    for crash_countdown in range(4):
        send_to_room(f"post{crash_countdown}", RoomAction.POST)
        ann.crash_countdown = crash_countdown
        harness.run_for(15)
    assert ann.engine.get_last_sequence(ann.engine.resolve_room("room:hall", "desk")) == 4


def test_deadlock_is_found_behind_an_earlier_request_for_a_busy_method(harness, ann, bob):
    list_ann_jobs = harness.serve(ann)
    list_bob_jobs, _ = serve_two_methods(harness, bob)
    for node in (ann, bob):
        harness.send(node, f"bot@{node.name}", method="write")
    harness.run_for()
    [ann_job], [bob_job] = list_ann_jobs(), list_bob_jobs()
    harness.send(ann, "bot@bob", method="write", sender="bot", parent=ann_job)
    children = [
        harness.send(ann, "bot@bob", method="commit", sender="bot", parent=ann_job),
        harness.send(bob, "bot@ann", sender="bot", parent=bob_job),
    ]
    ann.engine.begin_wait(ann_job, children[0])
    bob.engine.begin_wait(bob_job, children[1])
    harness.run_for(10)
    assert [child.error.code for child in children if child.error] == ["deadlock"]


@pytest.mark.parametrize(("ttl", "state"), [(None, "cancelled"), (20, "expired")])
def test_pool_job_that_ran_on_a_lost_worker_is_not_called_unread(harness, ann, bob, ttl, state):
    harness.serve(bob, card_fields={"retry_safe": True}, retry_safe=True)
    message = harness.send(ann, "any:bot", ttl=ttl)
    harness.run_for()
    assert message.state == "read"
    harness.serve(ann)
    harness.send(ann, "bot@ann")  # It occupies the only other slot.
    bob.shut_down(60)
    harness.run_for(11)
    assert message.state == "queued"
    ann.crash(0)
    harness.run_for()
    message = ann.storage.get_message(message.row_id)
    if ttl is None:
        ann.engine.cancel(message)
    harness.run_for(10)
    assert message.state == state
    assert "may have run" in message.error.message


@pytest.mark.parametrize("winner", ["ann", "bob"])
def test_job_of_a_silent_node_moves_within_45_seconds_and_the_first_answer_wins(
    harness, ann, bob, winner
):
    options = {"card_fields": {"retry_safe": True}, "retry_safe": True}
    list_jobs = {bob: harness.serve(bob, **options)}
    message = harness.send(ann, "any:bot")
    harness.run_for()
    list_jobs[ann] = harness.serve(ann, **options)
    harness.set_connected(bob, False)
    harness.run_for(45)
    assert [len(list_jobs[node]()) for node in (ann, bob)] == [1, 1]
    first, second = (ann, bob) if winner == "ann" else (bob, ann)
    first.engine.reply(list_jobs[first]()[0], b'"first"')
    harness.set_connected(bob, True)
    harness.run_for(10)
    [other_run] = list_jobs[second]()
    assert other_run.is_stopping
    second.engine.reply(other_run, b'"second"')
    harness.run_for(10)
    assert (message.state, ann.storage.get_result(message)) == ("answered", b'"first"')
