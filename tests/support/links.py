"""Runs a link without a node, and records its events."""

import asyncio
import contextlib
from dataclasses import replace

from conduit.links.mqtt import MqttLink

NODE_A, NODE_B = "a" * 32, "b" * 32
TIMEOUT_SECONDS = 30


class EventRecorder:
    """A `LinkEvents` that puts each event in a queue."""

    def __init__(self):
        self.opened_transports = asyncio.Queue()
        self.closed_transports = asyncio.Queue()
        self.frames = asyncio.Queue()
        self._open_transports = []

    def opened(self, link, transport):
        self._open_transports.append(transport)
        self.opened_transports.put_nowait(transport)

    def received(self, transport, frame):
        is_open = transport in self._open_transports
        self.frames.put_nowait(frame if is_open else "a frame on a closed transport")

    def closed(self, transport):
        self._open_transports.remove(transport)
        self.closed_transports.put_nowait(transport)

    async def wait_for_transport(self):
        return await asyncio.wait_for(self.opened_transports.get(), TIMEOUT_SECONDS)

    async def receive_frames(self, count=1):
        async with asyncio.timeout(TIMEOUT_SECONDS):
            return [await self.frames.get() for _ in range(count)]


def create_mqtt_link(url, node_id=NODE_A, **options):
    link = MqttLink(EventRecorder(), url, node_id, f"client-{node_id[0]}")
    link.session.options = replace(link.session.options, **options)
    return link


@contextlib.asynccontextmanager
async def run_link(link):
    task = asyncio.create_task(link.run())
    try:
        yield link
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def get_first_error(link):
    async with run_link(link):
        with contextlib.suppress(Exception):
            await asyncio.wait_for(link.wait_until_ready(), TIMEOUT_SECONDS)
        assert not link.up
        return link.last_error


async def assert_frame_returns(url):
    """Connect to the broker at `url`, and send a frame to the link's own topic."""
    async with run_link(create_mqtt_link(url)) as link:
        await link.wait_until_ready()
        (await link.events.wait_for_transport()).send(NODE_A, b"frame")
        assert await link.events.receive_frames() == [b"frame"]
        return link.session.connection


async def wait_until(condition):
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while not condition():
            await asyncio.sleep(0.01)
