"""`from conduit.deskbrid import Deskbrid`, for programs written to Deskbrid's documentation."""

from conduit.errors import ConduitError as DeskbridError
from conduit.sdk.deskbrid import Deskbrid

__all__ = ["Deskbrid", "DeskbridError"]
