"""Any agent messages any other, and the sender learns the truth about what happened."""

__version__ = "0.2.0"
__all__ = [
    "Agent",
    "AsyncAgent",
    "Card",
    "ConduitError",
    "Message",
    "Question",
    "Reply",
    "RetryLater",
    "Room",
    "Status",
    "Unanswered",
]

from conduit.errors import ConduitError

# The CLI imports this package on every run, and must not pay for asyncio or msgspec.
lazy from conduit.api.responses import CardView as Card
lazy from conduit.api.responses import Message, Status
lazy from conduit.api.responses import QuestionView as Question
lazy from conduit.api.responses import RoomView as Room
lazy from conduit.sdk.agent import AsyncAgent
lazy from conduit.sdk.blocking import Agent
lazy from conduit.sdk.values import Reply, RetryLater, Unanswered
