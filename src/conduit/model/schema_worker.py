"""The sandboxed process that compiles and runs the schemas whose cost `Schema` cannot bound."""

import gc
import re
from functools import lru_cache
from typing import Any

import msgspec
from jsonschema_rs import Validator

from conduit import limits
from conduit.errors import ConduitError
from conduit.model.schema_validator import compile_schema, find_mismatch
from conduit.platform.sandbox import serve_requests

_LONG_REQUEST_BYTES = 16 * limits.KIB
_BACKTRACKING_SYNTAX = re.compile(rb"\(\?<?[=!]|\\[1-9kbB]")
_decode_request = msgspec.json.Decoder(tuple[str, msgspec.Raw, Any]).decode


@lru_cache(maxsize=128)
def _get_validator(schema_text: bytes, is_long: bool) -> Validator:
    for_long_texts = is_long and bool(_BACKTRACKING_SYNTAX.search(schema_text))
    return compile_schema(msgspec.json.decode(schema_text), for_long_texts=for_long_texts)


def _handle_request(request: bytes) -> bytes:
    """Answer `[operation, schema, value]` with `[result, error]`."""
    operation, schema_text, value = _decode_request(request)
    try:
        is_long = len(request) - len(schema_text) > _LONG_REQUEST_BYTES
        validator = _get_validator(bytes(schema_text), is_long)
    except ConduitError as error:
        return msgspec.json.encode((None, error.as_json()))
    if operation == "describe":
        return msgspec.json.encode((find_mismatch(validator, value), None))
    return msgspec.json.encode((operation == "compile" or validator.is_valid(value), None))


if __name__ == "__main__":
    gc.set_threshold(1_000_000)  # Collections would dominate the decoding of a large value.
    serve_requests(_handle_request, limits.GIB)
