"""Schemas: what is accepted, how errors read, and the limits on a hostile one."""

import json
import socket
import sys

import psutil
import pytest

from conduit.errors import ConduitError
from conduit.model import schemas
from conduit.model.schemas import Schema, example

LIMIT_EXCEEDED = "validation exceeded its limit"


def get_error(schema, value):
    return Schema(schema).get_validation_error(value, len(json.dumps(value)))


def nest(wrap, depth, inner):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def build_object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


TREE = {
    "type": "object",
    "properties": {"size": {"type": "integer"}, "children": {"items": {"$ref": "#"}}},
}
USER_DEFINITION = {"$defs": {"User": build_object(age={"type": "integer"})}}
USER = {"$ref": "#/$defs/User"}
PET = {
    "oneOf": [
        build_object(kind={"const": "cat"}, toy=build_object(name={"type": "string"})),
        build_object(kind={"enum": ["dog"]}, tricks={"type": "integer"}),
    ]
}
VALID_AND_INVALID_VALUES = {
    "recursive": (TREE, {"children": [{"children": [{"size": 1}]}]}, {"children": [{"size": ""}]}),
    "id in an example": (
        {"properties": {"u": {"example": {"id": "u1"}, "type": "object"}}},
        {},
        {"u": 1},
    ),
    "nested $id": (
        {"$ref": "urn:x:n", "$defs": {"n": {"$id": "urn:x:n", "type": "integer"}}},
        1,
        "",
    ),
    "anchor": ({"$ref": "#n", "$defs": {"n": {"$anchor": "n", "type": "integer"}}}, 1, ""),
    "dynamic reference": (
        {"$dynamicAnchor": "n", "type": "array", "items": {"$dynamicRef": "#n"}},
        [[]],
        [[1]],
    ),
    "meta-schema": ({"$ref": "http://json-schema.org/draft-07/schema#"}, {}, {"type": 1}),
    "nullable": ({"type": "string", "nullable": True}, None, 1),
    "nullable enum": ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
    "nullable reference": ({"allOf": [USER], "nullable": True} | USER_DEFINITION, None, {}),
    "nullable property named default": (
        build_object(default={"type": "string", "nullable": True}),
        {"default": None},
        {"default": 1},
    ),
    "keywords as data": (
        {"const": {"type": "a", "nullable": True}},
        {"type": "a", "nullable": True},
        None,
    ),
    "boolean exclusiveMinimum": ({"minimum": 0, "exclusiveMinimum": True}, 1, 0),
    "false exclusiveMaximum": ({"maximum": 1, "exclusiveMaximum": False}, 1, 2),
    "draft 4": (
        {
            "$schema": "http://json-schema.org/draft-04/schema#",
            "minimum": 0,
            "exclusiveMinimum": True,
        },
        1,
        0,
    ),
    "old tuple": ({"items": [{"type": "string"}], "additionalItems": False}, ["a"], ["a", "b"]),
}


@pytest.mark.parametrize("case", VALID_AND_INVALID_VALUES)
def test_schema_is_accepted_and_enforced(case):
    schema, valid_value, invalid_value = VALID_AND_INVALID_VALUES[case]
    assert get_error(schema, valid_value) is None
    assert get_error(schema, invalid_value)


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        (
            build_object(user={"anyOf": [{"type": "null"}, USER]}) | USER_DEFINITION,
            {"user": {"age": "x"}},
            'user.age: "x" is not of type "integer"',
        ),
        (
            PET,
            {"kind": "dog", "tricks": "", "toy": {"name": 1}},
            'tricks: "" is not of type "integer"',
        ),
        (PET, {"kind": "cat", "toy": {"name": 1}}, 'toy.name: 1 is not of type "string"'),
        (PET, {"kind": "cat", "toy": {}}, "toy.name is required"),
        (PET, {"kind": "fish"}, 'kind: expected "cat" or "dog", not "fish"'),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, 1, "expected string or null, not 1"),
        (TREE, {"children": [{"size": ""}]}, 'children.0.size: "" is not of type "integer"'),
        (build_object(n={"pattern": "^(?!-)"}), {"n": "-x"}, 'n: "-x" does not match "^(?!-)"'),
    ],
)
def test_error_names_deepest_invalid_field(schema, value, expected):
    assert get_error(schema, value) == expected


@pytest.mark.parametrize(
    ("field", "pointer", "hint"),
    [
        ({"required": True}, "#/properties/a/required", "parent object"),
        ({"type": "str"}, "#/properties/a/type", "string"),
        ({"pattern": "("}, "#/properties/a/pattern", "regular expression"),
    ],
)
def test_invalid_schema_error_has_path_and_fix(field, pointer, hint):
    with pytest.raises(ConduitError) as raised:
        Schema(build_object(a=field))
    assert raised.value.code == "invalid_schema"
    assert pointer in raised.value.cause and hint in raised.value.hint


@pytest.mark.parametrize("keyword", ["$ref", "$schema", "$dynamicRef"])
def test_references_are_not_fetched(keyword, tmp_path):
    (tmp_path / "any.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for url in (f"http://127.0.0.1:{server.getsockname()[1]}/", f"file://{tmp_path}/any.json"):
            with pytest.raises(ConduitError, match="fetches nothing"):
                Schema({keyword: url})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


COSTLY_VALIDATIONS = {
    "lookahead": ({"items": {"not": {"pattern": "(?=.*z)a"}}}, ["a" * 10**5] * 10),
    "many branches": ({"items": {"anyOf": [{"const": n} for n in range(5000)]}}, [4999] * 10**5),
}


@pytest.mark.parametrize("case", COSTLY_VALIDATIONS)
def test_costly_validation_stops_at_cpu_limit(case, monkeypatch):
    source, value = COSTLY_VALIDATIONS[case]
    schema = Schema(source)
    monkeypatch.setattr(schemas, "CPU_LIMIT_SECONDS", 0.1)
    assert LIMIT_EXCEEDED in schema.get_validation_error(value, len(json.dumps(value)))


@pytest.mark.parametrize(
    ("pattern", "valid_text", "invalid_text"),
    [
        (r"^[\w-.]+$", "a-b.c", "a,b"),
        (r"^[.-\d-_]{2,3}$", "-1_", "/1"),
        (r"^[a-c\\-a]+$", "b^", "-"),
        (r"^\[[a]]$", "[a]", "[a"),
        (r"^\${{.*}}$", "${{a}}", "$a"),
        (r"^\p{L}{2}[{]\{$", "éa{{", "é{{"),
    ],
)
def test_pattern_reads_as_in_javascript(pattern, valid_text, invalid_text):
    schema = Schema({"pattern": pattern, "patternProperties": {pattern: False}})
    for value, is_valid in [(valid_text, True), (invalid_text, False), ({valid_text: 1}, False)]:
        assert (schema.get_validation_error(value, 10) is None) == is_valid


@pytest.mark.parametrize(
    "token", ["Partial<Größe, {a}>", "Partial%3CGr%C3%B6%C3%9Fe,%20%7Ba%7D%3E"]
)
def test_reference_may_be_unescaped(token):
    definitions = {"Partial<Größe, {a}>": {"type": "integer"}}
    schema = Schema({"$ref": f"#/definitions/{token}", "definitions": definitions})
    assert schema.get_validation_error(1, 1) is None
    assert "integer" in schema.get_validation_error("a", 3)


def test_long_string_is_not_refused_for_regex_step_count():
    text = "abc " * 400_000 + "END"
    assert Schema({"pattern": "(?<!x)END$"}).get_validation_error(text, len(text)) is None


@pytest.mark.parametrize("pattern", ["^(?:(?!foo).)*$", r"^(a)\1*$", r"^(?:(?!foo)[a\_])*$"])
def test_long_string_is_not_refused_for_regex_stack_size(pattern):
    text, schema = "a" * 1_600_000, Schema({"properties": {"text": {"pattern": pattern}}})
    assert schema.get_validation_error({"text": text}, len(text)) is None
    error = schema.get_validation_error({"text": text + "foo"}, len(text))
    assert "does not match" in error
    assert Schema({"not": {"pattern": pattern}}).get_validation_error(text, len(text))


def test_cpu_limit_grows_with_value_size(monkeypatch):
    schema, value = Schema({"items": {"multipleOf": 0.01}}), [19.99] * 50_000
    monkeypatch.setattr(schemas, "CPU_LIMIT_SECONDS", 0.001)
    assert LIMIT_EXCEEDED in schema.get_validation_error(value, 1)
    assert schema.get_validation_error(value, 2**34) is None


def test_costly_compilation_stops_at_cpu_limit(monkeypatch):
    monkeypatch.setattr(schemas, "CPU_LIMIT_SECONDS", 0.1)
    with pytest.raises(ConduitError, match="limit for compilation"):
        Schema({"allOf": [{"pattern": rf"^\p{{L}}{{1,100}}{n}"} for n in range(2000)]})


def test_exponential_error_tree_gives_generic_error(monkeypatch):
    branch = {"type": "array", "items": {"$ref": "#"}}
    schema = Schema({"anyOf": [branch | {"contains": False}, branch]})
    monkeypatch.setattr(schemas, "CPU_LIMIT_SECONDS", 0.2)
    error = schema.get_validation_error(nest(lambda item: [item], 60, 1), 121)
    assert error == "the value does not match the schema"


def test_killed_worker_is_replaced():
    schema = Schema(TREE)
    [worker] = [p for p in psutil.Process().children() if "schema_worker" in " ".join(p.cmdline())]
    worker.kill()
    assert schema.get_validation_error({"size": 1}, 10) is None


def test_small_value_costs_one_python_call():
    schema, calls = Schema(build_object(user=USER) | USER_DEFINITION), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        error = schema.get_validation_error({"user": {"age": 1}}, 18)
    finally:
        sys.setprofile(None)
    assert (error, calls) == (None, ["get_validation_error"])


def test_ordinary_schema_accepts_large_values():
    schema = {
        "properties": {
            "text": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "data": {"pattern": "^[A-Za-z0-9+/]*={0,2}$"},
            "ids": {"items": {"pattern": "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"}},
            "name": {"pattern": r"^(?!-)[\p{L}-]{1,40}$"},
            "numbers": {"items": {"type": "number"}},
        },
    }
    for value in (
        {"text": "a, b, " * 1_300_000, "name": "Zoë"},
        {"data": "QUJD" * 2_000_000},
        {"ids": ["01234567-0123-0123-0123-0123456789ab"] * 100_000},
        {"numbers": [1] * 500_000},
    ):
        assert get_error(schema, value) is None


def test_example_is_valid_and_small():
    pair = {"type": "array", "items": [{"type": "string"}, {"type": "integer"}]}
    count = {"type": "integer", "minimum": 5, "exclusiveMinimum": True}
    schema = build_object(pair=pair, count=count, user=USER) | USER_DEFINITION
    assert example(schema) == {"pair": ["text", 1], "count": 6, "user": {"age": 1}}
    triples = nest(lambda item: {"type": "array", "minItems": 3, "items": item}, 4, {"$ref": "#/c"})
    wide = build_object(**dict.fromkeys("abcdefghijklmnopqrstuvwxy", triples))
    assert len(json.dumps(example(wide | {"c": {"const": "x" * 200_000}}))) < 20_000
