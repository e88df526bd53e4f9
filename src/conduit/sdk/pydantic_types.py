"""Pydantic adapters and schemas that agree with `encode_body`. Importing this imports Pydantic.

`encode_body` writes `bytes` as base64, except within a Pydantic model or dataclass. Pydantic's
default is UTF-8, so it would decode such a string to the wrong bytes.
"""

from collections.abc import Callable
from typing import Any, TypedDict

from pydantic import ConfigDict, EncodedBytes, RootModel, TypeAdapter, with_config
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from conduit.client.encoding import MASKED_SECRET_TEXT
from conduit.sdk.type_hints import walk_hint

_BASE64_CONFIG = ConfigDict(val_json_bytes="base64")


class _SchemaGenerator(GenerateJsonSchema):
    """Describes `bytes` as base64, except within a class that has its own setting.

    Raises TypeError for a result that would contain a masked secret.
    """

    _model_depth = 0

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        is_model = hasattr(schema.get("cls"), "__pydantic_validator__")
        self._model_depth += is_model
        try:
            json_schema = super().generate_inner(schema)
        finally:
            self._model_depth -= is_model
        is_secret = json_schema.get("writeOnly") and json_schema.get("format") == "password"
        # A field's own serializer is attached to the secret's `lax-or-strict` schema.
        has_default_serializer = schema["type"] == "lax-or-strict" and "serialization" not in schema
        if is_secret and has_default_serializer and self.mode == "serialization":
            raise TypeError(MASKED_SECRET_TEXT)
        return json_schema

    def bytes_schema(self, schema: core_schema.BytesSchema) -> JsonSchemaValue:
        if self._model_depth:
            return super().bytes_schema(schema)
        return {"type": "string", "contentEncoding": "base64"}  # Its bounds count decoded bytes.


def create_params_adapter(fields: dict[str, Any]) -> TypeAdapter[Any]:
    """Return an adapter for an object that has a property for each hint in `fields`."""
    for hint in fields.values():
        _check_bytes_encoding(hint)
    define_typed_dict: Any = TypedDict
    return TypeAdapter(with_config(_BASE64_CONFIG)(define_typed_dict("Params", fields)))


def create_params_schema(adapter: TypeAdapter[Any], definition_prefix: str = "") -> JsonSchemaValue:
    template = f"#/$defs/{definition_prefix}{{model}}"
    return adapter.json_schema(ref_template=template, schema_generator=_SchemaGenerator)


def create_result_schema(hint: Any) -> JsonSchemaValue:
    _check_bytes_encoding(hint)
    return TypeAdapter(hint).json_schema(mode="serialization", schema_generator=_SchemaGenerator)


def create_result_decoder(hint: Any) -> Callable[[bytes], Any]:
    _check_bytes_encoding(hint)

    class Result(RootModel[hint]):  # `TypeAdapter` takes no config for a dataclass or `TypedDict`.
        """The value of `hint`, with bytes in Base64."""

        model_config = _BASE64_CONFIG

    return lambda text: Result.model_validate_json(text).root


def _check_bytes_encoding(hint: Any) -> None:
    if any(isinstance(part, EncodedBytes) for part in walk_hint(hint)):
        raise TypeError("outside a model, use plain `bytes`, which is already base64")
