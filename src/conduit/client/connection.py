"""The blocking connection to the node. The CLI uses it, so it needs only the standard library."""

import json
import time
lazy from collections.abc import Callable, Mapping
lazy from typing import Any, Self

from conduit.client import requests, startup
from conduit.client.retry import RETRY_DELAY_SECONDS, RetryPolicy
from conduit.errors import ConduitError
from conduit.home import Home
from conduit.model.exact_json import decode_json, encode_json
from conduit.platform.local_socket import BlockingSocket, is_access_denied

_READ_BYTES = 1 << 18


class Connection:
    """Makes one call at a time, and repeats it if the node restarts.

    With `exact_numbers`, a number that a float would alter is returned as an `ExactNumber`.
    Without `starts_node`, a call to a stopped node raises `node_unavailable`.
    """

    def __init__(
        self, home: Home | None = None, *, exact_numbers: bool = True, starts_node: bool = True
    ) -> None:
        self.home = home or Home()
        self._starts_node = starts_node
        self.on_event: Callable[[str, Any], None] | None = None
        self._decode: Callable[[bytes], Any] = decode_json if exact_numbers else json.loads
        self._socket: BlockingSocket | None = None
        self._input = bytearray()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def call(self, operation: str, fields: Mapping[str, Any] | None = None) -> Any:
        """Return the `data` of the node's response, or raise its error."""
        request = {**(fields or {}), "type": operation, "id": "1"}
        line = _encode_request(request)
        policy = RetryPolicy(request, time.monotonic())
        is_open_ended = bool(request.get("bundle"))  # The node scales its wait with the files.
        while True:
            try:
                if self._socket or self._connect(policy):
                    timeout = policy.get_response_timeout(time.monotonic())
                    return self._exchange(line, None if is_open_ended else timeout)
            except TimeoutError:
                raise policy.create_unknown_outcome_error() from None
            except OSError as error:
                if is_access_denied(error):
                    denial = startup.create_access_denied_error(self.home, error)
                    raise policy.convert_connect_error(denial) from None
            except ConduitError as error:
                if not policy.is_transient(error):
                    raise
            policy.record_failure(time.monotonic())
            if policy.is_exhausted(time.monotonic()):
                raise policy.create_unknown_outcome_error()
            time.sleep(RETRY_DELAY_SECONDS)
            if (timeout_field := policy.get_remaining_timeout(time.monotonic())) is not None:
                line = _encode_request(request | {"timeout": timeout_field})

    def ack_leases(self, row_ids: list[int] | None) -> None:
        """Mark leased messages as read. Call this only once they have been output."""
        if row_ids:
            self.call("confirm", {"numbers": row_ids})

    def read_event(self) -> tuple[str, Any]:
        """Block until the next event, and return its name and data. Raises OSError on closure."""
        assert self._socket
        self._socket.settimeout(None)
        event = self._read_line(self._socket)
        return event["id"], event["data"]

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None
        self._input.clear()

    def get_session_requests(self) -> list[dict[str, Any]]:
        """Return the requests that restore per-connection state after reconnecting."""
        return []

    def _connect(self, policy: RetryPolicy) -> bool:
        try:
            if not self._starts_node:
                self._socket = startup.connect_without_starting(self.home)
            elif policy.may_start_stopped_node(time.monotonic()):
                self._socket = startup.connect(self.home)
            else:
                self._socket = startup.reconnect(self.home)
        except ConduitError as error:
            raise policy.convert_connect_error(error) from None
        except OSError as error:
            raise policy.convert_connect_error(startup.create_start_error(error)) from None
        if self._socket is None:
            return False
        try:
            for request in self.get_session_requests():
                timeout = policy.get_response_timeout(time.monotonic())
                self._exchange(_encode_request(request), timeout)
        except ConduitError:
            self.close()
            raise
        return True

    def _exchange(self, line: bytes, timeout: float | None) -> Any:
        connection = self._socket
        assert connection
        try:
            connection.settimeout(timeout)
            connection.sendall(line)
            while (response := self._read_line(connection))["type"] == "event":
                if self.on_event:
                    self.on_event(response["id"], response["data"])
        except BaseException:
            # Otherwise the next call would read this call's late response as its own. Closing also
            # makes the node release any message that the response leases.
            self.close()
            raise
        if response.get("status") == "error":
            raise ConduitError.from_json(response["error"])
        return response.get("data")

    def _read_line(self, connection: BlockingSocket) -> dict[str, Any]:
        searched_length = 0
        while (end := self._input.find(b"\n", searched_length)) < 0:
            searched_length = len(self._input)
            if not (data := connection.recv(_READ_BYTES)):
                raise ConnectionResetError
            self._input += data
        line: dict[str, Any] = self._decode(self._input.take_bytes(end + 1))
        return line


def _encode_request(request: dict[str, Any]) -> bytes:
    try:
        text = encode_json(request, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
        line = text.encode() + b"\n"
    except (ValueError, TypeError, RecursionError) as error:
        raise requests.convert_encoding_error(error) from None
    if len(line) > requests.MAX_LINE_BYTES:
        raise requests.create_size_error(len(line))
    return line
