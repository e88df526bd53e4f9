"""The bridge that presents an outside A2A agent as an agent of the team."""

import os
from importlib.util import find_spec

from conduit.errors import ConduitError, ErrorCode

# A node that was started from an installation without the extra must still run its other bridges.
if find_spec("a2a") is None:
    raise ConduitError(
        ErrorCode.MISSING_EXTRA,
        "The node runs without the `a2a` extra.",
        hint="In a clone of conduit, run: pip install '.[a2a]' && conduit down",
    )

# The SDK reads this on import. Its tracing costs time even with no collector.
os.environ.setdefault("OTEL_INSTRUMENTATION_A2A_SDK_ENABLED", "false")
