"""The stderr log of an agent's handlers."""

from conduit import handler_log
from conduit.handler_log import HandlerLog
from conduit.home import Home


def test_log_keeps_the_newest_output_within_a_bound_and_marks_each_source(tmp_path, monkeypatch):
    monkeypatch.setattr(handler_log, "MAX_LOG_FILE_BYTES", 1000)
    (home := Home(tmp_path)).create()
    log = HandlerLog(home, "dusk")
    for number in range(1000):
        log.append("request 1", f"line {number}\n".encode())
    log.append("request 2", b"\xfflast")
    text = HandlerLog(home, " Dusk").read()
    assert 1000 < len(text) < 2200
    assert "line 998\nline 999\n--- " in text and text.endswith(" request 2\n\ufffdlast")
