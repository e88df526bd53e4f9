"""A position in a job's streamed output."""

from typing import NamedTuple
from zlib import crc32

from conduit.errors import ConduitError, ErrorCode


class OutputCursor(NamedTuple):
    """The length and CRC-32 of the output read so far. A rerun with other output fails the CRC."""

    offset: int = 0
    checksum: int = 0

    @classmethod
    def parse(cls, text: str) -> OutputCursor:
        """Read the form that `str` gives. The empty text is the start."""
        offset, _, checksum = (text or "0-0").partition("-")
        if not (offset.isdecimal() and checksum.isdecimal() and len(text) < 20):
            cause = "`cursor` must come from an `output` event."
            raise ConduitError(ErrorCode.INVALID_REQUEST, cause)
        return cls(int(offset), int(checksum))

    def __str__(self) -> str:
        return f"{self.offset}-{self.checksum}"

    def advance(self, text: str) -> OutputCursor:
        data = text.encode()
        return OutputCursor(self.offset + len(data), crc32(data, self.checksum))
