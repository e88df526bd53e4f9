"""`NodeClient`, against a real node."""

import asyncio

import pytest

from conduit.api.requests import InboxCall, NodeCall, ReplyCall, SendCall, WaitCall
from conduit.client.encoding import compact_json, encode_body
from conduit.client.node_client import NodeClient
from conduit.errors import ConduitError
from conduit.home import Home
from conduit.presentation.formatting import format_value


async def test_typed_round_trip_keeps_numbers_and_attachments(nodes, tmp_path):
    solo = nodes("solo").start()
    (attachment := tmp_path / "notes.txt").write_text("tides")
    params = compact_json('{"price":\n 12345678901234567.89}')
    async with NodeClient(Home(solo.home), exact_numbers=True) as client:
        request = SendCall(agent_name="a", to="solo", method="m", params=params)
        status = await client.call(request, attach=[attachment])
        page = await client.call(InboxCall())
        client.ack_leases(page.leased)
        [message] = page.messages
        assert format_value(message.params) == '{"price": 12345678901234567.89}'
        assert [(file.name, file.size) for file in message.attachments] == [("notes.txt", 5)]

        events = []
        wait = WaitCall(agent_name="a", request_id=status.request_id)
        waiting = asyncio.create_task(client.call(wait, follow=lambda *event: events.append(event)))
        await client.call(NodeCall())
        await client.call(ReplyCall(request_id=message.request_id, result=encode_body([1.5])))
        assert (await waiting).result == [1.5]
        assert (events[0][0], events[0][1]["state"]) == ("status", "read")


async def test_calls_keep_their_order_across_a_node_restart(nodes):
    solo = nodes("solo").start()
    async with NodeClient(Home(solo.home)) as client:
        await client.call(NodeCall())
        solo.kill()  # The client notices only after it has written the first calls.
        tasks = []
        for index in range(50):
            request = SendCall(to="solo", params=encode_body([index]))
            tasks.append(asyncio.create_task(client.call(request)))
            await asyncio.sleep(0.003)
        assert all(status.ok for status in await asyncio.gather(*tasks))
        page = await client.call(InboxCall())
    assert [message.params for message in page.messages] == [[index] for index in range(50)]


async def test_call_without_retry_does_not_start_the_node(nodes):
    solo = nodes("solo")
    with pytest.raises(ConnectionError):
        await NodeClient(Home(solo.home)).call(NodeCall(), retry=False)
    assert not solo.home.exists()


async def test_close_fails_pending_calls(nodes):
    client = NodeClient(Home(nodes("solo").start().home))
    waiting = asyncio.create_task(client.call(InboxCall(timeout=600)))
    await client.call(NodeCall())
    await client.close()
    with pytest.raises(ConduitError) as error:
        await waiting
    assert error.value.code == "node_unavailable"
