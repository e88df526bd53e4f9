"""The front end that serves the team's agents over A2A."""

import os

# The SDK reads this on import. Its tracing costs time even with no collector.
os.environ.setdefault("OTEL_INSTRUMENTATION_A2A_SDK_ENABLED", "false")
