import json
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conduit.hosts.config.document import Document

KEY_PATH = ("servers", "conduit")
ENTRY = {"command": '/opt/my "tools"/é\\conduit', "args": ["mcp"], "env": {"A": "no: #1"}}

FILES = [
    (".json", '{\n  "a": 1.50\n}\n'),
    (".json", '{"a":[1,2],"servers":{"x":{"url":"http://x/*y*/"}}}'),
    (".json", '// top\n{\n\t"servers": {\n\t\t"x": {} // why, }\n\t\t/* end */\n\t}\n}\n'),
    (".json", '{\r\n    "servers": {\r\n        "x": [1,],\r\n    },\r\n}\r\n'),
    (".json", '{"servers": 1, "servers": {"x": "\\"//"}}'),
    (".toml", '# top\nmodel = "o"  # why\n'),
    (".toml", '[servers.x]\ncommand = "x"\n\n# about b\n[b]\nc = 1\n'),
    (".toml", '[servers.x]\r\ncommand = "x"\r\n'),
    (".toml", 'servers = {x = {command = "x"}}\n'),
    (".yaml", "# only a comment\n"),
    (".yaml", "a:   yes  # why\nlist:\n    -   'x'\nb: 0o17\n"),
    (
        ".yaml",
        "servers:\n    x:\n        args: [a,  b]\n        note: |\n          hi\n\n# b\nb: 1\n",
    ),
    (".yaml", "---\r\nservers:\r\n  x:\r\n    env:\r\n# b\r\nb: ~\r\n"),
    (".yaml", "base: &base {a: 1}\nservers:\n  x: *base\nb: é\n"),
    (".yaml", '{\n  "servers": {"x": 1}\n}\n'),
]


@pytest.mark.parametrize(("suffix", "text"), FILES)
def test_adding_then_removing_restores_every_byte(suffix, text):
    document = Document(text, suffix)
    document.set(KEY_PATH, ENTRY)
    remaining = iter(document.text)
    assert all(character in remaining for character in text)
    assert document.text.count("\r") in (0, document.text.count("\n"))
    document = Document(document.text, suffix)
    assert document.get(KEY_PATH) == ENTRY
    document.remove(KEY_PATH)
    assert document.text == text


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".json", '{"servers": {\n // keep\n}}'),
        (".json", "// keep"),
        (".json", '{"servers": null /* keep */}'),
        (".yaml", "servers:  # keep\nb: 1"),
        (".yaml", "servers:\n  # keep\n"),
        (".yaml", "servers: {}  # keep\n"),
        (".yaml", "servers:\n  conduit:  # keep\n    command: old\n"),
        (".toml", "[servers]\n# keep\n"),
        (".toml", '[servers.conduit]\ncommand = "old" # keep\n'),
        (".toml", '[servers.conduit.env]\nB = "1"\n# keep\n[b]\n'),
    ],
)
def test_comments_are_preserved_when_values_are_removed(suffix, text):
    document = Document(text, suffix)
    document.set(KEY_PATH, ENTRY)
    assert Document(document.text, suffix).get(KEY_PATH) == ENTRY
    document.remove(KEY_PATH)
    assert Document(document.text, suffix).get(KEY_PATH) is None
    assert "keep" in document.text


def test_toml_is_valid_to_another_parser():
    document = Document('servers.x.command = "x"\nmodel = "o"\n', ".toml")
    document.set(KEY_PATH, ENTRY)
    expected = {"servers": {"x": {"command": "x"}, "conduit": ENTRY}, "model": "o"}
    assert tomllib.loads(document.text) == expected


@pytest.mark.parametrize(
    ("suffix", "text", "cause"),
    [
        (".json", '{\n"a": }', "line 2"),
        (".json", "[]", "table of settings"),
        (".json", '{"servers": []}', "`servers` is not a table"),
        (".toml", "a = 1\nb = = 2", "line 2"),
        (".yaml", "key: sk-secret\n\tb: 1", "line 2"),
        (".yaml", "servers: &all\n  x: 1\ncopy: *all\n", "would alter other settings"),
    ],
)
def test_unsafe_edit_is_rejected(suffix, text, cause):
    with pytest.raises(ValueError, match=cause) as error:
        Document(text, suffix).set(KEY_PATH, ENTRY)
    assert "secret" not in str(error.value)


syntax_characters = st.text('"\\/*,{}[] \né', max_size=6)
json_values = st.recursive(
    st.none() | st.integers() | syntax_characters,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(syntax_characters, inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.dictionaries(syntax_characters, json_values, min_size=1), st.sampled_from([None, 0, 2, "\t"])
)
def test_strict_json_stays_strict(servers, indent):
    text = json.dumps({"servers": servers}, indent=indent)
    document = Document(text, ".json")
    document.set(KEY_PATH, ENTRY)
    assert json.loads(document.text) == {"servers": {**servers, "conduit": ENTRY}}
    document.remove(KEY_PATH)
    assert document.text == text
