"""The `data` of the local socket's responses and events.

A field typed `Any` holds the user's JSON. The node fills it with `msgspec.Raw`, so that the text
passes through unchanged.
"""

from conduit.api.responses.agents import *  # noqa: F403
from conduit.api.responses.messages import *  # noqa: F403
from conduit.api.responses.node import *  # noqa: F403
from conduit.api.responses.operations import *  # noqa: F403
