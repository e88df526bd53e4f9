"""`conduit apply`."""

import pytest

from conduit import ConduitError
from conduit.frontends.cli.apply import read_declarations
from tests.support.brokers import broker
from tests.support.plain_peer import build_envelope, connect_plain_peer
from tests.support.text_messages import send_text

DECLARATION = """
[agents.greeter]
command = ["./greet.sh"]
env = ["GREETING"]
description = "Greets"
capability = ["polite"]
concurrency = 2
retry_safe = true
timeout = 30.5

[[agents.calc]]
method = "double"
schema = "schemas/number.json"
command = ["cat"]

[[agents.calc]]
method = "negate"
schema = { type = "object", required = ["n"] }
command = ["cat"]
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("GREETING", "secret-hello")
    (directory := tmp_path / "repository" / "schemas").mkdir(parents=True)
    (directory / "number.json").write_text('{"type": "object", "required": ["x"]}')
    (script := directory.parent / "greet.sh").write_text('#!/bin/sh\necho "$GREETING $(cat)"\n')
    script.chmod(0o755)
    (path := directory.parent / "conduit.toml").write_text(DECLARATION)
    return path


def list_handlers(node):
    return sorted((h["name"], *h["methods"]) for h in node.call("handlers") if h["online"])


def test_apply_adds_replaces_and_stops_only_its_own_agents(nodes, config):
    lab = nodes("lab")
    lab.serve("manual", "--", "cat")
    assert lab.run("apply", config, "--dry-run").stdout.startswith("+ add greeter\n+ add calc\n")
    assert list_handlers(lab) == [("manual",)]

    assert lab.run("apply", config).stdout == "+ add greeter\n+ add calc\n"
    assert send_text(lab, "greeter", "Ada")["result"] == "secret-hello Ada"
    methods = lab.call("agents", name="calc")["methods"]
    assert [methods[name]["params"]["required"] for name in ("double", "negate")] == [["x"], ["n"]]
    lab.down()
    assert lab.json("apply", config.name, cwd=config.parent)["changes"] == []

    config.write_text(DECLARATION.replace("concurrency = 2", "").rpartition("[[agents")[0])
    output = lab.run("apply", config, env={"GREETING": "secret-hi"}).stdout
    assert output == "~ replace greeter: $GREETING, concurrency\n~ replace calc: method\n"
    assert send_text(lab, "greeter", "Ada")["result"] == "secret-hi Ada"
    assert list(lab.call("agents", name="calc")["methods"]) == ["double"]

    config.write_text("[agents]")
    assert lab.run("apply", config).stdout == "- stop greeter\n- stop calc\n"
    lab.wait_for_agent("greeter@lab", online=False)
    lab.wait_for_agent("calc@lab", online=False)
    assert list_handlers(lab) == [("manual",)]


def test_a_wrong_entry_changes_nothing(nodes, config):
    lab = nodes("lab")
    lab.serve("manual", "--", "cat")
    config.write_text('[agents.first]\ncommand = ["echo", "old"]')
    lab.run("apply", config)
    valid = '[agents.first]\ncommand = ["echo", "new"]\n[agents.second]\ncommand = ["cat"]\n'
    for entry, code in (
        ('[agents.manual]\ncommand = ["cat"]', "name_taken"),
        ('[agents.x]\ncommand = ["cat"]\nmethod = "m"\nschema = {type = 5}', "invalid_schema"),
        ('[agents.x]\ncommand = ["cat"]\nallow = ["a b"]', "invalid_name"),
        ('[agents.x]\ncommand = ["false"]\nrunner = "acp"', "handler_failed"),  # Rolled back.
    ):
        config.write_text(valid + entry)
        assert lab.run_expecting_error("apply", config)["code"] == code
        assert send_text(lab, "first", "")["result"] == "old"
        assert [card["name"] for card in lab.call("agents")] == ["first", "lab", "manual"]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ('command = ["cat"]\nconcurency = 2', "Did you mean 'concurrency'?"),
        ('command = ["cat"]\nretry-safe = true', "Did you mean 'retry_safe'?"),
        ('command = ["cat"]\nzzz = 1', "stream, timeout"),
        ('command = "tr a-z A-Z"', 'command = ["tr", "a-z", "A-Z"]'),
        ('command = ["./missing.sh"]', "Cannot run './missing.sh'"),
        ('command = ["cat"]\nenv = {KEY = "hunter2"}', "never their values"),
        ('command = ["cat"]\nenv = ["KEY=hunter2"]', "never their values"),
        ('command = ["cat"]\nenv = ["UNSET_VARIABLE"]', "UNSET_VARIABLE"),
        ('command = ["cat"]\nopen = true\nbroker = "mqtt://a:hunter2@h"', "CONDUIT_BROKER"),
        ('command = ["cat"]\nconcurrency = 0', "not a positive integer"),
        ('command = ["cat"]\nconcurrency = 99999', "concurrency"),
        ('command = ["cat"]\nstream = "false"', "true or false"),
        ('command = ["cat"', "not valid TOML"),
    ],
)
def test_an_error_names_the_file_and_the_fix_and_no_secret(config, entry, expected):
    config.write_text(f"[agents.dusk]\n{entry}\n")
    with pytest.raises(ConduitError) as error:
        read_declarations(str(config))
    assert expected in error.value.message
    assert str(config) in error.value.message
    assert "hunter2" not in error.value.message


def test_an_empty_file_is_refused_and_a_windows_file_reads_the_same(config):
    expected = [handler for _, handler in read_declarations(str(config))]
    config.write_bytes(DECLARATION.replace("\n", "\r\n").encode("utf-8-sig"))
    assert [handler for _, handler in read_declarations(str(config))] == expected
    config.write_text("")
    with pytest.raises(ConduitError, match="no table"):
        read_declarations(str(config))


def test_a_declared_agent_can_be_open(nodes, tmp_path, monkeypatch):
    lab, path = nodes("lab"), tmp_path / "conduit.toml"
    path.write_text('[agents.dusk]\ncommand = ["tr", "a-z", "A-Z"]\nopen = true\n')
    with broker(tmp_path) as server, connect_plain_peer(server) as peer:
        monkeypatch.setenv("CONDUIT_BROKER", server.url)
        lab.run("apply", path)
        peer.subscribe("dusk/#")
        peer.receive(online=True)
        peer.publish("vader/dusk/msg", build_envelope())
        peer.receive(result="HI")
        assert lab.json("apply", path)["changes"] == []
