"""Open mode's use of its broker across connections: subscriptions, and size-checked publishes."""

import asyncio
import contextlib
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any

from conduit.bridges.open_mqtt.payloads import MAX_PAYLOAD_BYTES
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.links.mqtt import PayloadSizeLimit
from conduit.links.mqtt_connection import AckCallback, MqttConnection
from conduit.links.mqtt_errors import (
    FIRST_FAILURE_CODE,
    NO_MATCHING_SUBSCRIBERS,
    create_publish_error,
)
from conduit.links.mqtt_packets import topic_matches


class Purpose(Enum):
    """Why the bridge subscribes to a filter."""

    MESSAGES = auto()
    """Requests or responses, at QoS 1, so that the broker queues them."""
    STATE = auto()
    """Retained cards and presence."""
    MONITORING = auto()
    """Near misses. These are optional, and yield to the others at a subscription limit."""


class BrokerClient:
    """Keeps the broker's subscriptions equal to `get_filters()`.

    `refusals` maps each required filter that the broker refused to its error. `is_stopping`
    returns True once the bridge is cancelled, after which no callback may use the store.
    """

    def __init__(
        self,
        label: str,
        get_filters: Callable[[], dict[str, Purpose]],
        is_stopping: Callable[[], bool],
    ) -> None:
        self.label = label
        self.refusals: dict[str, ConduitError] = {}
        self._get_filters = get_filters
        self._is_stopping = is_stopping
        self._connection: MqttConnection | None = None
        self._subscribed: dict[str, Purpose] = {}
        self._refused_optional: set[str] = set()
        self._size_limit = PayloadSizeLimit(MAX_PAYLOAD_BYTES)
        self._lock = asyncio.Lock()

    @property
    def is_connected(self) -> bool:
        return self._connection is not None and not self._connection.closed.done()

    def set_connection(self, connection: MqttConnection | None) -> None:
        self._connection = connection
        if connection:
            self._size_limit.record_disconnect()
            self._subscribed, self.refusals, self._refused_optional = {}, {}, set()

    def is_subscribed(self, topic_filter: str) -> bool:
        return topic_filter in self._subscribed

    async def sync_subscriptions(self) -> None:
        async with self._lock:
            connection, filters = self._connection, self._get_filters()
            if connection is None or not self.is_connected:
                return
            self.refusals = {name: self.refusals[name] for name in self.refusals if name in filters}
            if obsolete := [name for name in self._subscribed if name not in filters]:
                await self._unsubscribe(obsolete)
                self.refusals.clear()  # The broker may have capacity for them now.
                self._refused_optional.clear()
            optional = [name for name in filters if filters[name] is Purpose.MONITORING]
            required = [name for name in filters if filters[name] is not Purpose.MONITORING]
            refused = await self._subscribe(connection, required, filters)
            if refused and (evicted := [name for name in optional if name in self._subscribed]):
                await self._unsubscribe(evicted)
                for name in refused:
                    self.refusals.pop(name, None)
                await self._subscribe(connection, refused, filters)
            await self._subscribe(connection, optional, filters)

    async def _subscribe(
        self, connection: MqttConnection, names: list[str], filters: dict[str, Purpose]
    ) -> list[str]:
        """Subscribe to each of `names` that has not been tried, and return those refused."""
        subscribed, refused = self._subscribed, []

        async def subscribe(name: str, purpose: Purpose) -> None:
            is_optional = purpose is Purpose.MONITORING
            try:
                qos = int(purpose is Purpose.MESSAGES)
                await connection.subscribe(name, qos, no_local=is_optional)
                subscribed[name] = purpose
            except ConduitError as error:
                if error.code != ErrorCode.BROKER_REFUSED:
                    connection.abort(error)
                elif is_optional:
                    self._refused_optional.add(name)
                else:
                    self.refusals[name] = error
                    refused.append(name)

        tried = {*subscribed, *self.refusals, *self._refused_optional}
        await asyncio.gather(*(subscribe(n, filters[n]) for n in names if n not in tried))
        return refused

    async def _unsubscribe(self, names: list[str]) -> None:
        for name in names:
            self._subscribed.pop(name, None)
        if names and self._connection:
            with contextlib.suppress(ConduitError):
                await self._connection.unsubscribe(names)

    def get_size_error(self, topic: str, payload: bytes) -> ConduitError | None:
        """Return the error for a `payload` that is too large to publish to `topic`."""
        max_size, connection = self._size_limit.max_size, self._connection
        if connection and connection.max_packet and not connection.fits_packet(topic, payload):
            max_size = min(max_size, connection.max_packet)
        elif len(payload) <= max_size:
            return None
        return ConduitError(
            ErrorCode.TOO_LARGE,
            f"The payload is {len(payload):,} bytes, and open mode's limit on this broker is "
            f"{max_size:,}.",
            hint="Paired nodes have no such limit.",
            example=Example("invite"),
        )

    def get_ack_error(self, topic: str, reason_code: int) -> ConduitError | None:
        """Return the error that a PUBACK with `reason_code` means, if any."""
        if reason_code >= FIRST_FAILURE_CODE:
            return create_publish_error(self.label, topic, reason_code)
        if reason_code != NO_MATCHING_SUBSCRIBERS:
            return None
        return ConduitError(
            ErrorCode.NO_SUBSCRIBERS,
            f'The broker reported "No matching subscribers" for {topic}, so no client received it.',
            hint="Start the peer, or make its subscription, its card and --topic agree.",
        )

    def publish(
        self, topic: str, payload: bytes, on_ack: AckCallback | None = None, retain: bool = False
    ) -> bool:
        """Publish at QoS 1. Return False if the payload was dropped."""
        callback = partial(self._handle_ack, len(payload), on_ack)
        if not (self._connection and self._connection.publish(topic, payload, callback, retain)):
            return False
        if len(payload) > self._size_limit.confirmed_size:
            self._size_limit.record_attempt(len(payload))
        return True

    def _handle_ack(self, size: int, on_ack: AckCallback | None, reason_code: int) -> None:
        if size > self._size_limit.confirmed_size:
            self._size_limit.record_ack(size)
        if on_ack and not self._is_stopping():
            on_ack(reason_code)

    async def publish_and_wait(self, topic: str, payload: bytes) -> int | None:
        """Return the PUBACK's reason code, or None if the connection ends first."""
        connection = self._connection
        ack: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        if connection is None or not self.publish(topic, payload, ack.set_result):
            return None
        futures: list[asyncio.Future[Any]] = [ack, connection.closed]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        return ack.result() if ack.done() else None

    async def publish_unmonitored(self, topic: str, payload: bytes) -> int | None:
        """Like `publish_and_wait`, but this client's monitoring does not count as a subscriber."""
        monitors = [
            name
            for name, purpose in self._subscribed.items()
            if purpose is Purpose.MONITORING and topic_matches(name, topic)
        ]
        if not monitors:
            return await self.publish_and_wait(topic, payload)
        async with self._lock:
            await self._unsubscribe(monitors)
            reason_code = await self.publish_and_wait(topic, payload)
        await self.sync_subscriptions()
        return reason_code
