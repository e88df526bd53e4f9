"""The clients that asked to be told of every change to the messages or the directory."""

from collections.abc import Callable
from typing import Protocol

from conduit.api.framing import MailEvent
from conduit.model.message import MessageRecord


class EventSink(Protocol):
    """A client's connection, as the parts that send it events see it."""

    def send_event(self, name: str, data: object) -> None:
        """Write an event after the next commit."""


class Subscriptions:
    """The topics of `listen`, and the adapters' own listeners."""

    def __init__(self) -> None:
        self._topics: dict[EventSink, frozenset[str]] = {}
        self._directory_listeners: list[Callable[[], None]] = []

    def subscribe(self, sink: EventSink, topics: frozenset[str]) -> None:
        """Replace `sink`'s topics. With none, forget it."""
        self._topics[sink] = topics
        if not topics:
            del self._topics[sink]

    def add_directory_listener(self, listener: Callable[[], None]) -> None:
        self._directory_listeners.append(listener)

    def remove_directory_listener(self, listener: Callable[[], None]) -> None:
        self._directory_listeners.remove(listener)

    def handle_changes(self, messages: list[MessageRecord]) -> None:
        if self._topics:
            self._publish("mail", MailEvent([message.row_id for message in messages]))

    def handle_directory_change(self) -> None:
        self._publish("roster", {})
        for listener in self._directory_listeners:
            listener()

    def _publish(self, topic: str, data: object) -> None:
        for sink, topics in self._topics.items():
            if topic in topics:
                sink.send_event(topic, data)
