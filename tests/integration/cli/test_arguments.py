"""Arguments reach the node as written, or the command fails."""

import argparse
import json

import pytest

from conduit.errors import ConduitError
from conduit.frontends.cli import main
from conduit.frontends.cli.commands import COMMANDS, build_parser

OPTION_LIKE_TEXTS = ["-h", "--help", "--version", "-V", "-hello", "--json", "--to=x", "--"]
NUMBERS = "[12345678901234567.89, 1.10, 1E+2, 0.1, -0, 123456789012345678901234567890]"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_single_valued_option_refuses_a_repeat(command):
    parser = build_parser(command)[0]
    for action in parser._actions:
        is_repeatable = isinstance(action, argparse._AppendAction)
        if action.option_strings and action.nargs != 0 and not is_repeatable:
            option = [action.option_strings[0], next(iter(action.choices or ["1"]))]
            with pytest.raises(ConduitError, match="more than once"):
                parser.parse(option * 2)


@pytest.mark.parametrize("text", OPTION_LIKE_TEXTS)
@pytest.mark.parametrize(
    "argv",
    [
        ["send", "--to", "a"],
        ["ask", "--to", "a"],
        ["reply", "1"],
        ["broadcast", "--exclude-self"],
        ["broadcast"],
        ["request-input"],
        ["progress"],
    ],
    ids=" ".join,
)
def test_text_that_looks_like_an_option_is_refused(monkeypatch, tmp_path, argv, text):
    monkeypatch.setenv("CONDUIT_HOME", str(tmp_path / "home"))
    assert main.run([*argv, text]) == 2
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize("argv", [["send", "-h"], ["reply", "--help"], ["serve", "x", "-h"]])
def test_help_exits_0(capsys, argv):
    assert main.run(argv) == 0
    assert capsys.readouterr().out.startswith(f"usage: conduit {argv[0]}")


def test_help_that_could_be_text_goes_to_stderr_and_the_help_command_exits_0(capsys):
    assert main.run(["broadcast", "--help"]) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.startswith("usage: conduit broadcast")) == ("", True)
    assert main.run(printed.err.rpartition("For help alone: conduit")[2].split()) == 0
    assert capsys.readouterr().out.startswith("usage: conduit broadcast")


def test_any_text_is_sent_after_a_double_dash(nodes, monkeypatch):
    solo = nodes("solo").start()
    monkeypatch.setenv("CONDUIT_HOME", str(solo.home))
    for index, text in enumerate(OPTION_LIKE_TEXTS):
        assert main.run(["send", "--to", "solo", "--as", "a", "--id", str(index), "--", text]) == 0
        assert main.run(["reply", str(index), "--as", "solo", "--", text]) == 0
    assert main.run(["send", "--to", "solo", "-hello there"]) == 0
    *answered, last = solo.call("log")
    assert [(entry["params"]["text"], entry["result"]) for entry in answered] == [
        (text, text) for text in OPTION_LIKE_TEXTS
    ]
    assert last["params"] == {"text": "-hello there"}


def test_numbers_pass_through_as_written(nodes, monkeypatch, capsys):
    solo = nodes("solo")
    solo.serve("echo", "--", "sh", "-c", "sed 's/,/,\\n/g'")
    monkeypatch.setenv("CONDUIT_HOME", str(solo.home))

    def run(*argv):
        assert main.run(list(argv)) == 0
        return capsys.readouterr().out

    assert run("ask", "--to", "echo", "--params", NUMBERS) == NUMBERS + "\n"
    assert f'"result": {NUMBERS}' in run("ask", "--json", "--to", "echo", "--params", NUMBERS)
    run("send", "--to", "solo", "--as", "a", "--id", "n", "--params", NUMBERS)
    assert NUMBERS in run("inbox", "--peek")
    assert f'"params": {NUMBERS}' in run("inbox", "--json")
    run("reply", "n", "--result", NUMBERS)
    assert NUMBERS in run("status", "n")
    assert NUMBERS in run("wait", "n", "--as", "a")
    log = run("log", "--json")
    assert (len(json.loads(log)), log.count(NUMBERS)) == (3, 6)
