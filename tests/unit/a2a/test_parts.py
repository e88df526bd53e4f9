"""Conversions between A2A's types and conduit's."""

import functools
import json

import pytest
from a2a.helpers import new_data_part
from a2a.types import Message, Part
from google.protobuf.json_format import MessageToDict, ParseDict
from hypothesis import example, given, settings
from hypothesis import strategies as st

from conduit.api.responses import StateChange, Status
from conduit.bridges.a2a.parts import (
    PartContent,
    build_request_parts,
    build_result_parts,
    decode_json,
    encode_json,
    store_files,
)
from conduit.errors import ConduitError
from conduit.frontends.a2a.task_mapping import build_task_status, convert_lower_bound
from conduit.model.message import check_attachments

DEEP = functools.reduce(lambda inner, _: {"a": inner}, range(63), 1)
SCALARS = st.none() | st.booleans() | st.integers() | st.text() | st.sampled_from([0.5, -1e300])
KEYS = st.sampled_from(["text", "urls", "url", "data"]) | st.text(max_size=3)
VALUES = st.recursive(
    SCALARS, lambda v: st.lists(v, max_size=3) | st.dictionaries(KEYS, v, max_size=3), max_leaves=8
)


def round_trip(parts):
    return PartContent.from_parts(ParseDict(MessageToDict(Message(parts=parts)), Message()).parts)


def format_json(value):
    return json.dumps(
        value, sort_keys=True, default=float
    )  # Unlike ==, this distinguishes 3 from 3.0.


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.dictionaries(KEYS, VALUES, max_size=4))
@example({"text": "see", "urls": [{"url": "https://example.invalid/a", "filename": "a"}], "n": 3})
@example({"id": 2**53 + 1})
@example(DEEP)
def test_params_and_results_round_trip(value):
    assert format_json(round_trip(build_request_parts(value)).to_params()) == format_json(value)
    for result in (value, *value.values()):
        assert format_json(round_trip(build_result_parts(result)).to_result()) == format_json(
            result
        )


def test_text_never_overwrites_data():
    content = PartContent.from_parts([Part(text="a"), new_data_part({"text": "b"}), Part(text="c")])
    assert content.to_params() == {"text": "a\nc", "data": {"text": "b"}}


def test_empty_part_is_refused():
    with pytest.raises(ConduitError, match="text, data, raw, url"):
        PartContent.from_parts([Part(filename="x")])


def test_file_names_become_safe_and_distinct(tmp_path):
    names = [
        "../../up.txt",
        "C:\\dir\\UP.txt",
        "..",
        "a/",
        "nul\0\n",
        "é" * 300 + ".png",
        "e\u0301",
        "é",
    ]
    bundle = store_files(tmp_path, [(name, name.encode()) for name in names])
    check_attachments(bundle.files)
    directory = tmp_path / bundle.directory_name
    assert list(tmp_path.iterdir()) == [directory]
    assert [(directory / file.name).read_text() for file in bundle.files] == names
    assert [file.name for file in bundle.files[:2]] == ["up.txt", "UP-2.txt"]


def test_reported_timestamp_is_lower_bound():
    for changed_at in (1799177445.919, 1799177445.9189999, 1799177445.9195):
        task_status = build_task_status(
            Status(
                True,
                "id",
                "read",
                sender="a",
                to="b",
                method="m",
                history=[StateChange("read", changed_at)],
            )
        )
        assert changed_at - 0.001 < convert_lower_bound(task_status.timestamp) <= changed_at


@pytest.mark.parametrize(
    ("text", "expected", "kind"),
    [
        (b"[1.50]", b"[1.5]", "data"),
        (b"[0.12345678901234567890123]", b"[0.12345678901234567890123]", "text"),
        (b"[1e999]", b"[1e999]", "text"),
    ],
)
def test_number_that_a_double_would_change_is_sent_as_text(text, expected, kind):
    [part] = build_result_parts(decode_json(text))
    assert part.WhichOneof("content") == kind
    assert encode_json(round_trip([part]).to_result()) == expected
