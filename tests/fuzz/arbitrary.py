"""Strategies for values of any msgspec type, biased toward meaningful ones."""

import msgspec
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from msgspec import inspect

TEXT = st.sampled_from(["", "\0", "../x", "a@b", "é" * 130]) | st.text(max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)
JSON_TEXT = JSON.map(msgspec.json.encode)
_WORDS = "type properties items required anyOf enum const pattern $ref $defs minLength minimum"
_VALUES = ["string", "array", "integer", "#", "#/$defs/a", "#/items/0", "(", ["a"], -1, 1e308]
SCHEMAS = st.recursive(
    st.sampled_from(_VALUES) | JSON,
    lambda inner: (
        st.dictionaries(st.sampled_from([*_WORDS.split(), "a"]), inner, max_size=3)
        | st.lists(inner, max_size=2)
    ),
    max_leaves=6,
).map(lambda schema: schema if isinstance(schema, dict) else {"properties": {"a": schema}})


def create_fuzz_settings(example_count):
    """The same few examples in every test run. soak/fuzz.py tries many more, at random."""
    options = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    return settings(max_examples=example_count, derandomize=True, **options)


def choose_biased(likely, other):
    """Draw from `likely` seven times in eight."""
    return st.integers(0, 7).flatmap(lambda roll: other if roll == 7 else likely)


def generate_values(value_type, hints):
    """`hints` has likely values by field name, or by `Struct.field`."""
    return _create_strategy(inspect.type_info(value_type), hints)


def _create_strategy(info, hints):
    match info:
        case inspect.Metadata():
            return _create_strategy(info.type, hints)
        case inspect.UnionType():
            return st.one_of([_create_strategy(part, hints) for part in info.types])
        case inspect.StructType():
            return _create_struct_strategy(info, hints)
        case inspect.ListType() | inspect.SetType() | inspect.VarTupleType():
            return st.lists(_create_strategy(info.item_type, hints), max_size=2)
        case inspect.TupleType():
            return st.tuples(*(_create_strategy(part, hints) for part in info.item_types))
        case inspect.NamedTupleType():
            return st.builds(info.cls, *(_create_strategy(f.type, hints) for f in info.fields))
        case inspect.DictType():
            return st.dictionaries(TEXT, _create_strategy(info.value_type, hints), max_size=2)
        case inspect.EnumType():
            return st.sampled_from(info.cls)
        case inspect.LiteralType():
            return st.sampled_from(info.values)
        case inspect.IntType():
            minimum, maximum = (-(2**63) if info.ge is None else info.ge), info.le or 2**64 - 1
            return st.sampled_from([max(minimum, 0), 1, 2, maximum]) | st.integers(minimum, maximum)
        case inspect.FloatType():
            return choose_biased(st.floats(info.ge, info.le, allow_nan=False), st.floats())
        case inspect.BytesType():
            return st.binary(min_size=info.min_length or 0, max_size=info.max_length or 40)
        case inspect.StrType():
            return TEXT
        case inspect.BoolType():
            return st.booleans()
        case inspect.NoneType():
            return st.none()
        case inspect.RawType():
            return JSON_TEXT.map(msgspec.Raw)
    return JSON


def _create_struct_strategy(info, hints):
    required, optional = {}, {}
    for field in info.fields:
        strategy = _create_strategy(field.type, hints)
        hint = hints.get(f"{info.cls.__name__}.{field.name}", hints.get(field.name))
        if hint is not None:
            strategy = choose_biased(
                st.sampled_from(hint) if isinstance(hint, list | tuple) else hint, strategy
            )
        (required if field.required else optional)[field.name] = strategy
    return st.fixed_dictionaries(required, optional=optional).map(lambda fields: info.cls(**fields))


@st.composite
def corrupt_sometimes(draw, encodings):
    """Draw an encoding, and one time in eight replace a range of its bytes."""
    data = draw(encodings)
    if draw(st.integers(0, 7)) < 7:
        return data
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=4)) + data[start + draw(st.integers(0, 4)) :]
