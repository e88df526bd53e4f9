"""The W3C Trace Context `traceparent`, which a message carries from hop to hop."""

import sys
lazy import re

TRACEPARENT_VARIABLE = "TRACEPARENT"
_PATTERN = (
    r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
    r"(-[!-~]{0,200})?"  # The fields of a later version.
)


def is_tracing_configured() -> bool:
    """Return whether this program has set an OpenTelemetry tracer provider.

    Agent frameworks import the API without setting one. `get_tracer_provider` would then read the
    environment for each message. If the private attribute is renamed, the result is True.
    """
    module = sys.modules.get("opentelemetry.trace")
    return module is not None and getattr(module, "_TRACER_PROVIDER", True) is not None


def parse_traceparent(text: str) -> str:
    """Return `text` without surrounding whitespace, or "" if it is invalid and to be ignored."""
    return text.strip() if re.fullmatch(_PATTERN, text.strip()) else ""
