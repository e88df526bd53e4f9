"""The text of a notification."""

from collections.abc import Sequence

from msgspec import Struct

MAX_LISTED_REQUESTS = 5
MAX_TEXT_LENGTH = 300


class WaitingRequest(Struct):
    """One request, as a notification describes it. `text` is empty unless the user enabled it."""

    kind: str  # "request", "question", "approval" or "mention".
    sender: str
    request_id: str
    room: str  # Empty unless it is a mention.
    verified: bool
    text: str


class Notification(Struct):
    """`requests` holds the oldest few of the `count` requests that wait for `recipient`."""

    recipient: str
    requests: Sequence[WaitingRequest]
    count: int

    @property
    def title(self) -> str:
        if self.count == 1:
            return f"conduit: {_describe_request(self.requests[0])}"
        return f"conduit: {self.count:,} messages wait for {self.recipient}"

    @property
    def body(self) -> str:
        lines = []
        for request in self.requests:
            recipient = f"{self.recipient} in {request.room}" if request.room else self.recipient
            lines.append(f"{_describe_request(request)} to {recipient}, id {request.request_id}")
            if request.text:
                lines.append(f"  {_format_excerpt(request.text)}")
        if self.count > len(self.requests):
            lines.append(f"and {self.count - len(self.requests):,} more")
        return "\n".join(lines) + "\n"


def _describe_request(request: WaitingRequest) -> str:
    return f"{request.kind} from {request.sender}" + ("" if request.verified else " (unverified)")


def _format_excerpt(text: str) -> str:
    """Return the start of `text` as one printable line, so that it cannot imitate another entry."""
    excerpt = "".join(char if char.isprintable() else " " for char in text[:MAX_TEXT_LENGTH])
    return excerpt + "..." * (len(text) > MAX_TEXT_LENGTH)
