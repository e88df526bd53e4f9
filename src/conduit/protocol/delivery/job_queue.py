"""The unread requests of one served agent, in the order in which they may start."""

from collections import deque
from collections.abc import Callable, Container, Iterator

from conduit.model.message import MessageRecord, UnreadKind
from conduit.protocol.storage import Storage

_MAX_CACHED_MESSAGES = 1024  # A longer stream holds only row ids.
_TEAM = ""

type StreamKey = tuple[str, str]


def is_dispatchable(message: MessageRecord, mailbox: str) -> bool:
    """Return whether `message` is unread in `mailbox`, and is of a kind that handlers take."""
    envelope = message.envelope
    return (
        message.unread_kind == UnreadKind.REQUEST
        and envelope.recipient == mailbox
        and not (envelope.question and envelope.is_for_requester)
    )


class JobQueue:
    """One first-in, first-out stream for each sender.

    The team's streams start in order of arrival. The team and each guest take turns, so that no
    guest's backlog delays the others. All the agent names of one guest share a stream.
    """

    def __init__(self, storage: Storage, mailbox: str, is_guest: Callable[[str], bool]) -> None:
        self._storage = storage
        self._mailbox = mailbox
        self._is_guest = is_guest
        self.streams: dict[StreamKey, deque[MessageRecord | int]] = {}
        self._last_turns: dict[str, int] = {}  # By party: _TEAM, or a guest's node id.
        self._turn = 0
        for row_id, source_node_id, sender in storage.iter_unread_keys(mailbox):
            self._get_stream(source_node_id, sender).append(row_id)

    def enqueue(self, message: MessageRecord) -> None:
        stream = self._get_stream(message.source_node_id, message.envelope.sender)
        stream.append(message if len(stream) < _MAX_CACHED_MESSAGES else message.row_id)

    def enqueue_first(self, message: MessageRecord) -> None:
        self._get_stream(message.source_node_id, message.envelope.sender).appendleft(message)

    def select_stream(self, blocked: Container[StreamKey]) -> StreamKey | None:
        """Return the stream whose turn it is."""
        if len(self.streams) == 1:
            key = next(iter(self.streams))
            return None if key in blocked else key
        candidates = (key for key in self.streams if key not in blocked)
        return min(candidates, key=self._get_priority, default=None)

    def peek(self, key: StreamKey) -> MessageRecord | None:
        """Return the head of a stream. If that is no longer unread, drop it and return None."""
        stream = self.streams[key]
        head = stream[0]
        message = self._storage.get_message(head) if isinstance(head, int) else head
        if message is None or not is_dispatchable(message, self._mailbox):
            self.pop(key)
            return None
        stream[0] = message
        return message

    def iter_from_tail(self, message: MessageRecord) -> Iterator[MessageRecord]:
        """Yield the other unread requests of `message`'s stream, newest first."""
        key = self._get_key(message.source_node_id, message.envelope.sender)
        for entry in reversed(self.streams.get(key, ())):
            other = self._storage.get_message(entry) if isinstance(entry, int) else entry
            if other and other is not message and is_dispatchable(other, self._mailbox):
                yield other

    def pop(self, key: StreamKey) -> None:
        """Remove the head of a stream, which ends its party's turn."""
        stream = self.streams[key]
        stream.popleft()
        if not stream:
            del self.streams[key]
        self._turn += 1
        self._last_turns[_TEAM if key[1] else key[0]] = self._turn

    def _get_priority(self, key: StreamKey) -> tuple[int, int]:
        head = self.streams[key][0]
        last_turn = self._last_turns.get(_TEAM if key[1] else key[0], 0)
        return last_turn, head if isinstance(head, int) else head.sequence

    def _get_stream(self, source_node_id: str, sender: str) -> deque[MessageRecord | int]:
        if stream := self.streams.get((source_node_id, sender)):
            return stream
        return self.streams.setdefault(self._get_key(source_node_id, sender), deque())

    def _get_key(self, source_node_id: str, sender: str) -> StreamKey:
        return source_node_id, "" if self._is_guest(source_node_id) else sender
