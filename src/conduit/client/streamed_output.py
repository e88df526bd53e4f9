"""Reassembling the output that a handler streams. No I/O, and only the standard library."""

lazy from typing import Any


class StreamedOutput:
    """Removes repeats from `output` events, which a repeated call or a rerun sends again."""

    def __init__(self) -> None:
        self.cursor = ""
        """Pass this to the next `wait`, so that the node does not resend the output."""
        self._received = bytearray()

    @property
    def is_empty(self) -> bool:
        return not self._received

    def add_event(self, event: dict[str, Any]) -> tuple[str, bool]:
        """Return the text to show, and whether it replaces all that was shown before."""
        self.cursor = event["cursor"]
        return self._merge(event["text"].encode(), event["offset"])

    def add_result(self, result: Any) -> tuple[str, bool]:
        """Like `add_event`, for the final `result`. A string result is the whole output."""
        if not isinstance(result, str):
            return "", False
        data = result.encode()
        if len(data) < len(self._received):
            self._received = bytearray(data)
            return result, True
        return self._merge(data, 0)

    def _merge(self, data: bytes, offset: int) -> tuple[str, bool]:
        overlap = self._received[offset : offset + len(data)]
        if data.startswith(overlap):
            new_data = data[len(overlap) :]
            self._received += new_data
            return new_data.decode(), False
        self._received[offset:] = data  # A rerun has diverged from the earlier run.
        return self._received.decode(), True
