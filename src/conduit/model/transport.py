"""The interface between the protocol and a live connection."""

from collections.abc import Callable
from typing import Protocol


class Transport(Protocol):
    """One live connection. A reconnect creates a new transport."""

    shared: bool
    """True for a broker, which reaches many nodes. False for a point-to-point connection."""

    max_frame: int
    """The size in bytes of the largest frame that `send` accepts."""

    def send(self, to: str, frame: bytes, accepted: Callable[[], None] | None = None) -> None:
        """Pass `frame` toward the node with id `to`, in order, without blocking or raising.

        A frame may be lost, since the protocol retransmits. `accepted` asks a broker to hold the
        frame for an absent node, and is called only if the broker acknowledges that.
        """
