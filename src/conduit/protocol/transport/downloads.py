"""Receiving what exceeds a frame: attachments, and the fragments of large items."""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from hashlib import blake2b
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec

from conduit import limits
from conduit.errors import ConduitError, ErrorCode
from conduit.model.message import Attachment, AttachmentSet
from conduit.protocol.environment import Environment
from conduit.protocol.events import FileTask
from conduit.protocol.storage import AttachmentStorage, RecordKind
from conduit.protocol.transport.uploads import (
    MAX_FRAGMENTED_ITEMS,
    TRANSFER_WINDOW_BYTES,
    get_request_prefix,
)
from conduit.protocol.wire import codec
from conduit.protocol.wire import items as wire

_MAX_FRAGMENTED_ITEM_BYTES = limits.PARAMS_BYTES + 2 * limits.MIB
_MAX_DOWNLOADS = 1024
_RESERVED_DISK_BYTES = 64 * limits.MIB
_ABANDONED_SECONDS = 2 * 24 * 3600
_UNCLAIMED_SECONDS = 30.0


class _Phase(Enum):
    """The state of one download."""

    PROBING = auto()  # Finding out how much is on disk from an earlier attempt.
    RECEIVING = auto()
    FINISHING = auto()  # Checking the hashes, and syncing.
    DONE = auto()


class _Reservation(msgspec.Struct, array_like=True):
    """The stored record of an incomplete download."""

    size: int
    started_at: float
    is_claimed: bool  # False while only an offer has named the files.


class _Download:
    """The files of one request or reply."""

    def __init__(self, prefix: str, attachments: AttachmentSet) -> None:
        self.prefix = prefix
        self.attachments = attachments
        self.phase = _Phase.PROBING
        self.received: list[int] = []  # The bytes of each file that have arrived.
        self.written: list[int] = []
        self.unwritten: list[tuple[int, int, bytes]] = []  # The file's index, an offset and data.
        self.is_writing = False
        self.error: ConduitError | None = None
        self.retry: Callable[[], None] | None = None  # None until a message claims the files.
        self.active_at = 0.0  # When it began, or last received a chunk.

    def can_continue_as(self, attachments: AttachmentSet) -> bool:
        """The hashes of `attachments` may differ only until the check of the hashes begins."""
        if self.phase in (_Phase.PROBING, _Phase.RECEIVING):
            return self.attachments.directory_name == attachments.directory_name
        return self.attachments == attachments


class DownloadQueue:
    """The transfers from one peer."""

    def __init__(
        self, environment: Environment, node_id: str, on_acks_ready: Callable[[], None]
    ) -> None:
        self._environment = environment
        self._node_id = node_id
        self._on_acks_ready = on_acks_ready
        self._downloads: dict[str, _Download] = {}
        self._fragments: dict[str, bytearray] = {}
        self._acks: dict[str, int] = {}
        self._probe_ack: wire.LossProbeAck | None = None
        self._unwritten_bytes = 0
        for directory_name, reservation in self._load_reservations().items():
            if not reservation.is_claimed:
                self._delete_directory(directory_name)

    def locate_files(
        self, prefix: str, files: list[Attachment], transfer_id: str = ""
    ) -> AttachmentSet:
        """Return the directory for `files`: the same each time they are offered, so they resume.

        A `transfer_id` identifies the content in place of the hashes, which an offer lacks.
        """
        contents = [(file.name, file.size, transfer_id or file.sha256) for file in files]
        identity = msgspec.msgpack.encode((self._node_id, prefix, contents))
        return AttachmentSet(blake2b(identity, digest_size=16).hexdigest(), files)

    def prefetch_files(self, prefix: str, attachments: AttachmentSet) -> None:
        """Request the files of a message that has yet to arrive. Unclaimed, they are deleted."""
        if prefix not in self._downloads:
            self._start(prefix, attachments)
            self._reserve(attachments, is_claimed=False)
            self.handle_timer()

    def handle_timer(self) -> None:
        clock = self._environment.clock
        for download in [download for download in self._downloads.values() if not download.retry]:
            if clock.now >= (deadline := download.active_at + _UNCLAIMED_SECONDS):
                self._discard(download)
            else:
                clock.schedule_timer(deadline)

    def claim_files(
        self, prefix: str, attachments: AttachmentSet, retry: Callable[[], None]
    ) -> bool:
        """Return whether all files are verified and durable. The caller must then store them.

        Otherwise request what is missing, and call `retry` once this has a definite outcome.
        Raises a ConduitError, with `disk_full` if the condition is temporary.
        """
        download = self._downloads.get(prefix)
        if download is None or not download.can_continue_as(attachments):
            download = self._start(prefix, attachments)
        download.attachments = attachments  # Those of an offer had no hashes.
        if not download.retry:
            self._reserve(attachments, is_claimed=True)
        download.retry = retry
        self._finish_if_complete(download)
        if download.phase != _Phase.DONE:
            self._ack_all(download)
            return False
        if download.error:
            raise download.error
        self._put_reservation(attachments.directory_name, None)
        return True

    def get_reserved_bytes(self, excluded: AttachmentSet | None) -> int:
        """Return the full size of this peer's incomplete downloads, those of earlier runs too."""
        total, now = 0, self._environment.clock.now
        for directory_name, reservation in self._load_reservations().items():
            if now - reservation.started_at > _ABANDONED_SECONDS:
                self._delete_directory(directory_name)
            elif not (excluded and excluded.directory_name == directory_name):
                total += reservation.size
        return total

    def discard_request(self, sender: str, request_id: str) -> None:
        """Delete the partial files of a request that was withdrawn."""
        for prefix, download in list(self._downloads.items()):
            if prefix == get_request_prefix(sender, request_id, prefix.rpartition("/")[2]):
                self._discard(download)

    def discard_all(self) -> None:
        self._downloads.clear()
        for directory_name in self._load_reservations():
            self._delete_directory(directory_name)

    def dequeue_acks(self) -> list[wire.Item]:
        acks: list[wire.Item] = [wire.ChunkAck(key, offset) for key, offset in self._acks.items()]
        if self._probe_ack:
            acks.append(self._probe_ack)
        self._acks, self._probe_ack = {}, None
        return acks

    def acknowledge_probe(self, ack: wire.LossProbeAck) -> None:
        """Send `ack` after the chunks that have arrived so far are written and acknowledged."""

        def release_ack(_: object) -> None:
            self._probe_ack = ack
            self._on_acks_ready()

        # The first task follows the running write, and the second the write that that one starts.
        self._submit(lambda files: None, lambda _: self._submit(lambda files: None, release_ack))

    def receive_chunk(self, chunk: wire.Chunk) -> Any:
        """Store `chunk`. If it completes a fragmented item, return that item."""
        if chunk.total_size:
            return self._receive_fragment(chunk)
        prefix, _, index_text = chunk.key.rpartition("/")
        download = self._downloads.get(prefix)
        if not (download and download.phase == _Phase.RECEIVING and index_text.isdecimal()):
            return None
        index = int(index_text)
        if index >= len(download.received) or self._unwritten_bytes > 4 * TRANSFER_WINDOW_BYTES:
            return None
        file, offset = download.attachments.files[index], download.received[index]
        if data := _get_continuation(chunk, offset, file.size):
            download.received[index] += len(data)
            download.active_at = self._environment.clock.now
            self._unwritten_bytes += len(data)
            download.unwritten.append((index, offset, data))
            self._write_next(download)
        else:
            self._ack(chunk.key, download.written[index])
        return None

    def receive_abort(self, abort: wire.TransferAbort) -> None:
        download = self._downloads.get(abort.key.rpartition("/")[0])
        if download and download.phase == _Phase.RECEIVING:
            self._delete_directory(download.attachments.directory_name)
            cause = "The sending node cannot read its copy of an attachment."
            self._end(download, ConduitError(ErrorCode.DAMAGED_FILE, cause, hint="Send it again."))

    def _start(self, prefix: str, attachments: AttachmentSet) -> _Download:
        download = self._downloads[prefix] = _Download(prefix, attachments)
        download.active_at = self._environment.clock.now
        if len(self._downloads) > _MAX_DOWNLOADS:
            del self._downloads[next(iter(self._downloads))]
        self._submit(
            lambda files: (files.get_sizes(attachments), files.get_free_bytes()),
            partial(self._on_probed, download),
        )
        return download

    def _discard(self, download: _Download) -> None:
        del self._downloads[download.prefix]
        self._delete_directory(download.attachments.directory_name)

    def _on_probed(self, download: _Download, result: tuple[list[int], int] | OSError) -> None:
        if self._is_obsolete(download, result):
            return
        assert not isinstance(result, OSError)
        sizes, free_bytes = result
        files = download.attachments.files
        download.written = [min(size, file.size) for size, file in zip(sizes, files, strict=True)]
        download.received = list(download.written)
        missing_bytes = download.attachments.total_size - sum(download.written)
        if missing_bytes and missing_bytes + _RESERVED_DISK_BYTES > free_bytes:
            self._end(download, _create_disk_error("it has no room for the files"))
            return
        download.phase = _Phase.RECEIVING
        self._ack_all(download)
        self._finish_if_complete(download)

    def _write_next(self, download: _Download) -> None:
        """Write all that has arrived in one task, since a task costs more than a chunk's write."""
        if download.is_writing or not download.unwritten:
            return
        chunks, download.unwritten, download.is_writing = download.unwritten, [], True
        attachments = download.attachments

        def write_chunks(files: AttachmentStorage) -> None:
            for index, group in groupby(chunks, key=itemgetter(0)):
                _, offsets, parts = zip(*group, strict=True)
                files.write(
                    attachments.directory_name,
                    attachments.files[index],
                    offsets[0],
                    b"".join(parts),
                )

        self._submit(write_chunks, partial(self._on_written, download, chunks))

    def _on_written(
        self, download: _Download, chunks: list[tuple[int, int, bytes]], result: object
    ) -> None:
        download.is_writing = False
        if self._is_obsolete(download, result):
            self._unwritten_bytes -= sum(len(data) for *_, data in (*chunks, *download.unwritten))
            return
        for index, _, data in chunks:
            self._unwritten_bytes -= len(data)
            download.written[index] += len(data)
            self._ack(f"{download.prefix}/{index}", download.written[index])
        self._write_next(download)
        self._finish_if_complete(download)

    def _finish_if_complete(self, download: _Download) -> None:
        is_complete = sum(download.written) == download.attachments.total_size
        if is_complete and download.retry and download.phase == _Phase.RECEIVING:
            download.phase = _Phase.FINISHING
            self._submit(
                lambda files: files.finish(download.attachments),
                partial(self._on_finished, download),
            )

    def _on_finished(self, download: _Download, result: Attachment | OSError | None) -> None:
        if self._is_obsolete(download, result):
            return
        error = None
        if isinstance(result, Attachment):
            self._put_reservation(download.attachments.directory_name, None)
            cause = f"{result.name!r} does not match its hash."
            error = ConduitError(ErrorCode.DAMAGED_FILE, cause, hint="Send it again.")
        self._end(download, error)

    def _is_obsolete(self, download: _Download, result: object) -> bool:
        """Return whether to ignore a task's `result`. An `OSError` ends the download."""
        if self._downloads.get(download.prefix) is not download:
            return True
        if isinstance(result, OSError):
            self._end(download, _create_disk_error(result.strerror or "an I/O error"))
        return isinstance(result, OSError)

    def _end(self, download: _Download, error: ConduitError | None) -> None:
        download.phase, download.error = _Phase.DONE, error
        if download.retry:
            download.retry()
        self._downloads.pop(download.prefix, None)

    def _ack_all(self, download: _Download) -> None:
        for index, offset in enumerate(download.written):
            self._ack(f"{download.prefix}/{index}", offset)

    def _ack(self, key: str, offset: int) -> None:
        self._acks[key] = offset
        self._on_acks_ready()

    def _submit(
        self, run: Callable[[AttachmentStorage], Any], on_done: Callable[[Any], None] | None = None
    ) -> None:
        self._environment.submit_file_task(FileTask(run, on_done))

    def _load_reservations(self) -> dict[str, _Reservation]:
        records = self._environment.storage.get_records(RecordKind.DOWNLOAD, f"{self._node_id}/")
        return {
            key.partition("/")[2]: msgspec.json.decode(value, type=_Reservation)
            for key, value in records.items()
        }

    def _reserve(self, attachments: AttachmentSet, *, is_claimed: bool) -> None:
        reservation = _Reservation(attachments.total_size, self._environment.clock.now, is_claimed)
        self._put_reservation(attachments.directory_name, msgspec.json.encode(reservation))

    def _put_reservation(self, directory_name: str, value: bytes | None) -> None:
        key = f"{self._node_id}/{directory_name}"
        self._environment.storage.put_record(RecordKind.DOWNLOAD, key, value)

    def _delete_directory(self, directory_name: str) -> None:
        self._put_reservation(directory_name, None)
        self._submit(lambda files: files.delete(directory_name))

    def _receive_fragment(self, chunk: wire.Chunk) -> Any:
        if chunk.total_size > _MAX_FRAGMENTED_ITEM_BYTES:
            return None
        if chunk.offset and chunk.key not in self._fragments:
            return None
        buffer = self._fragments.pop(chunk.key, None) or bytearray()
        buffer += _get_continuation(chunk, len(buffer), chunk.total_size)
        self._ack(chunk.key, len(buffer))
        if len(buffer) >= chunk.total_size:
            item = codec.decode_item(buffer)
            return None if isinstance(item, wire.Chunk) else item
        self._fragments[chunk.key] = buffer
        if len(self._fragments) > MAX_FRAGMENTED_ITEMS + 1:
            del self._fragments[next(iter(self._fragments))]
        return None


def _get_continuation(chunk: wire.Chunk, offset: int, size: int) -> bytes:
    """Return the part of `chunk` from `offset` up to `size`, or nothing if there is a gap."""
    if chunk.offset > offset or offset >= size:
        return b""
    return chunk.data[offset - chunk.offset : size - chunk.offset]


def _create_disk_error(reason: str) -> ConduitError:
    cause = f"The receiving node cannot store the files: {reason}."
    return ConduitError(ErrorCode.DISK_FULL, cause, hint="Free some space on its disk.")
