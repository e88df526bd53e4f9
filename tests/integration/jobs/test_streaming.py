"""Output reaches the caller as it is produced, once and in order."""

import asyncio
import os
import threading

import pytest

from conduit import AsyncAgent, Unanswered
from tests.support.proxy import join_directly
from tests.support.serving import serving


def test_ask_prints_live_across_a_cut_link_and_restarts_of_both_nodes(nodes, tmp_path):
    laptop, lab = nodes("laptop"), nodes("lab")
    os.mkfifo(fifo := tmp_path / "lines")
    with join_directly(laptop, lab) as proxy:
        lab.serve("tail", "--stream", "--", "cat", fifo)
        laptop.wait_for_agent("tail@lab")
        ask = laptop.spawn("ask", "--to", "tail", "--id", "job", "go")
        faults, expected = [lambda: None, proxy.cut, lab.kill, laptop.kill], ""
        with open(fifo, "w", buffering=1) as lines:
            for index, inject_fault in enumerate(faults):
                inject_fault()
                lines.write(line := f"línea {index}\n")
                assert ask.stdout.readline() == line
                expected += line
        assert (ask.communicate()[0], ask.returncode) == ("", 0)
    assert laptop.call("status", request_id="job")["result"] == expected
    assert (
        laptop.run("wait", "job").stdout.rstrip() == f"Reply from @tail on lab: {expected}".rstrip()
    )


def test_streamed_text_is_escaped_and_is_not_parsed_as_json(solo):
    solo.serve("raw", "--stream", "--", "cat")
    assert solo.run("ask", "--to", "raw", "a\x1b[2J\r\nb").stdout == "a\\x1b[2J\nb\n"
    assert solo.json("ask", "--to", "raw", "[1]\n")["result"] == "[1]\n"


def test_failure_after_output_exits_1_with_the_error_on_stderr(solo):
    solo.serve("partial", "--stream", "--", "sh", "-c", "echo half; echo broken >&2; exit 1")
    process = solo.run("ask", "--to", "partial", "x", expect=1)
    assert (process.stdout, "broken" in process.stderr) == ("half\n", True)


def test_rerun_with_different_output_is_never_passed_off_as_one_answer(solo, tmp_path):
    os.mkfifo(fifo := tmp_path / "continue")
    script = 'if mkdir "$0.d" 2>/dev/null; then echo first; read _ < "$0"; exit 75; fi; echo second'
    solo.serve("flaky", "--stream", "--max-attempts", 2, "--", "sh", "-c", script, fifo)
    ask = solo.spawn("ask", "--to", "flaky", "--id", "rerun", "x")
    assert ask.stdout.readline() == "first\n"
    fifo.write_text("\n")
    output, errors = ask.communicate()
    assert (ask.returncode, output, "conduit wait rerun" in errors) == (1, "second\n", True)
    assert solo.json("wait", "rerun")["result"] == "second\n"


async def test_generator_methods_stream_to_the_sdk(solo):
    writer, resume = AsyncAgent("writer", home=solo.start().home), threading.Event()

    @writer.method
    async def write_async():
        yield "one "
        await asyncio.to_thread(resume.wait, 30)
        yield "é" * 100_000

    @writer.method
    def write_blocking():
        yield "one "
        resume.wait(30)
        yield "é" * 100_000

    @writer.method
    async def fail():
        yield "one "
        yield 2

    @writer.method
    def count() -> list[int]:
        return [1]

    async with serving(writer), AsyncAgent("reader", home=solo.home) as reader:
        for method in ("write_async", "write_blocking"):
            resume.clear()
            chunks = reader.stream("writer", method, {})
            assert await anext(chunks) == "one "
            resume.set()
            assert "".join([chunk async for chunk in chunks]) == "é" * 100_000
        assert await reader.ask("writer", "write_async", {}) == "one " + "é" * 100_000
        assert [chunk async for chunk in reader.stream("writer", "count", {})] == ["[1]"]
        with pytest.raises(Unanswered, match="must yield str"):
            async for chunk in reader.stream("writer", "fail", {}):
                assert chunk == "one "
        assert await reader.inbox() == []


def test_blocking_agent_streams(solo):
    solo.serve("lines", "--stream", "--", "seq", "3")
    assert "".join(solo.agent("blocking").stream("lines", "x")) == "1\n2\n3\n"


def test_a_pipe_gets_exit_status_1_if_streamed_output_turns_out_to_be_binary(solo, tmp_path):
    marker = tmp_path / "continue"
    script = f"echo text; until [ -e {marker} ]; do sleep 0.05; done; printf '\\351\\377'"
    solo.serve("latin", "--stream", "--", "sh", "-c", script)
    ask = solo.spawn("ask", "--to", "latin", "go", "--output-directory", tmp_path)
    assert ask.stdout.readline() == "text\n"
    marker.touch()
    assert "not the whole answer" in ask.communicate()[1]
    assert ask.returncode == 1
    assert (tmp_path / "stdout").read_bytes() == b"text\n\351\377"


def test_ask_fails_at_once_if_streamed_output_cannot_be_written(solo):
    script = "for index in $(seq 600); do echo $index; sleep 0.1; done"
    solo.serve("endless", "--stream", "--", "sh", "-c", script)
    ask = solo.spawn("ask", "--to", "endless", "--id", "unwritable", "go")
    assert ask.stdout.readline() == "1\n"
    ask.stdout.close()
    assert (ask.wait(30), ask.stderr.read()) == (1, "")
    assert solo.call("cancel", request_id="unwritable")["state"] == "cancelled"
