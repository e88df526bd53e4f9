"""A round-trip check of a topic. A broker can acknowledge a publish and never deliver it."""

import asyncio
import secrets

from conduit.errors import ConduitError, ErrorCode
from conduit.links.mqtt_connection import MqttConnection
from conduit.links.mqtt_errors import FIRST_FAILURE_CODE, create_publish_error

PROBE_PREFIX = b"conduit-probe/"


class RoundTripProbe:
    """Publishes to a topic that the connection subscribes to, and waits for the delivery."""

    def __init__(self) -> None:
        self._results: dict[bytes, asyncio.Future[int]] = {}

    def handle_payload(self, payload: bytes) -> None:
        """Complete the probe that published `payload`, if it is still waiting."""
        if (result := self._results.get(payload)) and not result.done():
            result.set_result(0)

    async def verify_round_trip(self, connection: MqttConnection, topic: str) -> None:
        """Publish a probe to `topic`, and raise unless the broker delivers it back."""
        payload = PROBE_PREFIX + secrets.token_hex(8).encode()
        result = self._results[payload] = asyncio.get_running_loop().create_future()
        is_acknowledged = False

        def handle_ack(reason_code: int) -> None:
            nonlocal is_acknowledged
            is_acknowledged = True
            if reason_code >= FIRST_FAILURE_CODE and not result.done():
                result.set_result(reason_code)

        connection.publish(topic, payload, handle_ack)
        try:
            failure_code = await connection.wait_for_response(result, "response to a publish")
        except ConduitError:
            if connection.closed.done() or not is_acknowledged:
                raise
            raise ConduitError(
                ErrorCode.PROBE_LOST,
                f"{connection.label} accepted a publish to {topic} but did not deliver it.",
                hint="Let this user read and write that topic in the broker's ACL.",
            ) from None
        finally:
            del self._results[payload]
        if failure_code:
            raise create_publish_error(connection.label, topic, failure_code)
