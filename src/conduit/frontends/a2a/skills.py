"""An agent's methods as A2A skills: the agent card, and the call that a message stands for."""

from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import msgspec
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, SendMessageRequest
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError

from conduit.api.responses import CardView, MethodView
from conduit.bridges.a2a.parts import (
    BINDINGS,
    JSON_TYPE,
    METHOD_KEY,
    TEXT_TYPE,
    PartContent,
    decode_json,
)
from conduit.model.cards import TEXT_METHOD
from conduit.model.names import format_list
from conduit.model.schemas import example

SCHEMAS_EXTENSION = "urn:conduit:a2a:schemas:1"
PROTOCOL_VERSIONS = ("1.0", "0.3")
_ANY_TYPE = "*/*"
_TEXT_SKILL = MethodView("Takes any text, data or files.", None)


@dataclass(frozen=True)
class ServerFeatures:
    """The server's options that its cards declare."""

    requires_token: bool
    supports_push: bool


def build_public_card(url: str, features: ServerFeatures) -> AgentCard:
    """Return the card for a caller without the token. It reveals nothing about the agent."""
    summary = "An agent of a conduit team. Fetch this card with the bearer token to see its skills."
    card = AgentCard(
        name="conduit agent",
        description=summary,
        version="0",
        supported_interfaces=[
            AgentInterface(url=url, protocol_binding=binding, protocol_version=version)
            for version in PROTOCOL_VERSIONS
            for binding in BINDINGS
        ],
        capabilities=AgentCapabilities(
            streaming=True,
            push_notifications=features.supports_push,
            extended_agent_card=features.requires_token,
        ),
        default_input_modes=[TEXT_TYPE, JSON_TYPE, _ANY_TYPE],
        default_output_modes=[TEXT_TYPE, JSON_TYPE, _ANY_TYPE],
        skills=[AgentSkill(id="unlisted", name="unlisted", description=summary, tags=["conduit"])],
    )
    if features.requires_token:
        card.security_schemes["bearer"].http_auth_security_scheme.scheme = "Bearer"
        card.security_requirements.add().schemes["bearer"].SetInParent()
    return card


def build_full_card(agent: CardView, url: str, features: ServerFeatures) -> AgentCard:
    methods = _get_methods(agent)
    card = build_public_card(url, features)
    card.name = agent.name
    card.description = agent.description or f"{agent.address}, an agent of a conduit team."
    # A client may cache a card until its version changes.
    contract = msgspec.json.encode((card.description, methods))
    card.version = blake2b(contract, digest_size=4).hexdigest()
    del card.skills[:]
    card.skills.extend(_build_skill(*item, agent.capabilities) for item in methods.items())
    if not any(TEXT_TYPE in skill.input_modes for skill in card.skills):
        card.default_input_modes.remove(TEXT_TYPE)
    # As text, because a deep schema would exceed protobuf's nesting limit.
    schemas = {
        name: msgspec.json.encode(method.params).decode()
        for name, method in methods.items()
        if method.params is not None
    }
    if schemas:
        summary = "For each skill, the JSON Schema of its data part, as JSON text."
        card.capabilities.extensions.add(uri=SCHEMAS_EXTENSION, description=summary, params=schemas)
    return card


def _get_methods(agent: CardView) -> dict[str, MethodView]:
    return {TEXT_METHOD: _TEXT_SKILL} | agent.methods if agent.any_method else agent.methods


def _build_skill(name: str, method: MethodView, capabilities: list[str]) -> AgentSkill:
    schema = method.params
    example_call = {METHOD_KEY: name, "params": example(schema)}
    text_modes = [TEXT_TYPE] if _find_text_param(schema) else []
    return AgentSkill(
        id=name,
        name=name,
        description=method.description or f"The method {name}.",
        tags=capabilities or [name],
        examples=[] if schema is None else [msgspec.json.encode(example_call).decode()],
        input_modes=[*text_modes, JSON_TYPE, _ANY_TYPE],
    )


def _find_text_param(schema: dict[str, Any] | None) -> str | None:
    """Return the param that plain text fills, or None if text alone cannot make a valid call."""
    if schema is None:
        return "text"
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not required:
        takes_text = "text" in properties or schema.get("additionalProperties") is not False
        return "text" if takes_text and schema.get("type", "object") == "object" else None
    param_schema = properties.get(required[0], {})
    is_string = isinstance(param_schema, dict) and param_schema.get("type", "string") == "string"
    return required[0] if is_string and len(required) == 1 else None


def resolve_call(
    agent: CardView, request: SendMessageRequest, content: PartContent
) -> tuple[str, Any]:
    """Return the method and the params that `request` stands for."""
    methods = _get_methods(agent)
    method = _get_metadata_method(request)
    if not method and (call := _parse_explicit_call(content, methods)):
        method, content.data, content.texts = call[METHOD_KEY], [call["params"]], []
    else:
        method = method or _get_default_method(agent, methods)
    if content.data or method not in methods:
        return method, content.to_params()
    text_param = _find_text_param(methods[method].params)
    if content.texts and text_param is None:
        raise ContentTypeNotSupportedError(
            f"The skill '{method}' takes no plain text. Send its params as a data part, such as "
            + msgspec.json.encode(example(methods[method].params)).decode()
        )
    return method, content.to_params(text_param or "text")


def _parse_explicit_call(
    content: PartContent, methods: dict[str, MethodView]
) -> dict[str, Any] | None:
    """Return a sole part of the form `{"method", "params"}`, for clients that send no metadata."""
    if len(content.data) + len(content.texts) != 1:
        return None
    try:
        call = content.data[0] if content.data else decode_json(content.texts[0])
    except ValueError, RecursionError:
        return None
    if not (isinstance(call, dict) and call.keys() == {METHOD_KEY, "params"}):
        return None
    return call if isinstance(call[METHOD_KEY], str) and call[METHOD_KEY] in methods else None


def _get_metadata_method(request: SendMessageRequest) -> str:
    for metadata in (request.message.metadata, request.metadata):
        if METHOD_KEY in metadata.fields:
            if name := metadata.fields[METHOD_KEY].string_value:
                return name
            raise InvalidParamsError(f"metadata.{METHOD_KEY} must be the id of a skill.")
    return ""


def _get_default_method(agent: CardView, methods: dict[str, MethodView]) -> str:
    if TEXT_METHOD in methods:
        return TEXT_METHOD
    first_method = next(iter(methods))
    if len(methods) > 1:
        raise InvalidParamsError(
            f"{agent.address} has several skills: {format_list(methods)}. Name one in the "
            f'message\'s metadata, as {{"{METHOD_KEY}": "{first_method}"}}.'
        )
    return first_method
