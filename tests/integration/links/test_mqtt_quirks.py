"""Broker failures, injected by a proxy in front of a real broker."""

import asyncio
import contextlib

import pytest

from tests.support.brokers import broker
from tests.support.links import NODE_A, create_mqtt_link, get_first_error, run_link


@contextlib.asynccontextmanager
async def run_proxy(port, transform):
    """`transform` maps each client chunk to the bytes to forward, or None to disconnect."""

    async def forward(reader, writer, change):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while (data := await reader.read(1 << 20)) and (data := change(data)) is not None:
                writer.write(data)

    async def relay(reader, writer):
        from_broker, to_broker = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(
            forward(reader, to_broker, transform), forward(from_broker, writer, bytes)
        )

    with contextlib.closing(await asyncio.start_server(relay, "127.0.0.1", 0)) as server:
        yield f"mqtt://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def test_frames_shrink_under_a_limit_that_is_not_announced(tmp_path):
    with broker(tmp_path) as server:
        async with (
            run_proxy(server.port, lambda data: data if len(data) < 40_000 else None) as url,
            run_link(create_mqtt_link(url)) as link,
        ):
            sizes = []
            while (transport := await link.events.wait_for_transport()).max_frame > 40_000:
                sizes.append(transport.max_frame)
                transport.send(NODE_A, bytes(transport.max_frame))
            transport.send(NODE_A, bytes(transport.max_frame))
            assert await link.events.receive_frames() == [bytes(32 * 1024)]
            assert sizes == [128 * 1024, 128 * 1024, 64 * 1024]


async def test_a_late_suback_fails_the_attempt(tmp_path):
    subscribe = 0x82
    with broker(tmp_path) as server:
        async with run_proxy(
            server.port, lambda data: b"" if data[0] == subscribe else data
        ) as url:
            error = await get_first_error(create_mqtt_link(url, timeout=1))
    assert "no response to a subscription" in error.message


@pytest.mark.needs("mosquitto")
async def test_publishes_in_flight_stay_within_receive_maximum(tmp_path):
    discarded, filled, reconnected = bytearray(), asyncio.Event(), asyncio.Event()

    def discard_publishes(data):
        if not discarded and b"frame" not in data:
            return data
        discarded.extend(data)
        if discarded.count(b"frame") >= 3:
            filled.set()
        if b"MQTT" in data:
            reconnected.set()
        return b""

    with broker(tmp_path, max_inflight_messages=3) as server:
        async with (
            run_proxy(server.port, discard_publishes) as url,
            run_link(create_mqtt_link(url)) as link,
        ):
            transport = await link.events.wait_for_transport()
            for _ in range(10):
                transport.send(NODE_A, b"frame", lambda: None)
            await filled.wait()  # The link's own probe may occupy a window slot at first.
            link.handle_resume()
            await reconnected.wait()
    assert discarded.count(b"frame") == 3
