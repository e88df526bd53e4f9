"""Large params and attachments, with their baselines: a local copy, and paho without conduit."""

import filecmp
import hashlib
import os
import socket
import sys
import threading
import time

import paho.mqtt.client as paho

from benchmarks.testbed import Testbed, run_with_sdk
from benchmarks.timing import TIMEOUT_SECONDS, generate_load, generate_payload
from tests.support.brokers import mosquitto

MIB = 2**20
FILE_BYTES = 256 * MIB
_WORKLOADS = {"64KB": (64_000, 16), "4MB": (4_000_000, 2)}  # Payload bytes, requests in flight.
_CHUNK_BYTES = 128_000
_KEY_BYTES = 32  # The prefix that identifies a paho payload.


def measure_attachment(link):
    """Time the delivery of a file of `FILE_BYTES`, and one hashed and synced copy of it."""
    with Testbed() as testbed:
        source, destination = testbed.start_pair(link)
        path = testbed.directory / "large"
        with path.open("wb") as file:
            for _ in range(FILE_BYTES // MIB):
                file.write(os.urandom(MIB))
            file.flush()
            os.fsync(file.fileno())
        sender = source.agent()

        started_at = time.perf_counter()
        _copy_with_hash(path, testbed.directory / "copy")
        copied_at = time.perf_counter()
        assert sender.send(destination.name, "file", attach=[path]).ok
        send_seconds = time.perf_counter() - copied_at

        received_path = destination.agent().inbox()[0].attachments[0].path
        assert filecmp.cmp(path, received_path, shallow=False)
        return {
            "copy_seconds": copied_at - started_at,
            "send_seconds": send_seconds,
            "megabytes_per_second": FILE_BYTES / send_seconds / 1e6,
        }


def _copy_with_hash(source_path, target_path):
    digest = hashlib.sha256()
    with source_path.open("rb") as source, target_path.open("wb") as target:
        while chunk := source.read(MIB):
            digest.update(chunk)
            target.write(chunk)
        target.flush()
        os.fsync(target.fileno())
    return digest.hexdigest()


def measure_large_params(seconds):
    """Measure megabytes per second. Params are echoed, and only one direction is counted."""
    with Testbed() as testbed:
        source, _ = testbed.start_pair()

        async def measure_rates(call):
            metrics = {}
            for name, (payload_bytes, in_flight) in _WORKLOADS.items():
                started_at = time.perf_counter()
                reply_count = len(await generate_load(call, seconds, in_flight, payload_bytes))
                elapsed = time.perf_counter() - started_at
                metrics[name] = reply_count * payload_bytes / elapsed / 1e6
            return metrics

        return run_with_sdk(source, measure_rates)


def measure_paho(seconds):
    """Measure the same traffic at QoS 1, with no encryption, JSON or disk."""
    with Testbed() as testbed:
        port = testbed.enter_context(mosquitto(testbed.directory, log_type="error")).port
        testbed.start_module(__name__, port)
        expected_replies, window = {}, threading.Semaphore(0)

        def on_reply(_client, _userdata, message):
            if expected_replies.pop(message.payload[:_KEY_BYTES], None) == message.payload:
                window.release()

        client = _connect_client(port, "replies", on_reply)
        client.loop_start()
        testbed.callback(client.loop_stop)
        testbed.callback(client.disconnect)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not window.acquire(timeout=0.1):
            assert time.monotonic() < deadline, "the paho responder did not start"
            expected_replies[b"hello"] = b"hello"
            client.publish("requests/echo", b"hello")

        def measure_rate(topic, body, in_flight, max_seconds, max_bytes=float("inf")):
            while window.acquire(timeout=0.1):
                pass
            window.release(in_flight)
            started_at, sent_bytes = time.perf_counter(), 0
            while sent_bytes < max_bytes and time.perf_counter() - started_at < max_seconds:
                assert window.acquire(timeout=TIMEOUT_SECONDS)
                payload = os.urandom(_KEY_BYTES) + body()
                expected_replies[payload[:_KEY_BYTES]] = _build_reply(topic, payload)
                client.publish(topic, payload, qos=1)
                sent_bytes += len(payload)
            assert all(window.acquire(timeout=TIMEOUT_SECONDS) for _ in range(in_flight))
            return sent_bytes / (time.perf_counter() - started_at) / 1e6

        metrics = {
            name: measure_rate(
                "requests/echo", lambda n=size: generate_payload(n).encode(), in_flight, seconds
            )
            for name, (size, in_flight) in _WORKLOADS.items()
        }
        chunk = os.urandom(_CHUNK_BYTES)
        file_rate = measure_rate("requests/file", lambda: chunk, 16, TIMEOUT_SECONDS, FILE_BYTES)
        return metrics | {"file": file_rate}


def _connect_client(port, topic, on_message):
    client = paho.Client(paho.CallbackAPIVersion.VERSION2, protocol=paho.MQTTv5)
    client.on_socket_open = lambda _, __, s: s.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client.on_connect = lambda *_: client.subscribe(topic, qos=1)
    client.on_message = on_message
    client.connect("127.0.0.1", port)
    return client


def _build_reply(topic, payload):
    return payload if topic == "requests/echo" else payload[:_KEY_BYTES]


def _publish_reply(client, _userdata, message):
    client.publish("replies", _build_reply(message.topic, message.payload), qos=1)


if __name__ == "__main__":
    _connect_client(int(sys.argv[1]), "requests/+", _publish_reply).loop_forever()
