"""A long-lived MQTT session: successive connections, with failover between addresses."""

import asyncio
from collections import deque
from typing import Protocol

from conduit.errors import ConduitError, ErrorCode
from conduit.links.broker_url import Broker, BrokerAddress
from conduit.links.mqtt_connection import MqttConnection
from conduit.links.mqtt_login import connect_to_broker
from conduit.links.mqtt_packets import MqttOptions
from conduit.links.retry import STABLE_CONNECTION_SECONDS, Reconnector

_FLAPPING_THRESHOLD = 3


class MqttSessionHandler(Protocol):
    """The callbacks of a session's owner."""

    def handle_message(self, topic: str, payload: bytes, retained: bool) -> None:
        """Process a message. A resumed session delivers some before `prepare_connection`."""

    async def prepare_connection(self, connection: MqttConnection) -> None:
        """Subscribe, because the broker may have lost the session. An error fails the address."""

    def handle_connected(self, connection: MqttConnection) -> None: ...

    def handle_disconnected(self, connection: MqttConnection) -> None:
        """`connection` has ended or is closing. If it is closing, publishes are still flushed."""

    def set_status(self, error: ConduitError) -> None: ...


class MqttSession:
    """Keeps one connection to `broker` open, and reports it to `handler`."""

    def __init__(self, broker: Broker, options: MqttOptions, handler: MqttSessionHandler) -> None:
        self.options = options
        self.connection: MqttConnection | None = None
        self._addresses = deque(broker.list_endpoints())
        self._handler = handler
        self._reconnector = Reconnector()
        self._short_connection_count = 0

    async def run(self) -> None:
        await self._reconnector.run(self._run_connection, self._handler.set_status)

    def handle_resume(self) -> None:
        if self.connection:
            self.connection.abort()
        self._reconnector.handle_resume()

    @property
    def flapping_error(self) -> ConduitError | None:
        """The likely cause of consecutive short connections, even while one is established."""
        if self._short_connection_count < _FLAPPING_THRESHOLD or self._is_stable():
            return None
        return ConduitError(
            ErrorCode.DUPLICATE_CLIENT,
            f"{self._addresses[0].label} repeatedly disconnects this node just after it connects, "
            "most likely because another client has the same id.",
            hint="If this home was copied to another machine, stop one of the two nodes.",
        )

    def _is_stable(self) -> bool:
        return self._reconnector.get_uptime() >= STABLE_CONNECTION_SECONDS

    async def _run_connection(self) -> None:
        connection = self.connection = await self._connect_to_any_address()
        self._reconnector.mark_connected()
        try:
            self._handler.handle_connected(connection)
            error = await asyncio.shield(connection.closed)
        finally:
            self._handler.handle_disconnected(connection)
            self.connection = None
            await connection.close()
        self._short_connection_count = 0 if self._is_stable() else self._short_connection_count + 1
        raise self.flapping_error or error

    async def _connect_to_any_address(self) -> MqttConnection:
        errors = []
        for _ in range(len(self._addresses)):
            try:
                return await self._connect(self._addresses[0])
            except ConduitError as error:
                errors.append(error)
                self._addresses.rotate(-1)
        self._short_connection_count = 0  # An outage explains the earlier disconnections.
        # A server that responded and refused is more informative than an unreachable one.
        raise next((error for error in errors if not error.retriable), errors[0])

    async def _connect(self, address: BrokerAddress) -> MqttConnection:
        connection = await connect_to_broker(address, self.options, self._handler.handle_message)
        try:
            await self._handler.prepare_connection(connection)
        except BaseException:
            connection.abort()
            raise
        return connection
