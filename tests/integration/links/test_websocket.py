import asyncio
import contextlib
import os

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from conduit.limits import FRAME_BYTES
from conduit.links import direct_paths, websocket
from conduit.links.base import MAX_BUFFERED_BYTES, MAX_INCOMING_BYTES
from conduit.links.websocket import WebSocketDialer, WebSocketListener
from tests.support.links import EventRecorder, get_first_error, run_link
from tests.support.proxy import Proxy


@contextlib.asynccontextmanager
async def run_listener(port=0):
    async with run_link(WebSocketListener(EventRecorder(), "127.0.0.1", port)) as listener:
        await listener.wait_until_ready()
        yield listener


def run_dialer(*urls):
    return run_link(WebSocketDialer(EventRecorder(), urls))


async def test_frames_cross_both_ways_in_order_with_no_proxy(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    frames = [b"%d" % n for n in range(500)] + [os.urandom(FRAME_BYTES)]
    async with run_listener() as listener, run_dialer("ws://127.0.0.1:1", listener.label) as dialer:
        for sender, receiver in [(dialer, listener), (listener, dialer)]:
            transport = await sender.events.wait_for_transport()
            assert not transport.shared
            for frame in frames:
                transport.send("", frame)
            assert await receiver.events.receive_frames(len(frames)) == frames


async def test_dialer_reconnects_after_restart_and_resume():
    async with contextlib.AsyncExitStack() as stack:
        async with run_listener() as listener:
            dialer = await stack.enter_async_context(run_dialer(listener.label))
            stale_transport = await dialer.events.wait_for_transport()
        await dialer.events.closed_transports.get()
        stale_transport.send("", b"lost")
        async with run_listener(listener.port) as listener:
            await dialer.events.wait_for_transport()
            dialer.handle_resume()
            (await dialer.events.wait_for_transport()).send("", b"back")
            assert await listener.events.receive_frames() == [b"back"]


async def test_bind_and_connect_failures_are_reported():
    async with run_listener() as listener:
        taken = await get_first_error(
            WebSocketListener(EventRecorder(), "127.0.0.1", listener.port)
        )
    assert "already in use" in taken.message
    assert (
        await get_first_error(WebSocketDialer(EventRecorder(), [listener.label]))
    ).code == "tcp_failed"


async def test_browser_origins_and_oversized_frames_are_rejected():
    async with run_listener() as listener:
        with pytest.raises(InvalidStatus):
            await connect(listener.label, origin="http://page.example", proxy=None)
        async with connect(listener.label, proxy=None) as client:
            with pytest.raises(ConnectionClosedError):
                await client.send(bytes(MAX_INCOMING_BYTES + 1))
                await client.recv()
        assert listener.events.frames.empty()


async def test_connection_limit_evicts_unused_connections_first(monkeypatch):
    monkeypatch.setattr(websocket, "MAX_CONNECTIONS", 3)
    async with run_listener() as listener, run_dialer(listener.label) as member:
        transport = await listener.events.wait_for_transport()
        transport.send("", b"welcome")
        idle_clients = [
            await asyncio.open_connection("127.0.0.1", listener.port) for _ in range(10)
        ]
        async with asyncio.timeout(3):
            for reader, _ in idle_clients[:8]:
                assert await reader.read() == b""
        transport.send("", b"still here")
        assert await member.events.receive_frames(2) == [b"welcome", b"still here"]
        for _, writer in idle_clients:
            writer.close()


async def test_the_backlog_for_a_stalled_reader_is_bounded():
    async with run_listener() as listener:
        stalled = await connect(listener.label, proxy=None)
        transport = await listener.events.wait_for_transport()
        for _ in range(1000):
            transport.send("", bytes(FRAME_BYTES))
        assert (
            MAX_BUFFERED_BYTES // 2
            < transport.sent_frame_count * FRAME_BYTES
            < 2 * MAX_BUFFERED_BYTES
        )
        stalled.transport.abort()


async def test_fragmented_message_is_one_frame():
    async with run_listener() as listener, connect(listener.label, proxy=None) as client:
        await client.send([b"one ", b"frame"])
        assert await listener.events.receive_frames() == [b"one frame"]


async def test_unresponsive_peer_is_disconnected_and_responsive_peer_is_not():
    async with run_listener() as listener:
        with Proxy(listener.port) as proxy:
            async with run_dialer(f"ws://127.0.0.1:{proxy.port}") as dialer:
                transport = await dialer.events.wait_for_transport()
                transport.response_timeout = 0.4
                transport.send("", b"answered only by a pong")
                done, _ = await asyncio.wait([transport.closed], timeout=0.6)
                assert not done
                proxy.black_hole()
                transport.send("", b"lost")
                await asyncio.wait_for(transport.closed, 5)


async def test_direct_listener_closes_connections_that_do_not_authenticate(monkeypatch):
    monkeypatch.setattr(websocket, "HANDSHAKE_TIMEOUT_SECONDS", 1)
    listener = direct_paths.create_listener(EventRecorder(), b"token")
    listening_socket = direct_paths.bind_listener(0, is_loopback_only=True)
    address = listening_socket.getsockname()
    serving = asyncio.create_task(listener.serve(listening_socket))
    offer = direct_paths.DirectOffer([address[0]], address[1], b"token")
    dialer = direct_paths.DirectDialer(EventRecorder(), offer, offer.addresses, lambda _: None, 0)
    reader, writer = await asyncio.open_connection(*address)
    async with run_link(dialer):
        transport = await listener.events.wait_for_transport()
        assert await listener.events.closed_transports.get() is transport
        assert await reader.read() == b""
    writer.close()
    serving.cancel()
    await asyncio.wait([serving])


def test_offer_is_filtered_to_loopback_or_to_routable_addresses():
    addresses = ["127.0.0.1", "::ffff:127.0.0.2", "192.0.2.1", "169.254.1.1", "0.0.0.0", "lab"]
    offer = direct_paths.DirectOffer(addresses, 1, b"")
    assert offer.list_dialable_addresses(is_loopback_only=True) == ["127.0.0.1", "127.0.0.2"]
    assert offer.list_dialable_addresses(is_loopback_only=False) == ["192.0.2.1"]
