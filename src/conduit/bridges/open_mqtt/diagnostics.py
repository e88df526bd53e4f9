"""What open mode reports to `doctor`: topic mismatches, and counts of dropped publishes."""

import time
from collections import Counter

import msgspec

from conduit.bridges.base import BridgeContext

_STATE_KEY = "findings"
_MAX_WARNINGS = 20
_RETENTION_SECONDS = 24 * 3600


class TopicWarning(msgspec.Struct):
    """A failed publish from `sender` to `recipient`. The field names are persisted."""

    sender: str
    recipient: str
    text: str
    created_at: float = msgspec.field(name="at")


class OpenDiagnostics:
    """A warning lasts for a day, or until a message between the same two agents is delivered."""

    def __init__(self, context: BridgeContext) -> None:
        self._context = context
        self._drop_counts: Counter[str] = Counter()
        stored = context.get_state(_STATE_KEY) or b"[]"
        self._warnings = {
            (warning.sender, warning.recipient): warning
            for warning in msgspec.json.decode(stored, type=list[TopicWarning])
        }

    def count_drop(self, reason: str) -> None:
        self._drop_counts[reason] += 1

    def get_drop_counts(self) -> dict[str, int]:
        return dict(sorted(self._drop_counts.items()))

    def list_warnings(self) -> list[str]:
        cutoff = time.time() - _RETENTION_SECONDS
        return [warning.text for warning in self._warnings.values() if warning.created_at > cutoff]

    def add_warning(self, sender: str, recipient: str, text: str) -> None:
        self._warnings.pop((sender, recipient), None)
        self._warnings[sender, recipient] = TopicWarning(sender, recipient, text, time.time())
        if len(self._warnings) > _MAX_WARNINGS:
            del self._warnings[next(iter(self._warnings))]
        self._save()

    def clear_warning(self, sender: str, recipient: str) -> None:
        if self._warnings.pop((sender, recipient), None):
            self._save()

    def _save(self) -> None:
        self._context.put_state(_STATE_KEY, msgspec.json.encode(list(self._warnings.values())))
