"""The lines that the node writes to the local socket, and the `data` of its own events."""

from typing import Any

from msgspec import UNSET, Struct, UnsetType


class Response(Struct, tag_field="type", tag="response", gc=False):
    """The one response to a request. `seq` is the request's line number."""

    id: str
    seq: int
    status: str  # "ok", with `data`, or "error", with `error`.
    data: Any | UnsetType = UNSET
    error: dict[str, Any] | UnsetType = UNSET


class Event(Struct, tag_field="type", tag="event", gc=False):
    """An unsolicited line. `id` is the event's name.

    | id | data |
    |---|---|
    | `work` | a `Message` for a handler |
    | `cancel` | `CancelEvent` |
    | `stop`, `drain` | empty: a handler is to stop now, or after its running requests |
    | `status`, `progress` | a `Status` or a `ProgressEvent`, for a call with `follow` |
    | `output` | an `OutputEvent`, for a call with `stream` |
    | `mail`, `roster` | `MailEvent`, or empty, after `listen` |
    """

    id: str
    data: Any


class CancelEvent(Struct):
    """Tells a handler to stop the request with this `number`."""

    number: int


class ProgressEvent(Struct):
    """A handler's progress `text`, or the bytes `done` of an attachment transfer's `total`."""

    call: str
    text: str | UnsetType = UNSET
    done: int | UnsetType = UNSET
    total: int | UnsetType = UNSET


class OutputEvent(Struct):
    """Output from byte `offset` on. A second event with `offset` 0 replaces all earlier output."""

    call: str
    text: str
    offset: int
    cursor: str  # Lets a later `wait` continue after this event.


class MailEvent(Struct):
    """The messages that changed in one commit."""

    numbers: list[int]
