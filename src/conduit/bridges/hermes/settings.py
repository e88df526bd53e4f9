"""The stored settings of a Hermes bridge."""

from pathlib import Path
from typing import Any

import msgspec

from conduit.bridges.hermes.gateway import GatewayEndpoint
from conduit.bridges.hermes.http_endpoint import HttpEndpoint, parse_origin
from conduit.bridges.hermes.local_endpoint import LocalEndpoint
from conduit.errors import ConduitError, ErrorCode


class HermesSettings(msgspec.Struct, forbid_unknown_fields=True):
    """The options of `conduit connect --hermes`. Exactly one of `url` and `home` is set."""

    url: str = ""
    home: str = ""
    token: str = ""
    user: str = ""
    password: str = ""
    receive_only: bool = False
    bot_mode: bool = False
    budget: int = 120

    def __post_init__(self) -> None:
        if bool(self.url) == bool(self.home):
            raise ValueError("exactly one of `url` and `home` is required")

    def create_endpoint(self) -> GatewayEndpoint:
        if self.home:
            return LocalEndpoint(Path(self.home))
        return HttpEndpoint(parse_origin(self.url), self.token, self.user, self.password)


def parse_settings(settings: dict[str, Any]) -> HermesSettings:
    try:
        return msgspec.convert(settings, HermesSettings)
    except msgspec.ValidationError as error:
        cause = f"The Hermes settings are invalid: {error}."
        raise ConduitError(ErrorCode.INVALID_REQUEST, cause) from None
