"""The interface between the node and every link."""

from typing import Protocol

from conduit import limits
from conduit.links.connector import Connector
from conduit.model.transport import Transport

MAX_INCOMING_BYTES = 2 * limits.FRAME_BYTES
"""The largest packet that a link accepts: one frame, plus a topic and a broker's headers."""

MAX_BUFFERED_BYTES = 32 * limits.MIB
"""A transport drops frames while its send buffer exceeds this. The protocol retransmits them."""


class LinkEvents(Protocol):
    """The callbacks of a link's owner. A link calls them on the event loop's thread."""

    def opened(self, link: Link, transport: Transport) -> None: ...

    def received(self, transport: Transport, frame: bytes) -> None: ...

    def closed(self, transport: Transport) -> None: ...


class Link(Connector):
    """A configured connection, which creates a `Transport` each time it connects."""

    kind: str

    def __init__(self, label: str, events: LinkEvents) -> None:
        super().__init__(label)
        self.events = events
