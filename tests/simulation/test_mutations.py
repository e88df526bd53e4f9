"""The simulation detects each of these bugs when it is put into the product."""

import pytest
from msgspec.structs import astuple

from conduit.model.message import MessageRecord
from conduit.protocol.clock import Clock
from conduit.protocol.delivery.admission import Admission
from conduit.protocol.delivery.dispatcher import Dispatcher
from conduit.protocol.delivery.quotas import GuestQuota
from conduit.protocol.delivery.receiver import Receiver
from conduit.protocol.delivery.retries import RetrySchedule
from conduit.protocol.delivery.worker_selection import WorkerSelector
from conduit.protocol.discovery.directory import Directory
from conduit.protocol.jobs import output
from conduit.protocol.jobs.cancellation import Canceller
from conduit.protocol.jobs.deadlocks import DeadlockDetector
from conduit.protocol.jobs.pools import PoolScheduler
from conduit.protocol.membership.team import Membership
from conduit.protocol.rooms.sequencer import RoomSequencer
from conduit.protocol.transport.notices import ReportQueue
from conduit.store import retention
from conduit.store.storage import SqliteStorage
from tests.simulation.scenario import simulate
from tests.simulation.tracking import InvariantViolation

MAX_SEEDS = 400


def send_every_report_early(original, queue, *args, **options):
    return original(queue, *args, **options)[0], True


def start_children_past_the_limit(original, dispatcher, message):
    for worker in dispatcher.list_workers():
        envelope = message.envelope
        is_child = envelope.chain and envelope.recipient == "bot" and not envelope.question
        if is_child and worker.accepts(envelope.method):
            dispatcher._assign(worker, message)
            return
    original(dispatcher, message)


def start_children_in_reverse(original, dispatcher, message):
    original(dispatcher, message)
    if message.envelope.chain and (queue := dispatcher._queues.get(message.envelope.recipient)):
        queue._get_stream(message.source_node_id, message.envelope.sender).rotate()


def ignore_unread_replies(original, storage, query, values=()):
    return original(
        storage, query.replace("IS NOT NULL AND unread_kind = 0", "IS NOT NULL"), values
    )


def use_system_clock_for(attribute):
    def refresh(original, clock):
        original(clock)
        setattr(clock, attribute, clock.unix_time)

    return refresh


def prefer_declared_agents(original, directory, entries):
    return [entry for entry in entries if not entry.card.is_implicit] or entries


def skip_one_byte(original, buffer, cursor):
    offset, text = original(buffer, cursor)
    return offset, text[1:] if offset else text


def return_value(value):
    return lambda *_, **__: value


TWO_NODES = {"faults": ["replay_frames"], "joiner_count": 1, "has_room": False}
CHILDREN = TWO_NODES | {"child_rate": 0.9, "pool_rate": 0, "question_rate": 0}
GUESTS = TWO_NODES | {"joiner_count": 3, "guest_rate": 1, "pool_rate": 0, "child_rate": 0}
PRUNING = TWO_NODES | {"faults": ["prune_messages"], "retention_seconds": 0}
CLOCK_STEPS = TWO_NODES | {"faults": ["step_clock", "prune_messages"], "retention_seconds": 600}

# By name: the invariant that must fail, the scenario's options, and the attributes to replace.
MUTATIONS = {
    "receipt_before_commit": (
        "receipt follows the recipient's commit",
        TWO_NODES | {"faults": ["crash_node"]},
        (ReportQueue, "dequeue_batches", send_every_report_early),
    ),
    "no_duplicate_detection": (
        "at most once",
        TWO_NODES,
        (Receiver, "_is_duplicate", return_value(False)),
    ),
    "children_out_of_order": (
        "order",
        CHILDREN,
        (Dispatcher, "enqueue", start_children_in_reverse),
    ),
    "children_exceed_concurrency": (
        "concurrency limit",
        CHILDREN,
        (Dispatcher, "enqueue", start_children_past_the_limit),
    ),
    "methods_out_of_order": (
        "order",
        CHILDREN,
        (WorkerSelector, "_must_follow", return_value(False)),
    ),
    "unread_replies_pruned": (
        "pruning keeps unread replies",
        PRUNING,
        (SqliteStorage, "read", ignore_unread_replies),
        (
            retention,
            "is_prunable",
            lambda _, record: record.is_finished and not record.pending_item,
        ),
    ),
    "unanswered_requests_pruned": (
        "pruning keeps unanswered requests",
        PRUNING,
        (retention, "is_prunable", lambda _, record: not record.pending_item),
    ),
    "retention_on_system_clock": (
        "clock step prunes nothing",
        CLOCK_STEPS,
        (Clock, "refresh", use_system_clock_for("retention_time")),
    ),
    "ttl_on_system_clock": (
        "ttl keeps its length",
        CLOCK_STEPS,
        (Clock, "refresh", use_system_clock_for("now")),
    ),
    "bare_name_prefers_outsider": (
        "bare name stays in the team",
        GUESTS,
        (Directory, "_select_for_bare_name", prefer_declared_agents),
    ),
    "no_contract_check_at_dispatch": (
        "contract is checked",
        CHILDREN | {"faults": ["narrow_contract"]},
        (Admission, "recheck", return_value(True)),
    ),
    "no_guest_quota": (
        "guest quota",
        GUESTS | {"guest_quota_bytes": 5000},
        (GuestQuota, "get_error", return_value(None)),
    ),
    "no_error_redaction": (
        "guest errors are redacted",
        GUESTS,
        (MessageRecord, "public_error", property(lambda record: record.error)),
    ),
    "unsafe_pool_job_reassigned": (
        "at most once",
        TWO_NODES | {"faults": ["crash_pool_worker"], "pool_rate": 1},
        (PoolScheduler, "can_run_again", lambda _, __, record: record.is_active),
    ),
    "output_gap": (
        "output has no gap or repeat",
        TWO_NODES,
        (output._Buffer, "read", skip_one_byte),
    ),
    "question_left_open": (
        "question ends with its request",
        TWO_NODES | {"question_rate": 1},
        (Canceller, "_end_dependent", return_value(None)),
    ),
    "no_backoff": (
        "delay and backoff are kept",
        CHILDREN,
        (RetrySchedule, "defer", return_value(False)),
    ),
    "no_deadlock_detection": (
        "convergence",
        CHILDREN,
        (DeadlockDetector, "_check", return_value(None)),
    ),
    "posts_share_a_number": (
        "room order",
        TWO_NODES | {"has_room": True},
        (RoomSequencer, "_get_last_sequence", return_value(1)),
    ),
    "worker_removal_accepted": (
        "worker cannot invite or remove",
        TWO_NODES | {"faults": ["administer_as_worker"], "worker_rate": 1},
        (Membership, "merge_update", lambda _, team, __, update: team.merge(*astuple(update)[:2])),
    ),
}


def wrap_function(original, mutant):
    """Return a function that calls `mutant` with `original` and its own arguments."""
    return lambda *args, **options: mutant(original, *args, **options)


@pytest.mark.parametrize("name", MUTATIONS)
def test_simulation_detects_mutation(monkeypatch, name):
    invariant, options, *replacements = MUTATIONS[name]
    for owner, attribute, mutant in replacements:
        replacement = (
            wrap_function(getattr(owner, attribute), mutant) if callable(mutant) else mutant
        )
        monkeypatch.setattr(owner, attribute, replacement)
    for seed in range(MAX_SEEDS):
        try:
            simulate(seed, **options)
        except InvariantViolation as violation:
            assert f"--first {seed} " in violation.__notes__[0]
            if violation.invariant == invariant:
                return
    pytest.fail(f"{MAX_SEEDS} seeds did not violate {invariant!r}")
