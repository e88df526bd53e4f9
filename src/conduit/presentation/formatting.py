"""Messages and statuses as text, for people and models. The CLI imports this on every run."""

lazy from typing import Any

from conduit.errors import ErrorCode
from conduit.model import states
from conduit.model.exact_json import encode_json

MAX_CELL_LENGTH = 200

_CONTROLS = (*range(0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A))
_ESCAPES = {code: f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}" for code in _CONTROLS}
_TEXT_ESCAPES = {code: escape for code, escape in _ESCAPES.items() if chr(code) not in "\n\t"}
_LINE_ESCAPES = _ESCAPES | {ord("\n"): " ", ord("\t"): " "}
_DELIVERY_ERROR_CODES = (
    ErrorCode.UNKNOWN_AGENT,
    ErrorCode.MAILBOX_FULL,
    ErrorCode.DISK_FULL,
    ErrorCode.DAMAGED_FILE,
    ErrorCode.EXPIRED,
)


def escape_control_characters(text: str) -> str:
    return text.replace("\r\n", "\n").translate(_TEXT_ESCAPES)


def format_one_line(text: str, max_length: int = MAX_CELL_LENGTH) -> str:
    """Return `text` truncated, with line breaks as spaces and control characters escaped."""
    truncated = text if len(text) <= max_length else text[: max_length - 3] + "..."
    return truncated.translate(_LINE_ESCAPES)


def format_value(value: Any, indent: int | None = None) -> str:
    """Return a string unchanged, and any other value as JSON with its numbers as written."""
    return (
        value if isinstance(value, str) else encode_json(value, ensure_ascii=False, indent=indent)
    )


def format_body(message: dict[str, Any]) -> str:
    """Return the text of a plain-text request, or else its params."""
    params = message["params"]
    is_text = (
        message["method"] == "message" and isinstance(params, dict) and list(params) == ["text"]
    )
    return format_value(params["text"] if is_text else params)


def describe_status(status: dict[str, Any]) -> str:
    """Return one sentence that gives a message's state, and any reason for a delay."""
    state, to, error = status["state"], status["to"], status["error"]
    if error and state in (*states.TERMINAL_STATES, "skipped"):
        return f"{state} ({error['code']}): {error['message']}"
    text = {
        states.QUEUED: f"queued on this machine, and not yet delivered to {to}.",
        states.ACCEPTED: f"accepted by a broker or relay node, but not yet delivered to {to}.",
        states.DELIVERED: f"delivered to {to}, and not yet read.",
        states.READ: f"read by {to}"
        + ("." if status.get("no_reply") else ", and not yet answered."),
        states.ANSWERED: f"posted to {to}." if to.startswith("room:") else f"answered by {to}.",
    }[state]
    if error and error["code"] == ErrorCode.INPUT_REQUIRED and status.get("question"):
        return f"read by {to}, which waits for the answer to a question (input_required)."
    reason = error["message"] if error else status.get("reason")
    return f"{text} {reason}" if reason else text


def format_message(message: dict[str, Any]) -> str:
    markers = ["unverified"] * (not message["verified"]) + ["redelivered"] * message["redelivered"]
    sender = message["from"] + (f" ({', '.join(markers)})" if markers else "")
    request_id, error = message["request_id"], message.get("error")
    if message["kind"] == "answer" and error:
        subject = _get_failure_subject(error)
        heading = f"{subject} to {sender} {message['state']} ({error['code']}), for {request_id}:"
        body = error["message"]
    elif message["kind"] == "answer":
        heading, body = f"Reply from {sender}, to {request_id}:", format_value(message["result"])
    else:
        call = "" if message["method"] == "message" else f", method {message['method']}"
        thread = f", in reply to {message['reply_to']}" if message["reply_to"] else ""
        room = message.get("room")
        subject = f"Post {request_id} in {room}" if room else f"Message {request_id}"
        heading, body = f"{subject} from {sender}{call}{thread}:", format_body(message)
        if room and (extra := message.get("extra")) and extra.get("missed"):
            body = f"{format_missed_posts(extra)}\n{body}"
        if (question := message.get("question")) and question["choices"]:
            body += f"\nReply with one of: {', '.join(question['choices'])}"
    # The indent keeps a message's text from imitating the heading of another.
    lines = [format_one_line(heading, 1000), *(f"  {line}" for line in body.splitlines())]
    return "\n".join(lines + [f"attached: {file['path']}" for file in message["attachments"]])


def format_missed_posts(extra: dict[str, Any]) -> str:
    """Return the earlier posts that come with a mention, one a line, as an introduction to it."""
    omitted = (
        f" ({extra['omitted_count']:,} more are in its history)" if extra["omitted_count"] else ""
    )
    lines = [
        f"> {missed['from']}: {format_one_line(missed['text'], 1000)}" for missed in extra["missed"]
    ]
    return "\n".join([f"Earlier in the room{omitted}:", *lines, "The post:"])


def format_outcome(status: dict[str, Any]) -> str:
    """Return how a message ended, for a sender that is no longer waiting for it."""
    name, _, node = status["to"].partition("@")
    origin = f"@{name} on {node}" if node else name  # A room or a pool has no node.
    origin += "" if status["verified"] else " (unverified)"
    if status["state"] == states.ANSWERED and not status["error"]:
        if name.startswith("room:"):
            return f"Posted to {name}. Replies come to your inbox as posts."
        return f"Reply from {origin}: {format_value(status['result'])}"
    return f"{_get_failure_subject(status['error'])} to {origin} {describe_status(status)}"


def _get_failure_subject(error: dict[str, Any] | None) -> str:
    """Blame delivery only if it failed. A handler chooses its own codes, so those are unknown."""
    return "Delivery" if error and error["code"] in _DELIVERY_ERROR_CODES else "Request"


def describe_reply(status: dict[str, Any]) -> str:
    if status["sender_removed"]:
        return f"Your reply is stored, but cannot reach {status['from']}: its node was removed."
    recipient = status["thread"] if status["thread"].startswith("room:") else status["from"]
    return f"Your reply is stored, and goes to {recipient}."
