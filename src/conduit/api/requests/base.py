"""The types and fields that requests share."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct, field

from conduit import limits

type Seconds = Annotated[float, Meta(ge=0, le=limits.LONGEST_WAIT_SECONDS)]
type Number = Annotated[int, Meta(ge=0, le=2**62)]
type HandlerToken = Annotated[str, Meta(pattern=r"\A[0-9A-Za-z_-]{8,64}\Z")]
type TargetState = Literal["queued", "accepted", "delivered", "read", "answered"]
type Activity = Literal["idle", "working", "blocked"]

EMPTY_PARAMS = Raw(b"{}")


class SocketCall(Struct, kw_only=True, tag_field="type", omit_defaults=True, gc=False):
    """The fields of every request. The response repeats `id`, if it is a string."""

    id: Any = None


class AgentCall(SocketCall, kw_only=True):
    """A request made on behalf of an agent, which is by default the node's own."""

    agent_name: str = field(name="as", default="")


class OpenModeOptions(Struct, kw_only=True, omit_defaults=True):
    """The options that accompany `--open`."""

    broker: str = ""
    default_broker: str = ""  # CONDUIT_BROKER, which yields to a broker that was chosen earlier.
    topic: str = ""
    allow_anyone: bool = False


class RowsCall(SocketCall, kw_only=True):
    """A request about messages that this connection holds, by their `number`."""

    row_ids: list[Number] = field(name="numbers")
    no_response: bool = field(name="quiet", default=False)
