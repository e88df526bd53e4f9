"""From a function's signature to its schemas and its arguments."""

import asyncio
import contextvars
import datetime
import ipaddress
import json
import subprocess
import sys
import threading
import typing
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Optional, TypedDict
lazy from fractions import Fraction as LazyFraction
lazy from uuid import UUID

import jsonschema_rs
import msgspec
import pydantic
import pytest
from pydantic import BaseModel, Field, HttpUrl, PositiveInt, SecretStr

from conduit import ConduitError, Message, Reply
from conduit.client.encoding import encode_body
from conduit.sdk.conversion import get_result_decoder
from conduit.sdk.signatures import create_method, make_awaitable
from conduit.sdk.values import WorkItem

if typing.TYPE_CHECKING:
    from decimal import Decimal

    from conduit import Message as CheckedMessage


class Order(BaseModel):
    quantity: int = Field(gt=0)
    item_name: str = Field("tea", alias="itemName")
    weight: float = 0
    note: typing.Any = None


@dataclass
class Job:
    output: Path = Path("out")
    attempts: int = 1


@dataclass
class Shipment:
    order: Order


@dataclass
class Tree:
    children: list[Tree]


@pydantic.dataclasses.dataclass(frozen=True)
class Account:
    user_id: int = Field(alias="userId")
    avatar: bytes = b"raw"


@dataclass(frozen=True)
class Upload:
    accounts: dict[str, list[Account]]
    data: bytes


class Login(BaseModel):
    password: SecretStr


class RevealedLogin(Login):
    @pydantic.field_serializer("password", when_used="json")
    def reveal_password(self, password) -> str:
        return password.get_secret_value()


class Point(TypedDict):
    x: int


type Incoming = Message | None
type CheckedIncoming = CheckedMessage
type Quantities = list[PositiveInt]


def call_handler(function, params_json):
    fields = {"request_id": "1", "from": "a@b", "to": "c@d", "method": "m", "ts": 0, "number": 1}
    fields |= {"kind": "request", "reply_to": None, "thread": "1", "verified": False}
    fields |= {"attachments": [], "redelivered": False, "params": msgspec.Raw(params_json)}
    work = msgspec.json.decode(msgspec.json.encode(fields), type=WorkItem)

    async def run():
        return await create_method(function)[0](work)

    return asyncio.run(run())


def create_identity(hint):
    def identity(value: hint) -> hint:
        return value

    return identity


@pytest.mark.parametrize(
    ("hint", "value", "invalid_json"),
    [
        (Order, Order(quantity=2, itemName="rye"), '{"quantity": 0}'),
        (list[Order] | None, [Order(quantity=1)], "[{}]"),
        (Shipment, Shipment(Order(quantity=1)), '{"order": {"quantity": -1}}'),
        (Annotated[int, Field(gt=0)], 1, "0"),
        (HttpUrl, HttpUrl("http://localhost/a"), "1"),
        (Quantities, [1], "[0]"),
        (Annotated[int, msgspec.Meta(gt=0)], 1, "0"),
        (Job, Job(Path("/tmp/a"), 2), '{"output": 1}'),
        (Tree, Tree([Tree([])]), '{"children": [1]}'),
        (Point, {"x": 1}, '{"x": "1"}'),
        (Path, Path("a/b"), "1"),
        (datetime.datetime, datetime.datetime(2026, 1, 2, tzinfo=datetime.UTC), "1"),
        (bytes, b"\xff\x00", "1"),
        (Annotated[bytes, Field(max_length=3)], b"\xff\xfe\xfb", "1"),
        (Account, Account(userId=1), '{"user_id": 1}'),
        (Upload, Upload({"a": [Account(userId=1)]}, b"hi"), "{}"),
        (tuple[Order, bytes], (Order(quantity=1), b"hi"), "[]"),
        (pydantic.IPvAnyAddress, ipaddress.ip_address("127.0.0.1"), "[]"),
        (RevealedLogin, RevealedLogin(password="s3"), "{}"),
    ],
)
def test_type_works_as_parameter_params_and_result(hint, value, invalid_json):
    identity = create_identity(hint)
    method = create_method(identity)[1]
    params_json = bytes(encode_body({"value": value}))
    invalid_params_json = f'{{"value": {invalid_json}}}'
    assert jsonschema_rs.is_valid(method.params, json.loads(params_json))
    assert not jsonschema_rs.is_valid(method.params, json.loads(invalid_params_json))
    assert call_handler(identity, params_json) == value
    with pytest.raises(ConduitError) as error:
        call_handler(identity, invalid_params_json)
    assert error.value.code == "invalid_params"

    assert jsonschema_rs.is_valid(method.result, json.loads(bytes(encode_body(value))))
    assert not jsonschema_rs.is_valid(method.result, json.loads(invalid_json))
    assert get_result_decoder(hint)(encode_body(value)) == value


def test_field_as_default_gives_constraints_default_and_alias():
    def order(job: Job, count: int = Field(gt=0), size: int = Field(3, alias="Size"), **extra):
        return job, count, size, extra

    schema = create_method(order)[1].params
    assert schema["required"] == ["job", "count"]
    assert schema["properties"]["count"]["exclusiveMinimum"] == 0
    assert call_handler(order, '{"job": {}, "count": 1, "x": 2}') == (Job(), 1, 3, {"x": 2})
    assert call_handler(order, '{"job": {}, "count": 1, "Size": 9}') == (Job(), 1, 9, {})


def test_defaults_that_are_not_json_are_applied():
    def build(directory: Path = Path("out"), tags: list[str] = ["a"]):  # noqa: B006
        return directory, tags

    assert call_handler(build, "{}") == (Path("out"), ["a"])


def test_hints_imported_lazily_or_only_for_type_checking_are_resolved():
    def pay(amount: Decimal, parts: "list[Decimal]", key: UUID, message: CheckedMessage | None):  # noqa: UP037
        return str(amount), type(parts[0]).__name__, key.int, message.sender

    params = f'{{"amount": 12345678901234567.89, "parts": ["1"], "key": "{"0" * 32}"}}'
    assert call_handler(pay, params) == ("12345678901234567.89", "Decimal", 0, "a@b")


@pytest.mark.parametrize(
    "hint",
    [
        Message | None,
        Optional[Message],  # noqa: UP045
        Incoming,
        CheckedIncoming,
        Annotated[Message, ""],
        "Message",
    ],
)
def test_message_parameter_is_never_filled_by_the_caller(hint):
    def handler(message: hint = None):
        return message.verified

    assert create_method(handler)[1].params["properties"] == {}
    assert call_handler(handler, "{}") is False
    with pytest.raises(ConduitError):
        call_handler(handler, '{"message": {"verified": true}}')


@pytest.mark.parametrize(
    "hint",
    [
        threading.Thread,
        list[threading.Thread],
        LazyFraction,
        tuple[Order, threading.Thread],
        list[Message],
        Message | str,
        "Undefined",
        pydantic.Base64Bytes,
    ],
)
def test_unsupported_parameter_is_refused_by_name(hint):
    def handler(valid: int, culprit: hint): ...

    with pytest.raises(TypeError, match="handler: the parameter `culprit`"):
        create_method(handler)


def test_unsupported_return_type_is_refused():
    def handler() -> threading.Thread: ...

    with pytest.raises(TypeError, match="handler: the return type"):
        create_method(handler)


@pytest.mark.parametrize(
    ("hint", "valid_result", "invalid_result"),
    [(Reply[int], 1, "1"), (Job | Tree, {"children": []}, 1), (None, None, 1)],
)
def test_result_schema(hint, valid_result, invalid_result):
    def handler() -> hint: ...

    schema = create_method(handler)[1].result
    assert jsonschema_rs.is_valid(schema, valid_result)
    assert not jsonschema_rs.is_valid(schema, invalid_result)


@pytest.mark.parametrize("hint", [Reply, object, Iterable[str], "Undefined"])
def test_unspecific_return_type_allows_any_result(hint):
    def handler() -> hint: ...

    assert jsonschema_rs.is_valid(create_method(handler)[1].result or {}, ["a"])


@pytest.mark.parametrize(
    "value",
    [Order(quantity=1, weight=float("nan")), Order(quantity=1, note=[1e999]), [None, 2**70, 1e999]],
)
def test_non_finite_number_is_refused_within_any_type(value):
    with pytest.raises(ConduitError, match="NaN or infinity"):
        encode_body(value)


def test_masked_secret_is_refused_as_params_and_as_return_type():
    def handler() -> list[Login]: ...

    for value in (Login(password="s3"), [SecretStr("s3")]):
        with pytest.raises(ConduitError, match="asterisks"):
            encode_body(value)
    with pytest.raises(TypeError, match=r"the return type .* asterisks"):
        create_method(handler)


def test_encoding_does_not_modify_its_argument():
    upload = Upload({"a": [Account(userId=1)]}, b"")
    encode_body(upload)
    assert upload.accounts == {"a": [Account(userId=1)]}


async def test_plain_generator_keeps_its_context_between_chunks():
    variable = contextvars.ContextVar("variable", default="outer")

    def generate():
        with variable.set("inner"):
            yield variable.get()
            yield variable.get()
        yield variable.get()

    chunks = await make_awaitable(generate)()
    assert [chunk async for chunk in chunks] == ["inner", "inner", "outer"]


def test_pydantic_is_not_imported_for_other_types():
    script = (
        "import sys, pathlib, conduit\n"
        "def f(path: pathlib.Path) -> dict[str, int]: ...\n"
        "conduit.AsyncAgent().method(f); sys.exit('pydantic' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
