"""A proxy in front of a real broker that imposes the limits of hosted brokers."""

import contextlib
import socket
import threading
import time

PUBLISH, SUBSCRIBE, UNSUBSCRIBE, CONNACK = 3, 8, 10, 2


def read_packet(stream):
    """Return one packet's fixed header and body, or raise `EOFError`."""
    header, length = stream.read(1), 0
    for shift in range(0, 28, 7):
        if not (digit := stream.read(1)):
            raise EOFError
        header += digit
        length |= (digit[0] & 0x7F) << shift
        if digit[0] < 0x80:
            break
    return header, stream.read(length)


class RateLimiter:
    """A token bucket that holds `burst` tokens."""

    def __init__(self, rate, burst):
        self._rate, self._burst, self._tokens = rate, burst, burst
        self._updated_at = time.monotonic()

    def _refill(self):
        now = time.monotonic()
        self._tokens = min(self._burst, self._tokens + (now - self._updated_at) * self._rate)
        self._updated_at = now

    def try_acquire(self, cost):
        self._refill()
        if self._tokens < cost:
            return False
        self._tokens -= cost
        return True

    def acquire(self, cost):
        self._refill()
        self._tokens -= cost
        time.sleep(max(0, -self._tokens / self._rate))


class MqttProxy:
    """Each limit applies to one MQTT 5 client.

    Args:
        connack: A CONNACK body that replaces the broker's.
        max_subscriptions: Further subscriptions are refused with Quota exceeded.
        publish_rate: Publishes per second. The proxy stops reading while a client exceeds it.
        byte_rate: Published bytes per second, enforced likewise.
        drop_excess: Discard publishes above `publish_rate`, as EMQX 5.9 and AWS IoT Core do.
        should_drop: A function of a publish's body that returns True to acknowledge and lose it.
    """

    def __init__(
        self,
        broker_port,
        *,
        connack=None,
        max_subscriptions=None,
        publish_rate=None,
        byte_rate=None,
        drop_excess=False,
        should_drop=None,
    ):
        self.published_byte_count = 0
        self._broker_port = broker_port
        self._connack = connack
        self._max_subscriptions = max_subscriptions
        self._publish_rate = publish_rate
        self._byte_rate = byte_rate
        self._drop_excess = drop_excess
        self._should_drop = should_drop
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"mqtt://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._accept_clients, daemon=True).start()
        return self

    def __exit__(self, *_):
        _shut_down(self._listener)
        self._listener.close()

    def _accept_clients(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client):
        write_lock = threading.Lock()

        def reply(packet):
            with write_lock:
                client.sendall(packet)

        with client, socket.socket() as broker:
            if broker.connect_ex(("127.0.0.1", self._broker_port)):
                return
            for connection in (client, broker):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            downstream = threading.Thread(
                target=self._relay_downstream, args=[broker, client, reply], daemon=True
            )
            downstream.start()
            with contextlib.suppress(OSError, EOFError), client.makefile("rb") as stream:
                self._relay_upstream(stream, broker, reply)
            _shut_down(broker)
            downstream.join()

    def _relay_downstream(self, broker, client, reply):
        with contextlib.suppress(OSError, EOFError), broker.makefile("rb") as stream:
            while True:
                header, body = read_packet(stream)
                if header[0] >> 4 == CONNACK and self._connack:
                    header, body = bytes([0x20, len(self._connack)]), self._connack
                reply(header + body)
        _shut_down(client)

    def _relay_upstream(self, stream, broker, reply):
        subscriptions = set()
        publishes = self._publish_rate and RateLimiter(self._publish_rate, self._publish_rate)
        bandwidth = self._byte_rate and RateLimiter(self._byte_rate, self._byte_rate)
        while True:
            header, body = read_packet(stream)
            packet_type, reason_code = header[0] >> 4, None
            if packet_type == PUBLISH:
                self.published_byte_count += len(body)
                if bandwidth:
                    bandwidth.acquire(len(body))
                if publishes and not self._drop_excess:
                    publishes.acquire(1)
                elif publishes and not publishes.try_acquire(1):
                    reason_code = b"\x97"
                if self._should_drop and self._should_drop(body):
                    reason_code = b"\x00"
                if reason_code and header[0] & 0x06:
                    offset = 2 + int.from_bytes(body[:2])
                    reply(b"\x40\x03" + body[offset : offset + 2] + reason_code)
            elif packet_type == SUBSCRIBE and self._max_subscriptions:
                if len(subscriptions | {body[5:-1]}) > self._max_subscriptions:
                    reason_code = b"\x97"
                    reply(b"\x90\x04" + body[:2] + b"\0" + reason_code)
                else:
                    subscriptions.add(body[5:-1])
            elif packet_type == UNSUBSCRIBE:
                subscriptions = {
                    name for name in subscriptions if len(name).to_bytes(2) + name not in body
                }
            if reason_code is None:
                broker.sendall(header + body)


def _shut_down(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
