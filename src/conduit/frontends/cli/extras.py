"""Commands that need an optional part of the distribution."""

import shlex
import sys
from importlib.util import find_spec

from conduit.errors import ConduitError, ErrorCode


def require(module: str, extra: str, feature: str) -> None:
    if find_spec(module) is None:
        command = f"{shlex.quote(sys.executable)} -m pip install '.[{extra}]'"
        raise ConduitError(
            ErrorCode.MISSING_EXTRA,
            f"{feature} needs the `{extra}` extra.",
            hint=f"In a clone of conduit, run: {command}",
        )
