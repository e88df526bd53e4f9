"""Sending a job's output to a client that waits for it, no faster than the client reads."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Protocol

import msgspec

from conduit.api.framing import Event, OutputEvent
from conduit.model import states
from conduit.model.message import MessageRecord
from conduit.model.output import OutputCursor
from conduit.node.scheduler import Scheduler
from conduit.node.spooling import create_spooled_line
from conduit.node.subscriptions import EventSink
from conduit.protocol.engine import Engine
from conduit.protocol.events import OutputReceived
from conduit.protocol.storage import Storage

_POLL_INTERVAL_SECONDS = 1.0


class OutputSink(EventSink, Protocol):
    """A client connection."""

    def send_line(self, line: object) -> None: ...
    def after_write(self, callback: Callable[[], None]) -> None: ...


class OutputFollower(msgspec.Struct, eq=False):
    """One call with `stream`."""

    message: MessageRecord
    sink: OutputSink
    call_id: str
    cursor: OutputCursor
    spool_directory: str
    timer: asyncio.TimerHandle | None = None
    is_writing: bool = False  # The last event has not reached the client's socket yet.
    on_drained: Callable[[], None] | None = None  # Set once the wait is over.


class OutputFollowers:
    """Polls the engine for each follower, with one poll open at a time."""

    def __init__(self, engine: Engine, storage: Storage, scheduler: Scheduler) -> None:
        self._engine = engine
        self._storage = storage
        self._scheduler = scheduler
        self._by_row_id: dict[int, list[OutputFollower]] = {}

    def add(self, follower: OutputFollower) -> None:
        self._by_row_id.setdefault(follower.message.row_id, []).append(follower)

    def finish(self, follower: OutputFollower, on_drained: Callable[[], None]) -> None:
        """The wait is over. Send the output that exists, and then call `on_drained`."""
        message, follower.on_drained = follower.message, on_drained
        was_read = any(state == states.READ for state, _ in message.history)
        is_reachable = self._engine.is_node_online(message.destination_node_id)
        if message.state == states.ANSWERED or not (was_read and is_reachable):
            self.remove(follower)
        else:
            self._poll(follower)

    def remove(self, follower: OutputFollower) -> None:
        followers = self._by_row_id.get(follower.message.row_id, [])
        if follower not in followers:
            return
        followers.remove(follower)
        if not followers:
            del self._by_row_id[follower.message.row_id]
        if follower.timer:
            follower.timer.cancel()
        if follower.message.state == states.ANSWERED and follower.cursor.offset:
            create_event = partial(self._create_remainder_event, follower)
            follower.sink.send_line(create_spooled_line(create_event, follower.spool_directory))
        if follower.on_drained:
            follower.on_drained()

    def handle_changes(self, messages: list[MessageRecord]) -> None:
        for message in messages if self._by_row_id else ():
            for follower in self._by_row_id.get(message.row_id, ()):
                if message.state == states.READ and not follower.on_drained:
                    self._poll(follower)

    def handle_output(self, event: OutputReceived) -> None:
        for follower in list(self._by_row_id.get(event.message.row_id, ())):
            if follower.cursor != event.cursor or follower.is_writing:
                continue
            if event.text and event.offset in (0, follower.cursor.offset):
                follower.sink.send_event("output", _advance(follower, event.offset, event.text))
                follower.is_writing = True
                follower.sink.after_write(self._create_write_callback(follower))
            elif follower.on_drained:
                self.remove(follower)

    def _create_write_callback(self, follower: OutputFollower) -> Callable[[], None]:
        def continue_polling() -> None:
            follower.is_writing = False
            if follower in self._by_row_id.get(follower.message.row_id, ()):
                self._scheduler.call_guarded(self._poll, follower)

        return continue_polling

    def _poll(self, follower: OutputFollower) -> None:
        if follower.timer:
            follower.timer.cancel()
        follower.timer = self._scheduler.loop.call_later(
            _POLL_INTERVAL_SECONDS, self._scheduler.call_guarded, self._on_timer, follower
        )
        if not follower.is_writing:
            can_wait = not follower.on_drained
            self._engine.poll_output(follower.message, follower.cursor, can_wait=can_wait)

    def _on_timer(self, follower: OutputFollower) -> None:
        if follower.on_drained:
            self.remove(follower)
        else:
            self._poll(follower)

    def _create_remainder_event(self, follower: OutputFollower) -> Event | None:
        """Return the part of the result that `follower` has not been sent, if there is any."""
        result = self._storage.get_result(follower.message)
        if result.lstrip().startswith(b'"'):
            data = msgspec.json.decode(result, type=str).encode()
            prefix = data[: follower.cursor.offset].decode(errors="ignore")
            offset = (
                follower.cursor.offset if OutputCursor().advance(prefix) == follower.cursor else 0
            )
            if offset == 0 or offset < len(data):
                return Event("output", _advance(follower, offset, data[offset:].decode()))
        return None


def _advance(follower: OutputFollower, offset: int, text: str) -> OutputEvent:
    """Move `follower`'s cursor past `text`, and return the event that carries it."""
    follower.cursor = (follower.cursor if offset else OutputCursor()).advance(text)
    return OutputEvent(follower.call_id, text, offset, str(follower.cursor))
