"""Message ids, and the checks on a request line that both connections make before sending it."""

import os
import time

from conduit import limits
from conduit.errors import ConduitError, ErrorCode

MAX_LINE_BYTES = limits.PARAMS_BYTES + limits.MIB


def generate_id() -> str:
    """Return a message id that sorts by age. The client chooses it, so that a retry sends once."""
    return f"{time.time_ns() // 1_000_000:012x}{os.urandom(10).hex()}"


def create_size_error(line_length: int) -> ConduitError:
    return ConduitError(
        ErrorCode.TOO_LARGE,
        f"The data is {line_length:,} bytes as JSON, and params or a result may be 8 MiB.",
        hint="Send the data as a file, with --attach.",
    )


def convert_encoding_error(error: Exception) -> ConduitError:
    """Return the refusal for an exception from a JSON encoder or decoder."""
    if isinstance(error, RecursionError):
        return ConduitError(
            ErrorCode.TOO_LARGE,
            f"The data exceeds the nesting limit of {limits.PARAMS_DEPTH} levels.",
            hint="Flatten it, or send it as a file, with --attach.",
        )
    if isinstance(error, UnicodeError):
        return ConduitError(
            ErrorCode.INVALID_PARAMS, "The text is not UTF-8.", hint="Send bytes with --attach."
        )
    return ConduitError(ErrorCode.INVALID_PARAMS, f"The data cannot be encoded as JSON: {error}.")
