"""Merging `output` events and the result."""

from conduit.client.streamed_output import StreamedOutput


def add(output, text, offset):
    return output.add_event({"text": text, "offset": offset, "cursor": "c"})


def test_repeated_output_is_dropped_however_it_is_split():
    output = StreamedOutput()
    assert add(output, "é1", 0) == ("é1", False)
    assert add(output, "é", 0) == ("", False)
    assert add(output, "12", 2) == ("2", False)
    assert output.add_result("é123") == ("3", False)


def test_different_output_replaces_all_that_was_shown():
    output = StreamedOutput()
    add(output, "same old", 0)
    assert add(output, "same ", 0) == ("", False)
    assert add(output, "new", 5) == ("same new", True)
    assert output.add_result("same") == ("same", True)
