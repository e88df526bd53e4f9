"""A loopback proxy that delays both directions: LISTEN_PORT UPSTREAM_PORT MILLISECONDS."""

import asyncio
import sys
import time
from contextlib import suppress


async def forward_with_delay(reader, writer, delay_seconds):
    chunks = asyncio.Queue()

    async def write_when_due():
        with suppress(asyncio.QueueShutDown):
            while True:
                due_at, data = await chunks.get()
                await asyncio.sleep(due_at - time.monotonic())
                writer.write(data)
        writer.close()

    writing = asyncio.create_task(write_when_due())
    with suppress(ConnectionError):
        while data := await reader.read(1 << 20):
            chunks.put_nowait((time.monotonic() + delay_seconds, data))
    chunks.shutdown()
    await writing


async def serve_proxy(listen_port, upstream_port, delay_seconds):
    async def handle_connection(reader, writer):
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", upstream_port)
        await asyncio.gather(
            forward_with_delay(reader, upstream_writer, delay_seconds),
            forward_with_delay(upstream_reader, writer, delay_seconds),
        )

    server = await asyncio.start_server(handle_connection, "127.0.0.1", listen_port)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve_proxy(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]) / 1000))
