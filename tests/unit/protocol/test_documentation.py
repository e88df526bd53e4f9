"""docs/protocol.md and docs/architecture.md agree with the code."""

import re

from msgspec import inspect

from conduit.model.invitation_code import InvitationCode
from conduit.protocol.wire import items as wire
from scripts.generate_state_diagram import PAGE_PATH, render_page


def collect_structures(info, structures):
    """Add each structure within `info`: its heading, and each field with whether it is required."""
    if isinstance(info, inspect.StructType | inspect.NamedTupleType):
        tag = getattr(info, "tag", None)
        heading = f"`{info.cls.__name__}`" + (f", tag {tag}" if tag else "")
        structures[heading] = [(field.encode_name, field.required) for field in info.fields]
    parts = [field.type for field in getattr(info, "fields", ())]
    parts += [*getattr(info, name, ()) for name in ("types", "item_types")]
    parts += [getattr(info, name, None) for name in ("type", "item_type", "value_type")]
    for part in filter(None, parts):
        collect_structures(part, structures)


def test_protocol_page_has_every_structure_with_its_tag_and_fields_in_order():
    expected = {}
    for root_type in (*wire.Item.__subclasses__(), wire.Header, InvitationCode):
        collect_structures(inspect.type_info(root_type), expected)
    page, documented = PAGE_PATH.with_name("protocol.md").read_text(), {}
    for heading, body in re.findall(r"^#### ([^\n]+)\n(.*?)(?=^#|\Z)", page, re.M | re.S):
        rows = re.findall(r"^\| `(\w+)` \| ([^|]+) \|", body, re.M)
        documented[heading] = [(name, " = " not in type_text) for name, type_text in rows]
    assert documented == expected


def test_state_diagram_is_current():
    assert PAGE_PATH.read_text() == render_page(), "Run: python -m scripts.generate_state_diagram"


def test_source_paths_on_the_architecture_page_exist():
    root = PAGE_PATH.parents[1]
    directories = (
        "",
        "src/conduit",
        "src/conduit/protocol",
        "src/conduit/frontends",
        "tests/simulation",
    )
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", PAGE_PATH.read_text())
    assert paths
    assert not [p for p in paths if not any((root / name / p).exists() for name in directories)]
