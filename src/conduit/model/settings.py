"""The node's settings, which `conduit config` reads and changes."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from conduit import limits


class Settings(Struct, frozen=True):
    """Each field is one key of `conduit config`. The field names are public and persisted."""

    broker: str = ""  # Not stored here. The node derives it from its links.
    direct_paths: bool = True
    chain_limit: Annotated[int, Meta(ge=1, le=10**9)] = limits.CHAIN_MESSAGES
    retention_days: Annotated[float, Meta(ge=0, le=36_500)] = limits.KEEP_FINISHED_SECONDS / 86_400
    guest_quota_bytes: Annotated[int, Meta(ge=0, le=2**62)] = 2 * limits.GIB


def describe_valid_values(key: str) -> str:
    """Return the values that the setting `key` accepts, as a phrase for an error message."""
    fields = msgspec.structs.fields(Settings)
    match msgspec.inspect.type_info(next(field.type for field in fields if field.name == key)):
        case msgspec.inspect.BoolType():
            return "true or false"
        case msgspec.inspect.IntType(ge=minimum, le=maximum):
            return f"an integer from {minimum} to {maximum}"
        case msgspec.inspect.FloatType(ge=minimum, le=maximum):
            return f"a number from {minimum} to {maximum}"
        case _:
            return "a string"
