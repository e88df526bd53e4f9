"""DeliveryLoop's ordering, window, rate limit and error handling, on an in-memory context."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from conduit.bridges import delivery_loop
from conduit.bridges.delivery_loop import DeliveryLoop
from conduit.errors import ConduitError, ErrorCode
from conduit.model import states
from conduit.model.message import ErrorInfo


class InMemoryContext:
    def __init__(self, senders):
        self.messages = {}
        self.delivery_counts = Counter()
        for sender in senders:
            self.add_message(sender)

    def add_message(self, sender):
        row_id = len(self.messages) + 1
        self.messages[row_id] = SimpleNamespace(
            row_id=row_id,
            source_node_id="",
            envelope=SimpleNamespace(sender=sender),
            state=states.QUEUED,
            error=None,
        )

    def get_message(self, row_id):
        return self.messages[row_id]

    def is_available(self, message):
        return message.state == states.QUEUED

    def iter_pending(self, mailbox, after):
        return filter(self.is_available, list(self.messages.values())[after:])

    def transition_to(self, message, state, error=None):
        message.state, message.error = state, error

    def consume_rate_limit(self, message, hourly_limit):
        if hourly_limit and self.delivery_counts[message.envelope.sender] >= hourly_limit:
            message.error = ErrorInfo(ErrorCode.TURN_BUDGET, "Rate limit reached.")
            return False
        self.delivery_counts[message.envelope.sender] += 1
        return True


class AckedTransport:
    """Records transmissions. Each stays in flight until its future in `acks` is resolved."""

    def __init__(self):
        self.row_ids = []
        self.acks = {}

    async def deliver(self, message):
        self.row_ids.append(message.row_id)
        ack = self.acks[message.row_id] = asyncio.Future()
        return lambda: ack


async def run_ready_tasks():
    for _ in range(50):
        await asyncio.sleep(0)


@pytest.fixture
async def start_loop():
    tasks = []

    async def start(context, deliver, resumed=(), **options):
        loop = DeliveryLoop(context, "bot@bridge", deliver, **options)
        tasks.append(asyncio.create_task(loop.run(resumed)))
        await run_ready_tasks()
        return loop

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_window_limits_in_flight_messages_and_skips_cancelled_ones(start_loop):
    context, transport = InMemoryContext("ababa"), AckedTransport()
    await start_loop(context, transport.deliver, max_in_flight=3)
    assert transport.row_ids == [1, 2, 3]

    context.messages[4].state = states.CANCELLED
    transport.acks[2].set_exception(ConduitError(ErrorCode.NOT_ALLOWED, "Rejected."))
    await run_ready_tasks()
    assert transport.row_ids == [1, 2, 3, 5]
    assert context.messages[2].state == states.FAILED


async def test_rewind_retransmits_pending_messages_in_order(start_loop):
    context, transport = InMemoryContext("aaaa"), AckedTransport()
    loop = await start_loop(context, transport.deliver, max_in_flight=3)
    context.messages[1].state = states.DELIVERED
    loop.rewind()
    for row_id in (3, 1, 2):
        assert transport.row_ids == [1, 2, 3]
        transport.acks[row_id].set_result(None)
        await run_ready_tasks()
    assert transport.row_ids == [1, 2, 3, 2, 3, 4]


async def test_slow_sender_does_not_block_other_senders(start_loop):
    row_ids = []

    async def deliver(message):
        row_ids.append(message.row_id)
        if message.envelope.sender == "a":
            await asyncio.Future()

    await start_loop(InMemoryContext("aabb"), deliver, per_sender=True, max_in_flight=2)
    assert row_ids == [1, 3, 4]


async def test_rate_limit_blocks_one_sender_until_it_refills(start_loop, monkeypatch):
    monkeypatch.setattr(delivery_loop, "RATE_LIMIT_RETRY_SECONDS", 0)
    context, transport = InMemoryContext("aaab"), AckedTransport()
    loop = await start_loop(context, transport.deliver, hourly_limit=1, max_in_flight=9)
    context.add_message("a")
    loop.notify()
    await run_ready_tasks()
    assert transport.row_ids == [1, 4]
    assert {context.messages[row_id].error.code for row_id in (2, 3, 5)} == {"turn_budget"}

    context.delivery_counts.clear()
    await run_ready_tasks()
    assert transport.row_ids == [1, 4, 2]


async def test_resumed_delivery_occupies_a_slot(start_loop):
    context, transport, reply = InMemoryContext("aa"), AckedTransport(), asyncio.Future()
    context.messages[1].state = states.READ
    await start_loop(context, transport.deliver, [(context.messages[1], lambda: reply)])
    assert transport.row_ids == []
    reply.set_result(None)
    await run_ready_tasks()
    assert transport.row_ids == [2]


async def test_unexpected_exception_keeps_its_type():
    async def deliver(message):
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        await DeliveryLoop(InMemoryContext("a"), "bot@bridge", deliver, per_sender=True).run()
