"""The command line itself: help, misuse, input files, terminals and start-up cost."""

import json
import os
import pty
import subprocess
import sys

import pytest

from conduit.frontends.cli.commands import COMMANDS, build_parser
from tests.support.brokers import broker


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_with_an_example(command):
    parser = build_parser(command)[0]
    assert "conduit " in parser.description
    assert "SUPPRESS" not in parser.format_help()


def test_misuse_exits_2_with_one_json_value_and_starts_no_node(nodes):
    solo = nodes("solo")
    for args, hint in [
        (("sned",), "conduit send"),
        (("send", "hi"), "--to"),
        (("send", "--to", "a"), "Nothing to send"),
        (("send", "--to", "a", "--params", "{a: 1}"), "not JSON"),
        (("send", "--to", "a", "--params", "NaN"), "not JSON"),
        (("send", "--to", "a", "--params", "@missing"), "cannot read"),
        (("send", "--to", "a", "x", "--timeout", "-1"), "seconds"),
        (("serve", "a", "cat"), "-- cat"),
    ]:
        assert hint in solo.run_expecting_error(*args)["message"]
    assert not solo.home.exists()


def test_input_files_with_bom_and_crlf(nodes, tmp_path):
    solo = nodes("solo")
    (tmp_path / "schema").write_text('\ufeff{\r\n "required": ["ü"]\r\n}\r\n')
    (tmp_path / "params").write_text('\ufeff {"ü": 1}\r\n')
    (tmp_path / "wide").write_text("{}", encoding="utf-16")
    solo.serve("echo", "--method", "m", "--schema", tmp_path / "schema", "--", "cat")
    ask = ("ask", "--to", " Echo ", "--method", "m", "--params")
    assert solo.json(*ask, f"@{tmp_path}/params")["result"] == {"ü": 1}
    assert "UTF-8" in solo.run_expecting_error(*ask, f"@{tmp_path}/wide")["message"]


def test_send_imports_only_light_standard_modules(nodes):
    solo = nodes("solo").start()
    script = (
        "import sys; before = set(sys.modules); "
        "from conduit.frontends.cli.main import run\n"
        "assert run(['send', '--to', 'solo', 'hi']) == 0; print(*set(sys.modules) - before)"
    )
    printed = solo.spawn("-c", script, program=sys.executable).communicate()[0]
    imported = {name.partition(".")[0] for name in printed.splitlines()[-1].split()}
    assert imported - sys.stdlib_module_names == {"conduit"}
    assert not imported & {"asyncio", "typing", "pathlib", "shutil", "subprocess", "socket"}


def test_a_terminal_gets_a_live_line_and_a_progress_bar(pair, tmp_path):
    laptop, lab = pair
    (tmp_path / "file").write_bytes(bytes(1_000_000))
    screen, terminal = pty.openpty()
    asking = laptop.spawn("ask", "--to", "lab", "--attach", tmp_path / "file", stderr=terminal)
    os.close(terminal)
    terminal_output = b""
    while b"not yet read" not in terminal_output:
        terminal_output += os.read(screen, 4096)
    assert b"sending files [###" in terminal_output
    lab.run("reply", lab.json("inbox")[0]["request_id"], "got it")
    assert asking.communicate()[0] == "got it\n"
    os.close(screen)


def test_completion_knows_commands_and_options(nodes):
    script = nodes("solo").run("completion", "bash").stdout
    script += '\nCOMP_WORDS=(conduit send --unt); COMP_CWORD=2; _shtab_conduit; echo "$COMPREPLY"'
    ran = subprocess.run(["bash"], input=script, capture_output=True, text=True)
    assert ran.stdout.strip() == "--until"


@pytest.mark.parametrize("through_broker", [False, True])
def test_demo_runs_every_step(nodes, tmp_path, through_broker):
    with broker(tmp_path) as mqtt:
        ran = nodes("unused").run("demo", "--json", *["--broker", mqtt.url] * through_broker)
    output = "\n".join(step["output"] for step in json.loads(ran.stdout)["steps"])
    for part in ("ZEBRA-9174: 391", "Did you mean 'message'", "not yet delivered", "2048: 408"):
        assert part in output


def test_closed_streams_lose_no_message(nodes):
    solo = nodes("solo")

    def run_shell(line):
        child = solo.spawn("-c", line, program="sh")
        return "".join(child.communicate()), child.returncode

    assert run_shell("conduit send --to solo hello <&- 2>&-")[1] == 0
    output, status = run_shell("conduit inbox >&-")
    assert (status, "stdout is closed" in output) == (2, True)
    assert "hello" in solo.run("inbox").stdout
    assert solo.run_expecting_error("send", "--to", "solo", "--method=")["code"] == "unknown_method"
