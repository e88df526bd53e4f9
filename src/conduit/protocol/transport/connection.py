"""This node's connection to one peer: its state, path, keys, queues and timers."""

import math
from collections.abc import Callable
from enum import Enum, auto
from itertools import batched
from typing import NamedTuple

from conduit.model.message import MessageRecord
from conduit.model.transport import Transport
from conduit.protocol.environment import Environment
from conduit.protocol.storage import RecordKind
from conduit.protocol.transport.downloads import DownloadQueue
from conduit.protocol.transport.liveness import (
    KEEPALIVE_SECONDS,
    PEER_TIMEOUT_SECONDS,
    LivenessTracker,
)
from conduit.protocol.transport.outbox import Outbox
from conduit.protocol.transport.window import ACK_DELAY_SECONDS, WINDOW_BYTES, WINDOW_ITEMS
from conduit.protocol.wire import items as wire
from conduit.protocol.wire.key_exchange import FrameCipher, KeyAction

_STALE_REPLY_INTERVAL_SECONDS = 0.2
_ANNOUNCEMENT_INTERVAL_SECONDS = 0.2
_ANNOUNCEMENT_BURST_SECONDS = 2.0
_FIRST_PROBE_DELAY_SECONDS = 0.25
_MIN_STORED_OFFSET_CHANGE = 0.5
_ACK_ENTRY_BYTES = 32
_MAX_PACED_ACK_DELAY_SECONDS = 0.7  # Below the peer's retransmission timeout.


class Path(NamedTuple):
    """A way to a peer."""

    transport: Transport
    relay_node_id: str = ""  # The first node on the way, unless the path is direct.


def _count_intermediaries(path: Path) -> int:
    """Rank a point-to-point path first, a broker second, and a relay last."""
    return 2 if path.relay_node_id else int(path.transport.shared)


class PeerState(Enum):
    """PROBING and ONLINE alternate. REVOKED is final."""

    PROBING = auto()  # No fresh frame has arrived recently, so every path is probed.
    ONLINE = auto()  # `path` is set.
    REVOKED = auto()  # The peer was removed. It is sent only the notice of that.


class ReportAckQueue:
    """The acknowledgements of a peer's reports. They wait briefly for a frame to share."""

    def __init__(self) -> None:
        self._entries: list[tuple[int, int, int]] = []
        self._byte_count = 0
        self.due_at = math.inf

    def add(self, entries: list[tuple[int, int, int]], byte_count: int, now: float) -> None:
        """`byte_count` is the reports' size. Once the peer's window fills, the acks are due."""
        self._entries += entries
        self._byte_count += byte_count
        is_urgent = len(self._entries) >= WINDOW_ITEMS // 4 or self._byte_count > WINDOW_BYTES // 8
        self.due_at = min(self.due_at, now if is_urgent else now + ACK_DELAY_SECONDS)

    def dequeue(self, max_item_size: int) -> list[wire.ReportAck]:
        entries, self._entries, self._byte_count, self.due_at = self._entries, [], 0, math.inf
        batches = batched(entries, max(max_item_size // _ACK_ENTRY_BYTES, 1), strict=False)
        return [wire.ReportAck(list(batch)) for batch in batches]


class PeerConnection:
    """There is no session between nodes: this is only what one node remembers of the other."""

    def __init__(
        self,
        environment: Environment,
        node_id: str,
        cipher: FrameCipher,
        on_transmit: Callable[[MessageRecord], None],
        mark_send_pending: Callable[[], None],
    ) -> None:
        """`mark_send_pending` has the frame builder flush this connection in the next step."""
        self._environment = environment
        self._clock = environment.clock
        self.node_id = node_id
        self.cipher = cipher
        self.mark_send_pending = mark_send_pending
        record = environment.storage.get_record(RecordKind.CLOCK_OFFSET, node_id)
        self._stored_offset = float(record) if record else math.inf
        self.liveness = LivenessTracker(self._clock, float(record) if record else None)
        self.outbox = Outbox(environment, on_transmit, mark_send_pending)
        self.downloads = DownloadQueue(environment, node_id, mark_send_pending)
        self.state = PeerState.PROBING
        self.path: Path | None = None
        self.last_path: Path | None = None
        """Where the last authentic frame came from, fresh or not."""

        self._path_received_at = -math.inf
        self._received_byte_count = 0
        self._online_boot_id = 0
        self._keepalive_deadline = -math.inf  # When a frame is due, even an empty one.
        self._probe_count = 0
        self._stale_reply_at = -math.inf
        self._report_acks = ReportAckQueue()
        self._control_items: list[wire.Item] = []
        self._addressed_frames: list[tuple[Path, list[wire.Item]]] = []
        self._announcements: dict[Path, bytes] = {}  # With the id of the rejected key.
        self._next_announcement_at = -math.inf
        self._last_announcement: tuple[Path | None, bytes, float] = (None, b"", -math.inf)
        self._key_offers: dict[tuple[Path, bool], bytes] = {}  # By path, and whether it was held.

    # Receiving

    def decrypt_data_frame(self, frame: bytes, path: Path) -> bytes | None:
        self._received_byte_count += len(frame)
        try:
            return self.cipher.decrypt_frame(frame)
        except KeyError as error:
            self._request_announcement(path, error.args[0])
            return None

    def receive_key_frame(self, frame: bytes, path: Path) -> None:
        action, rejected_key_id = self.cipher.receive_key_frame(frame)
        if KeyAction.ANNOUNCE in action:
            self._request_announcement(path, rejected_key_id)
        if KeyAction.OFFER in action:
            self._key_offers.clear()
        if KeyAction.RETRANSMIT in action:
            self.last_path = path
            self.outbox.requeue_inflight()
            self.schedule_keepalive(self._clock.now)

    def handle_loss_probe(self, probe: wire.LossProbe) -> None:
        """Release the delayed receipts, so that they precede the probe's ack."""
        self.outbox.handle_timer(math.inf)
        self.mark_send_pending()
        self.downloads.acknowledge_probe(
            wire.LossProbeAck(probe.probe_id, self._received_byte_count)
        )

    def learn_prekey(self, prekey: wire.Prekey) -> None:
        """Adopt a prekey from the peer's profile."""
        if self.cipher.learn_prekey(prekey) and self.state == PeerState.PROBING:
            self.schedule_keepalive(self._clock.now)

    def process_header(self, header: wire.Header, path: Path) -> bool:
        """Take in a data frame's header, before its items. Return whether the frame is fresh."""
        self.last_path = path
        liveness, now = self.liveness, self._clock.now
        if liveness.process_header(header, self._environment.boot_id):
            offset = liveness.clock_offset
            if abs(offset - self._stored_offset) > _MIN_STORED_OFFSET_CHANGE + liveness.rtt:
                self._stored_offset = offset
                value = repr(offset).encode()
                self._environment.storage.put_record(RecordKind.CLOCK_OFFSET, self.node_id, value)
            return True
        # Reply, so that a restarted peer learns our `boot_id`. Replies are rate-limited, because
        # two nodes with the same key would trigger an unbounded reply loop.
        self.schedule_keepalive(max(now, self._stale_reply_at + _STALE_REPLY_INTERVAL_SECONDS))
        self._stale_reply_at = min(self._keepalive_deadline, now + _STALE_REPLY_INTERVAL_SECONDS)
        if self.path and path != self.path and self._keepalive_deadline <= now:
            self.enqueue_frame(path)
        return False

    def prefers_path(self, path: Path, header: wire.Header) -> bool:
        """Return whether a fresh frame from another `path` makes that the path for sending."""
        if self.path is None or self.liveness.boot_id != self._online_boot_id:
            return True
        max_silence = 1.0 if header.is_probe else KEEPALIVE_SECONDS + 2
        is_shorter = _count_intermediaries(path) < _count_intermediaries(self.path)
        return is_shorter or self._clock.now - self._path_received_at > max_silence

    def record_fresh_frame(self, header: wire.Header, path: Path | None) -> bool:
        """Act on a fresh frame, after its items. `path` is None unless it is now the send path.

        Return whether the peer has just come online or restarted.
        """
        now = self._clock.now
        has_returned = self.path is None or self.liveness.boot_id != self._online_boot_id
        if path and path != self.path:
            self.outbox.handle_path_change()  # Otherwise new items would overtake those in flight.
        if path:
            self.state, self.path, self._path_received_at = PeerState.ONLINE, path, now
        if self.path is None:
            return False
        if has_returned or header.is_probe:
            self._online_boot_id, self._probe_count = self.liveness.boot_id, 0
            self.outbox.timer.reset_backoff()
            self.outbox.requeue_inflight()
            self.schedule_keepalive(now)
            self._clock.schedule_timer(now + PEER_TIMEOUT_SECONDS)
        return has_returned

    # State changes

    def mark_offline(self, path_hint: Path | None = None) -> None:
        """Probe every path from now on, including `path_hint`."""
        if self.state == PeerState.ONLINE:
            self.outbox.requeue_inflight()  # So that a broker or a relay holds it.
        self.state, self.path, self.last_path = PeerState.PROBING, None, path_hint or self.last_path
        self._key_offers.clear()
        self.restart_probing(0)

    def restart_probing(self, delay: float) -> None:
        self._probe_count = 0
        self.schedule_keepalive(self._clock.now + delay)

    def revoke(self) -> None:
        self.state, self.path = PeerState.REVOKED, None

    def handle_timer(self) -> bool:
        """Retransmit, and release what was delayed. Return False if an online peer timed out."""
        now = self._clock.now
        self.cipher.handle_timer()
        is_responsive = self.path is None or self._check_timeouts(now)
        self.outbox.handle_timer(now)
        self.downloads.handle_timer()
        due_at = min(self._keepalive_deadline, self._report_acks.due_at)
        if now >= due_at:
            self.mark_send_pending()
        else:
            self._clock.schedule_timer(due_at)
        return is_responsive

    def _check_timeouts(self, now: float) -> bool:
        liveness, timer = self.liveness, self.outbox.timer
        if now >= liveness.alive_at + PEER_TIMEOUT_SECONDS:
            return False
        self._clock.schedule_timer(liveness.alive_at + PEER_TIMEOUT_SECONDS)
        self.outbox.check_for_stall()
        deadline = self.outbox.get_retransmit_deadline(liveness.rtt)
        if now < deadline:
            self._clock.schedule_timer(deadline)
        elif timer.retransmit_count and liveness.last_received_at < timer.last_retransmit_at:
            return False  # The last retransmission brought no frame at all.
        else:
            timer.record_retransmit(now)
            self.outbox.requeue_inflight()
        return True

    # Queueing

    def enqueue_items(self, *items: wire.Item) -> None:
        """Send `items` once, with no retransmission."""
        self._control_items += items
        self.mark_send_pending()

    def enqueue_frame(self, path: Path, *items: wire.Item) -> None:
        """Send one frame on `path`, after whatever else is due in this step."""
        self._addressed_frames.append((path, list(items)))
        self.mark_send_pending()

    def acknowledge_reports(self, entries: list[tuple[int, int, int]], byte_count: int) -> None:
        self._report_acks.add(entries, byte_count, self._clock.now)
        if self._report_acks.due_at <= self._clock.now:
            self.mark_send_pending()
        else:
            self._clock.schedule_timer(self._report_acks.due_at)

    def schedule_keepalive(self, deadline: float) -> None:
        """Send a frame by `deadline`, even an empty one."""
        self._keepalive_deadline = min(self._keepalive_deadline, deadline)
        if self._keepalive_deadline <= self._clock.now:
            self.mark_send_pending()
        else:
            self._clock.schedule_timer(self._keepalive_deadline)

    def _request_announcement(self, path: Path, rejected_key_id: bytes) -> None:
        """Anyone can trigger this with a forged frame, so announcements are rate-limited."""
        now = self._clock.now
        last_path, last_key_id, last_sent_at = self._last_announcement
        is_repeat = (last_path, last_key_id) == (path, rejected_key_id)
        permitted_at = max(self._next_announcement_at, now - _ANNOUNCEMENT_BURST_SECONDS)
        if permitted_at > now or (
            is_repeat and now - last_sent_at < _ANNOUNCEMENT_INTERVAL_SECONDS
        ):
            return
        self._next_announcement_at = permitted_at + _ANNOUNCEMENT_INTERVAL_SECONDS
        self._last_announcement = (path, rejected_key_id, now)
        self._announcements[path] = rejected_key_id
        self.mark_send_pending()

    # Dequeueing, by the frame builder

    def dequeue_announcements(self) -> dict[Path, bytes]:
        announcements, self._announcements = self._announcements, {}
        return announcements

    def dequeue_frames(self) -> list[tuple[Path, list[wire.Item]]]:
        frames, self._addressed_frames = self._addressed_frames, []
        return frames

    def dequeue_control_items(self, max_item_size: int) -> list[wire.Item]:
        items, self._control_items = self._control_items, []
        items += self.downloads.dequeue_acks()
        # While paced, the acks share the next data frame, since each frame counts against a limit.
        due_at = self._report_acks.due_at
        if due_at < math.inf and not (
            self._clock.now < self.outbox.paced_until < due_at + _MAX_PACED_ACK_DELAY_SECONDS
            and self.path
        ):
            items += self._report_acks.dequeue(max_item_size)
        return items

    def take_key_offer(self, offer_frame: bytes, path: Path, *, is_held: bool) -> bool:
        """Return whether `offer_frame` must precede a data frame on `path`, and note it as sent."""
        if self._key_offers.get((path, is_held)) is offer_frame:
            return False
        self._key_offers[path, is_held] = offer_frame
        return True

    def take_keepalive(self, *, has_sent_frame: bool) -> bool:
        """Return whether an empty frame is due, and set the deadline of the next."""
        now = self._clock.now
        is_due = now >= self._keepalive_deadline
        if self.path:
            if is_due or has_sent_frame:
                self._keepalive_deadline = now + KEEPALIVE_SECONDS
            is_due = is_due and not has_sent_frame
        else:
            max_delay = 2 * KEEPALIVE_SECONDS if self.outbox.is_idle else KEEPALIVE_SECONDS / 3
            if is_due:
                delay = _FIRST_PROBE_DELAY_SECONDS * 2 ** min(self._probe_count, 10)
                self._keepalive_deadline, self._probe_count = now + delay, self._probe_count + 1
                # The peer may have restarted since the last probe, and so lack the key.
                self._key_offers.clear()  # Also a held offer, which it may have consumed.
            self._keepalive_deadline = min(self._keepalive_deadline, now + max_delay)
        self._clock.schedule_timer(self._keepalive_deadline)
        return is_due
