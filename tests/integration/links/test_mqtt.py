"""The MQTT link against real brokers."""

import asyncio
import contextlib
import os
import signal
import socket
import time

import pytest

from conduit.limits import FRAME_BYTES
from conduit.links.base import MAX_BUFFERED_BYTES
from conduit.links.mqtt_packets import MqttVersion, Will
from conduit.links.retry import classify_connect_error
from tests.support.brokers import Server, amqtt, broker, find_program, free_port
from tests.support.links import (
    NODE_A,
    NODE_B,
    create_mqtt_link,
    get_first_error,
    run_link,
    wait_until,
)

needs_mosquitto = pytest.mark.needs("mosquitto")


@contextlib.asynccontextmanager
async def connect_two_links(url):
    """Yield the first link's transport and the second link's recorder."""
    async with run_link(create_mqtt_link(url)) as a, run_link(create_mqtt_link(url, NODE_B)) as b:
        await b.events.wait_for_transport()
        yield await a.events.wait_for_transport(), b.events


async def send_and_wait_for_ack(transport, to, frame):
    accepted = asyncio.Event()
    transport.send(to, frame, accepted.set)
    await asyncio.wait_for(accepted.wait(), 30)


@needs_mosquitto
@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("websockets", [False, True])
async def test_order_holds_across_qos_levels_beyond_receive_maximum(tmp_path, tls, websockets):
    frames = [b"%d" % n for n in range(40)] + [os.urandom(FRAME_BYTES), b"last"]
    accepted = []
    with broker(tmp_path, tls=tls, websockets=websockets, max_inflight_messages=3) as server:
        async with connect_two_links(server.url) as (transport, receiver):
            for n, frame in enumerate(frames):
                transport.send(NODE_B, frame, (lambda n=n: accepted.append(n)) if n % 2 else None)
            assert await receiver.receive_frames(len(frames)) == frames
            await wait_until(lambda: accepted == list(range(1, len(frames), 2)))


async def test_falls_back_to_mqtt_3_1_1(tmp_path):
    with amqtt(tmp_path) as server:
        async with run_link(create_mqtt_link(server.url)) as link:
            await link.wait_until_ready()
            assert link.session.connection.version is MqttVersion.V3_1_1
            await send_and_wait_for_ack(await link.events.wait_for_transport(), NODE_A, b"hello")
            assert await link.events.receive_frames() == [b"hello"]


@pytest.mark.needs("nats-server")
async def test_nats_serves_as_a_broker(tmp_path):
    port = free_port()
    config = tmp_path / "nats.conf"
    config.write_text(
        f'server_name: one\nlisten: "127.0.0.1:-1"\njetstream {{store_dir: "{tmp_path}"}}\n'
        f'mqtt {{listen: "127.0.0.1:{port}"}}\n'
    )
    with Server([find_program("nats-server"), "-c", config], port, tmp_path) as server:
        async with connect_two_links(server.url) as (transport, receiver):
            transport.send(NODE_B, b"quick")
            await send_and_wait_for_ack(transport, NODE_B, b"held")
            assert await receiver.receive_frames(2) == [b"quick", b"held"]


@needs_mosquitto
async def test_nagle_algorithm_is_disabled(tmp_path):
    with broker(tmp_path) as server:
        async with connect_two_links(server.url) as (transport, receiver):
            durations = []
            for _ in range(21):
                start = time.monotonic()
                transport.send(NODE_B, b"one")
                transport.send(NODE_B, b"two")
                await receiver.receive_frames(2)
                durations.append(time.monotonic() - start)
            assert sorted(durations)[10] < 0.03


@needs_mosquitto
async def test_resumed_session_delivers_backlog_after_transport_opens(tmp_path):
    with broker(tmp_path) as server:
        async with run_link(create_mqtt_link(server.url, NODE_B)) as b:
            await b.wait_until_ready()
        frames = [b"%d" % n for n in range(300)]
        async with run_link(create_mqtt_link(server.url)) as a:
            transport = await a.events.wait_for_transport()
            for frame in frames:  # The link is cancelled next, and must flush them.
                transport.send(NODE_B, frame, lambda: None)
        async with run_link(create_mqtt_link(server.url, NODE_B)) as b:
            assert await b.events.receive_frames(300) == frames
            assert b.session.connection.session_present


async def test_resubscribes_after_broker_restart(tmp_path):
    with broker(tmp_path) as server:
        async with run_link(create_mqtt_link(server.url)) as link:
            stale_transport = await link.events.wait_for_transport()
            server.kill()
            await wait_until(lambda: link.last_error)
            assert not link.up
            stale_transport.send(NODE_A, b"lost")
            await asyncio.to_thread(server.start)
            (await link.events.wait_for_transport()).send(NODE_A, b"found")
            assert await link.events.receive_frames() == [b"found"]
            assert link.last_error is None


async def test_fails_over_to_next_address(tmp_path):
    with broker(tmp_path) as first, broker(tmp_path) as second:
        async with run_link(
            create_mqtt_link(f"mqtt://127.0.0.1:1,{first.url},{second.url}")
        ) as link:
            await link.wait_until_ready()
            await link.events.wait_for_transport()
            first.kill()
            await link.events.wait_for_transport()
            assert link.session.connection.label == second.url


@needs_mosquitto
async def test_login(tmp_path):
    with broker(tmp_path, users={"me": "p@ss,word"}) as server:
        wrong = await get_first_error(create_mqtt_link(server.url.replace("//", "//me:hunter2@")))
        assert wrong.code == "broker_refused"
        assert "hunter2" not in wrong.message
        async with run_link(
            create_mqtt_link(server.url.replace("//", "//me:p%40ss%2Cword@"))
        ) as link:
            await link.wait_until_ready()


@needs_mosquitto
async def test_certificates_are_verified(tmp_path, monkeypatch):
    with broker(tmp_path, tls=True) as server, broker(tmp_path) as plain:
        bare = server.url.partition("?")[0]
        for url, expected_text in [
            (bare, "?ca=PATH"),
            (server.url.replace("127.0.0.1", "localhost"), "Use a host name or address"),
            (f"{bare}?ca={tmp_path}/absent", "No certificate"),
            (plain.url.replace("mqtt", "mqtts"), "serves TLS"),
            (bare.replace("mqtts", "mqtt"), "needs mqtts://"),
            (plain.url.replace("mqtt", "ws"), "scheme"),
        ]:
            assert expected_text in (await get_first_error(create_mqtt_link(url))).message
        monkeypatch.setenv("SSL_CERT_FILE", str(server.ca_file))
        async with run_link(create_mqtt_link(bare)) as link:
            await link.wait_until_ready()


async def test_failures_below_mqtt_name_their_layer():
    assert (await get_first_error(create_mqtt_link("mqtt://127.0.0.1:1"))).code == "tcp_failed"
    assert classify_connect_error(socket.gaierror(), "mqtt://lab").code == "dns_failed"


@needs_mosquitto
@pytest.mark.parametrize(("grant", "code"), [("write", "probe_lost"), ("read", "broker_refused")])
async def test_probe_detects_acl_that_blocks_delivery(tmp_path, grant, code):
    with broker(tmp_path, acl=f"topic {grant} conduit/#\n") as server:
        link = create_mqtt_link(server.url, timeout=0.7)
        assert (await get_first_error(link)).code == code
        assert link.events.opened_transports.empty()


@needs_mosquitto
async def test_a_refused_publish_is_reported_and_never_accepted(tmp_path):
    with broker(tmp_path, acl=f"topic readwrite conduit/1/{NODE_A}\n") as server:
        async with run_link(create_mqtt_link(server.url)) as link:
            accepted = []
            (await link.events.wait_for_transport()).send(
                NODE_B, b"denied", lambda: accepted.append(True)
            )
            await wait_until(lambda: link.last_error)
            assert (link.last_error.code, accepted) == ("broker_refused", [])


@needs_mosquitto
async def test_frames_fit_an_announced_packet_limit(tmp_path):
    with broker(tmp_path, max_packet_size=5000) as server:
        async with connect_two_links(server.url) as (transport, receiver):
            assert 4900 < transport.max_frame < 5000
            transport.send(NODE_B, bytes(6000))
            await send_and_wait_for_ack(transport, NODE_B, bytes(transport.max_frame))
            assert await receiver.receive_frames() == [bytes(transport.max_frame)]


@needs_mosquitto
async def test_duplicate_client_id_backs_off_and_is_reported(tmp_path):
    with broker(tmp_path) as server:
        async with (
            run_link(create_mqtt_link(server.url)) as one,
            run_link(create_mqtt_link(server.url)) as two,
        ):
            await wait_until(
                lambda: any(
                    x.last_error and x.last_error.code == "duplicate_client" for x in (one, two)
                )
            )
            assert one.events.opened_transports.qsize() < 10


@needs_mosquitto
async def test_backlog_is_bounded_and_resume_reconnects(tmp_path):
    with broker(tmp_path) as server:
        async with run_link(create_mqtt_link(server.url)) as link:
            await link.events.wait_for_transport()
            os.kill(server.pid, signal.SIGSTOP)
            frame = bytes(FRAME_BYTES)
            taken = sum(link.session.connection.publish("nobody", frame) for _ in range(1000))
            assert MAX_BUFFERED_BYTES // 2 < taken * FRAME_BYTES < 2 * MAX_BUFFERED_BYTES
            link.handle_resume()
            await asyncio.wait_for(link.events.closed_transports.get(), 2)
            os.kill(server.pid, signal.SIGCONT)
            (await link.events.wait_for_transport()).send(NODE_A, b"awake")
            assert await link.events.receive_frames() == [b"awake"]


@needs_mosquitto
async def test_keepalive_detects_unresponsive_broker(tmp_path):
    with broker(tmp_path) as server:
        async with run_link(create_mqtt_link(server.url, keepalive=1)) as link:
            await link.wait_until_ready()
            os.kill(server.pid, signal.SIGSTOP)
            await wait_until(lambda: link.last_error)
            assert link.last_error.code == "link_lost"


@needs_mosquitto
async def test_the_will_fires_on_a_lost_connection_but_not_on_a_clean_exit(tmp_path):
    def run_with_will(payload):
        return run_link(create_mqtt_link(server.url, will=Will(f"conduit/1/{NODE_B}", payload)))

    with broker(tmp_path) as server:
        async with run_link(create_mqtt_link(server.url, NODE_B)) as watcher:
            await watcher.wait_until_ready()
            async with run_with_will(b"left") as link:
                await link.wait_until_ready()
            async with run_with_will(b"vanished") as link:
                await link.wait_until_ready()
                link.handle_resume()
                assert await watcher.events.receive_frames() == [b"vanished"]
