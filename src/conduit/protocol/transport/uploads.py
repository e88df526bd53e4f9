"""Sending what exceeds a frame: attachments, and the fragments of large items.

The recipient acknowledges the bytes that it has, so a transfer resumes from there after any loss.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial

from conduit import limits
from conduit.model.message import Attachment, AttachmentSet
from conduit.protocol.environment import Environment
from conduit.protocol.events import FileTask
from conduit.protocol.wire.items import Chunk, ChunkAck, TransferAbort

TRANSFER_WINDOW_BYTES = 2 * limits.MIB
MAX_FRAGMENTED_ITEMS = 4
GROWING_ROW_ID = -1
"""Marks the upload of a file that is still being copied, and so has no message yet."""
_READ_BYTES = 512 * limits.KIB
_GROWTH_POLL_SECONDS = 0.005


def get_request_prefix(sender: str, request_id: str, transfer_id: str) -> str:
    """Return what the transfer keys of a request's files have before `/INDEX`."""
    return f"request/{sender}/{request_id}/{transfer_id}"


def get_reply_prefix(sender: str, request_id: str) -> str:
    return f"answer/{sender}/{request_id}"


class Upload:
    """One transfer. The bytes from `acked_offset` to `loaded_offset` occupy the window."""

    def __init__(self, key: str, size: int, row_id: int, data: bytes | None = None) -> None:
        """`data` is the encoded item to fragment, or None for a file."""
        self.key = key
        self.size = size
        self.row_id = row_id  # Of the message that it belongs to, or zero.
        self.data = data
        self.file: tuple[str, Attachment] | None = None  # With the name of its directory.
        # A file is sent only on request, once the recipient has checked the contract.
        self.is_requested = data is not None
        self.loaded_offset = 0
        self.sent_offset = 0
        self.acked_offset = 0
        self.paused_until = 0.0  # It has caught up with the copying of its file.


class UploadQueue:
    """The transfers to one peer."""

    def __init__(self, environment: Environment, on_data_ready: Callable[[], None]) -> None:
        self._environment = environment
        self._on_data_ready = on_data_ready
        self.uploads: dict[str, Upload] = {}
        self.last_progress_at = -math.inf
        self._window_bytes = TRANSFER_WINDOW_BYTES
        self._block_bytes = _READ_BYTES
        self._blocks: deque[tuple[Upload, int, bytes | None]] = deque()  # None: unreadable.

    @property
    def is_at_fragment_limit(self) -> bool:
        count = sum(upload.data is not None for upload in self.uploads.values())
        return count >= MAX_FRAGMENTED_ITEMS

    def get_sent_bytes(self) -> int:
        """Return how many bytes have left this node, and are not yet acknowledged."""
        return sum(upload.sent_offset - upload.acked_offset for upload in self.uploads.values())

    def set_byte_limit(self, window_bytes: int, block_bytes: int) -> None:
        self._window_bytes, self._block_bytes = window_bytes, min(block_bytes, _READ_BYTES)

    def rewind(self) -> None:
        """Send every unacknowledged byte again."""
        for upload in self.uploads.values():
            upload.loaded_offset = upload.sent_offset = upload.acked_offset

    def add_fragmented_item(self, key: str, data: bytes, row_id: int) -> None:
        self._add(Upload(key, len(data), row_id, data))

    def add_files(self, prefix: str, attachments: AttachmentSet, row_id: int) -> None:
        """Add an upload for each file, or continue the one that began while the file grew."""
        directory_name = attachments.directory_name
        for index, file in enumerate(attachments.files):
            upload = self.uploads.get(key := f"{prefix}/{index}")
            if not (upload and upload.row_id == GROWING_ROW_ID and upload.size == file.size):
                upload = Upload(key, file.size, row_id)
            upload.row_id, upload.file = row_id, (directory_name, file)
            self._add(upload)

    def list_uploads(self, row_id: int) -> list[Upload]:
        return [upload for upload in self.uploads.values() if upload.row_id == row_id]

    def remove(self, row_id: int) -> None:
        for upload in self.list_uploads(row_id):
            del self.uploads[upload.key]

    def clear(self) -> None:
        self.uploads.clear()
        self._blocks.clear()

    def handle_ack(self, ack: ChunkAck) -> Upload | None:
        """Return the transfer that `ack` advances, if any."""
        upload = self.uploads.get(ack.key)
        if upload is None or ack.offset > upload.size:
            return None
        if upload.is_requested and ack.offset <= upload.acked_offset:
            return None
        upload.is_requested, upload.acked_offset = True, ack.offset
        upload.loaded_offset = max(upload.loaded_offset, ack.offset)
        upload.sent_offset = max(upload.sent_offset, ack.offset)
        self.last_progress_at = self._environment.clock.now
        if upload.data is not None and ack.offset == upload.size:
            del self.uploads[ack.key]
        return upload

    def dequeue_chunks(self, chunk_size: int) -> list[Chunk | TransferAbort]:
        """Fill the window, and return the chunks whose data is in memory."""
        self._load_blocks(chunk_size)
        chunks: list[Chunk | TransferAbort] = []
        while self._blocks:
            upload, offset, block = self._blocks.popleft()
            if self.uploads.get(upload.key) is not upload:
                continue
            if block is None:
                chunks.append(TransferAbort(upload.key))
                continue
            if offset > upload.sent_offset:  # It was read before a rewind.
                continue
            upload.sent_offset = max(upload.sent_offset, offset + len(block))
            total_size = 0 if upload.data is None else upload.size
            chunks += (
                Chunk(upload.key, offset + start, total_size, block[start : start + chunk_size])
                for start in range(0, len(block), chunk_size)
            )
        return chunks

    def _add(self, upload: Upload) -> None:
        if not self.uploads:
            self.last_progress_at = self._environment.clock.now
        self.uploads[upload.key] = upload

    def _load_blocks(self, chunk_size: int) -> None:
        """Load a block at a time, always for the transfer with the fewest bytes in flight."""
        requested = [upload for upload in self.uploads.values() if upload.is_requested]
        active = [upload for upload in requested if upload.data is not None][:MAX_FRAGMENTED_ITEMS]
        active += [upload for upload in requested if upload.data is None]
        capacity = self._window_bytes - sum(map(_get_bytes_in_flight, active))
        clock = self._environment.clock
        if pauses := [upload.paused_until for upload in active if upload.paused_until > clock.now]:
            clock.schedule_timer(min(pauses))
            active = [upload for upload in active if upload.paused_until <= clock.now]
        block_size = max(self._block_bytes // chunk_size, 1) * chunk_size
        while capacity > 0 and (active := [up for up in active if up.loaded_offset < up.size]):
            upload = min(active, key=_get_bytes_in_flight)
            offset = upload.loaded_offset
            length = min(block_size, upload.size - offset)
            upload.loaded_offset += length
            capacity -= length
            if upload.data is not None:
                self._blocks.append((upload, offset, upload.data[offset : offset + length]))
            elif upload.file:
                self._read_block(upload, *upload.file, offset, length)

    def _read_block(
        self, upload: Upload, directory_name: str, file: Attachment, offset: int, length: int
    ) -> None:
        is_growing = upload.row_id == GROWING_ROW_ID
        on_done = partial(self._on_block_read, upload, offset, length, is_growing)
        self._environment.submit_file_task(
            FileTask(lambda files: files.read(directory_name, file, offset, length), on_done)
        )

    def _on_block_read(
        self, upload: Upload, offset: int, length: int, was_growing: bool, data: object
    ) -> None:
        block = data if isinstance(data, bytes) and len(data) == length else None
        if block is None and was_growing:
            upload.loaded_offset = max(min(upload.loaded_offset, offset), upload.sent_offset)
            upload.paused_until = self._environment.clock.now + _GROWTH_POLL_SECONDS
        else:
            self._blocks.append((upload, offset, block))
        self._on_data_ready()


def _get_bytes_in_flight(upload: Upload) -> int:
    return upload.loaded_offset - upload.acked_offset
