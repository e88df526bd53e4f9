"""A commit log's file for a store in memory."""

from conduit.platform.durable_file import BLOCK_BYTES


class MemoryLogFile:
    """It outlasts `close`, as a file outlasts a crash."""

    def __init__(self):
        self._content = bytearray()

    def read(self):
        return bytes(self._content)

    def write(self, offset, data):
        end = offset + len(data) + -len(data) % BLOCK_BYTES
        self._content[offset:end] = data.ljust(end - offset, b"\0")
        return end

    def truncate(self):
        self._content.clear()

    def close(self):
        pass
