"""Converting a request into a prompt, for a model that has one turn to answer it."""

import re
from itertools import pairwise

import msgspec

from conduit.errors import ConduitError, ErrorCode
from conduit.model.exact_json import decode_json
from conduit.presentation.prompts import PEER_NOTICE, quote_message
lazy from conduit.sdk.values import WorkItem

PLACEHOLDER = "{prompt}"
_MAX_ARGUMENT_BYTES = 128 * 1024 - 1  # Linux's limit for one argument.


def format_prompt(work: WorkItem) -> str:
    message = decode_json(msgspec.json.encode(work))
    destination = f"is posted to {work.room}" if work.room else "goes back to the sender"
    return (
        f"You are the agent {work.to}, and a message has come for you. {PEER_NOTICE}\n\n"
        f"{quote_message(message)}\n\n"
        f"Your final message {destination} as the answer, so do not send it yourself."
    )


def build_prompt_invocation(argv: list[str], work: WorkItem) -> tuple[list[str], bytes]:
    """Pass the prompt in place of the argument `{prompt}`, or else on stdin."""
    prompt = f"{format_prompt(work)} Files that you leave in $CONDUIT_REPLY_DIR go with it."
    if PLACEHOLDER not in argv:
        return argv, f"{prompt}\n".encode()
    if len(prompt.encode()) > _MAX_ARGUMENT_BYTES:
        raise ConduitError(
            ErrorCode.TOO_LARGE,
            f"{work.to} takes its prompt as an argument, whose limit is 128 KiB.",
            hint="Send the long part as a file, with --attach.",
        )
    return [prompt if argument == PLACEHOLDER else argument for argument in argv], b""


def check_placeholder(argv: list[str]) -> None:
    """Refuse `{prompt}` where a peer's text could become code, as in a shell's script."""
    for previous, argument in pairwise(["", *argv]):
        is_script = argv[0].endswith("sh") and re.fullmatch(r"-[a-z]*c", previous)
        if PLACEHOLDER in argument and (argument != PLACEHOLDER or is_script):
            raise ConduitError(
                ErrorCode.USAGE,
                f"{PLACEHOLDER} must be an argument of its own, and not a script.",
                hint=f"""With a shell, write: sh -c 'agent "$1"' sh {PLACEHOLDER}""",
            )
