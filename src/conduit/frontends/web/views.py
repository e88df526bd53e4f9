"""Converts the node's JSON for the page.

User-supplied JSON travels as text in both directions, since JavaScript rounds large numbers.
"""

from typing import Any

from conduit.model.cards import TEXT_METHOD
from conduit.model.names import ROOM_PREFIX
from conduit.presentation.formatting import describe_status, escape_control_characters, format_value

type Json = dict[str, Any]

_MAX_SINGLE_LINE_LENGTH = 72
_MAX_POST_LENGTH = 65_536


def get_displayed_params(method: str, params: Any) -> Any:
    """Return the text of a plain-text message, and otherwise `params` itself."""
    is_text = method == TEXT_METHOD and isinstance(params, dict) and list(params) == ["text"]
    return params["text"] if is_text and isinstance(params["text"], str) else params


def convert_log_entry(entry: Json) -> Json:
    params = get_displayed_params(entry["method"], entry["params"])
    return entry | {
        "params": _convert_body(params, entry["truncated"]),
        "result": _convert_body(entry["result"], entry["truncated"]),
        "summary": escape_control_characters(describe_status(entry)),
        "room": _get_room(entry),
        "question": entry.get("question") and _convert_question(entry["question"]),
    }


def _get_room(entry: Json) -> str | None:
    """Return the room of a post: the recipient of the original, or the thread of a copy."""
    addresses = (entry["to"], entry["thread"])
    return next((address for address in addresses if address.startswith(ROOM_PREFIX)), None)


def convert_post(post: Json) -> Json:
    body = _convert_body(get_displayed_params(post["method"], post["params"]), False)
    is_shown = body is not None and len(body["text"]) <= _MAX_POST_LENGTH
    return post | {"params": body if is_shown else None, "request_attachments": post["attachments"]}


def _convert_question(question: Json) -> Json:
    """Pair each choice's exact `value` with a `label` whose control characters are visible."""
    choices = [
        {"value": choice, "label": escape_control_characters(choice)}
        for choice in question["choices"]
    ]
    return question | {"text": escape_control_characters(question["text"]), "choices": choices}


def _convert_body(value: Any, is_truncated: bool) -> Json | None:
    """Return `{text, is_json}`, or None if the node omitted the body because of its size."""
    if value is None and is_truncated:
        return None
    text = format_value(value)
    if len(text) > _MAX_SINGLE_LINE_LENGTH:
        text = format_value(value, indent=2)
    return {"text": escape_control_characters(text), "is_json": not isinstance(value, str)}


def convert_card(card: Json) -> Json:
    methods = {
        name: {
            "description": method["description"],
            "params_json": None if method["params"] is None else format_value(method["params"]),
        }
        for name, method in card["methods"].items()
    }
    metadata_json = "" if card["metadata"] in ({}, None) else format_value(card["metadata"])
    return card | {"methods": methods, "metadata": None, "metadata_json": metadata_json}
