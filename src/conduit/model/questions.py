"""Questions: the messages that a handler sends to get input for the request that it is running."""

import msgspec

from conduit import limits
from conduit.errors import ConduitError, ErrorCode
from conduit.model.cards import TEXT_METHOD, DirectoryEntry
from conduit.model.message import Envelope, MessageRecord, Question, SendRequest
from conduit.model.names import format_list, quote_text


def create_question_request(
    job: MessageRecord, entry: DirectoryEntry, question_id: str, text: str, question: Question
) -> SendRequest:
    choices = question.choices
    if len(choices) > limits.CHOICES or not all(
        0 < len(c) <= limits.CHOICE_LENGTH for c in choices
    ):
        raise ConduitError(
            ErrorCode.INVALID_REQUEST,
            f"A question takes up to {limits.CHOICES} choices, "
            f"each of 1 to {limits.CHOICE_LENGTH} characters.",
        )
    if choices and "@" in entry.card.name:  # A bridge passes on only the text.
        text += f"\nAnswer with exactly one of: {', '.join(choices)}"
    envelope = job.envelope
    return SendRequest(
        envelope.recipient,
        entry.address,
        TEXT_METHOD,
        msgspec.json.encode({"text": text}),
        question_id,
        is_awaited=True,
        parent=job,
        thread=envelope.thread or envelope.id,
        question=question,
    )


def is_approval_request(envelope: Envelope) -> bool:
    """A question to a post's author is routed like an approval, but it replies to that post."""
    return bool(envelope.question and envelope.question.is_approval and not envelope.reply_to)


def select_choice(question: Question, result: bytes) -> bytes:
    """Return the JSON of the choice that `result` names, ignoring case and outer whitespace."""
    if not question.choices:
        return result
    value = msgspec.json.decode(result)
    if isinstance(value, dict) and value.keys() == {"text"}:
        value = value["text"]
    text = value if isinstance(value, str) else result.decode()
    matches = [choice for choice in question.choices if choice == text] or [
        choice
        for choice in question.choices
        if choice.strip().casefold() == text.strip().casefold()
    ]
    if len(matches) != 1:
        raise ConduitError(
            ErrorCode.INVALID_PARAMS,
            f"{quote_text(text)} is not one of this question's choices.",
            hint=f"Reply with one of: {format_list(question.choices)}.",
        )
    return msgspec.json.encode(matches[0])
