"""The requests of the local socket. Each class's tag is the request's `type`.

The defaults here are the only ones: a client omits a field that its caller did not set.
"""

from conduit.api.requests.agents import *  # noqa: F403
from conduit.api.requests.base import *  # noqa: F403
from conduit.api.requests.messages import *  # noqa: F403
from conduit.api.requests.node import *  # noqa: F403
