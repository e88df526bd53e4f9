import ast
import json
import os
import plistlib
import pty
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from conduit.errors import ConduitError
from conduit.frontends.cli import extras, main
from conduit.home import Home
from conduit.hosts.config import jsonc
from conduit.platform import login_service
from tests.support.nodes import CONDUIT, wait_until

USER_FILES = {
    ".hermes/config.yaml": "# mine\nmodel:\n    default: x  # why\nmcp_servers:\n    a: {url: b}\n",
    ".claude.json": '{\n  "numStartups": 3\n}',
    ".claude/settings.json": json.dumps(
        {"hooks": {"Stop": [{"hooks": [{"type": "command", "command": "say done"}]}]}}, indent=4
    ),
    ".codex/config.toml": '# mine\r\nmodel = "x"\r\n\r\n[mcp_servers.a]\r\ncommand = "a"\r\n',
    ".gemini/settings.json": '{\n  // mine\n  "theme": "dark"\n}\n',
    ".config/opencode/opencode.jsonc": '{\n\t"model": "x", /* mine */\n}\n',
    ".cursor/mcp.json": '{"mcpServers": {"a": {"command": "a"}}}',
    ".copilot/settings.json": '{"experimental": false, "theme": "dark"}',
    ".hermes/profiles/ops/config.yaml": "plugins:\n  enabled: [other]\n",
}


@pytest.fixture
def home(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")  # No host of the developer's counts as present.
    return Path.home()


@pytest.fixture
def install(home, monkeypatch, capsys):
    def run(*arguments, expect=0):
        monkeypatch.setattr(sys, "argv", [CONDUIT])
        assert main.run(["install", *arguments]) == expect
        captured = capsys.readouterr()
        return captured.out + captured.err

    return run


def write_files(home, files):
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(text.encode())


def read_files(home):
    files = (path for path in home.rglob("*") if path.is_file())
    return {str(path.relative_to(home)): path.read_bytes().decode() for path in files}


def test_every_host_is_set_up_once_and_restored_exactly(home):
    def run_install(*arguments):
        output = subprocess.check_output(
            [CONDUIT, "install", "--json", "--experimental", *arguments]
        )
        return [change["action"] for change in json.loads(output)["changes"]]

    write_files(home, USER_FILES)
    assert set(run_install("--dry-run")) == {"added"}
    assert read_files(home) == USER_FILES

    assert set(run_install()) == {"added", "unchanged"}  # Four hosts share one skill.
    files = read_files(home)
    servers = [
        YAML().load(files[".hermes/config.yaml"])["mcp_servers"],
        json.loads(files[".claude.json"])["mcpServers"],
        tomllib.loads(files[".codex/config.toml"])["mcp_servers"],
        jsonc.load(files[".gemini/settings.json"])["mcpServers"],
        json.loads(files[".cursor/mcp.json"])["mcpServers"],
        json.loads(files[".copilot/mcp-config.json"])["mcpServers"],
        YAML().load(files[".hermes/profiles/ops/config.yaml"])["mcp_servers"],
    ]
    assert [(s["conduit"]["command"], s["conduit"]["args"]) for s in servers] == [
        (CONDUIT, ["mcp"])
    ] * 7
    opencode = jsonc.load(files[".config/opencode/opencode.jsonc"])["mcp"]["conduit"]
    assert opencode == {"type": "local", "command": [CONDUIT, "mcp"]}
    for root in (".hermes", ".claude", ".agents"):
        assert f"\n{CONDUIT} whoami\n" in files[f"{root}/skills/conduit/SKILL.md"]
    profile = YAML().load(files[".hermes/profiles/ops/config.yaml"])
    assert profile["plugins"]["enabled"] == ["other", "conduit"]
    assert "CONDUIT_REQUEST_ID" in profile["terminal"]["client_env_passthrough"]
    plugin = files[".hermes/profiles/ops/plugins/conduit/__init__.py"]
    ast.parse(plugin, feature_version=(3, 11))  # The oldest Python that Hermes runs on.
    assert json.dumps([CONDUIT, "hook", "hermes"]) in plugin
    for name in USER_FILES.keys() - {".copilot/settings.json"}:
        remaining = iter(files[name])
        assert all(character in remaining for character in USER_FILES[name]), name

    assert set(run_install()) == {"unchanged"}
    assert read_files(home) == files
    run_install("--remove")
    assert read_files(home) == USER_FILES


@pytest.mark.parametrize(
    ("host", "name", "text"),
    [
        ("claude", ".claude/settings.json", '{"hooks": {}, "key": "secret"}'),
        ("claude", ".claude/settings.json", '{\n  "hooks": {\n    "Stop": [ ]\n  }\n}'),
        ("claude", ".claude.json", '\ufeff{\r\n"key": "secret",\r\n"mcpServers": {\r\n}\r\n}'),
        ("claude", ".claude.json", ""),
        ("gemini", ".gemini/settings.json", '{"hooks": null, "experimental": {}, "key": "secret"}'),
        ("hermes", ".hermes/config.yaml", "hooks: {}\nkey: secret\nmcp_servers:\nb: 1"),
        ("hermes", ".hermes/config.yaml", "plugins:\n  enabled: []  # none\nkey: secret\n"),
        ("codex", ".codex/config.toml", 'key = "secret"\n[mcp_servers]'),
    ],
)
def test_remove_restores_the_original_bytes(home, install, host, name, text):
    write_files(home, {name: text})
    install(host)
    install(host, "--experimental", "--budget", "5")
    assert "secret" not in read_files(home)[".conduit/install.json"]
    install(host, "--remove")
    assert read_files(home) == {name: text}


def test_remove_keeps_edits_made_after_install(home, install):
    write_files(home, {".gemini/settings.json": '{"hooks": {}, "theme": "dark"}'})
    install("gemini", "--experimental")
    path = home / ".gemini/settings.json"
    path.write_text(path.read_text().replace("dark", "light"))
    install("gemini", "--remove")
    assert path.read_text() == '{"hooks": {}, "theme": "light"}'


def test_experimental_setting_needs_consent(home, install):
    assert "conduit install copilot --experimental" in install("copilot")
    for answer, is_enabled in ((b"\n", False), (b"y\n", True)):
        controller, terminal = pty.openpty()
        os.write(controller, answer)
        subprocess.run([CONDUIT, "install", "copilot"], stdin=terminal, stdout=terminal, check=True)
        assert b"experimental=true" in os.read(controller, 4096)
        os.close(controller)
        os.close(terminal)
        assert (".copilot/settings.json" in read_files(home)) == is_enabled


def test_only_hosts_that_are_present_are_touched(home, install):
    assert "Found no agent host" in install(expect=2)
    assert "hermes, claude" in install("emacs", expect=2)
    (home / ".cursor").mkdir()
    assert "agent mcp enable conduit" in install()
    assert {name.split("/")[0] for name in read_files(home)} == {".cursor", ".agents", ".conduit"}
    assert "Nothing was changed" in install("Cursor")


def test_shared_skill_is_removed_with_its_last_host(home, install):
    install("codex", "gemini")
    install("--remove", "codex")
    assert ".agents/skills/conduit/SKILL.md" in read_files(home)
    install("--remove", "gemini")
    assert "conduit" not in str(read_files(home))


@pytest.mark.parametrize(
    ("host", "name", "text", "cause", "lines"),
    [
        ("claude", ".claude.json", '{\n"a": oops', "line 2", '"mcpServers": {'),
        ("codex", ".codex/config.toml", "a = = 1", "line 1", "[mcp_servers.conduit]"),
        ("hermes", ".hermes/config.yaml", "a: 1\n\tb", "line 2", "mcp_servers:\n  conduit:"),
        (
            "cursor",
            ".cursor/mcp.json",
            '{"mcpServers": {"conduit": {"url": "http://x"}}}',
            "another program's",
            CONDUIT,
        ),
        ("claude", ".claude/skills/conduit/SKILL.md", "Plumbing.", "Another skill", "Move it"),
    ],
)
def test_a_file_that_cannot_be_edited_is_skipped(home, install, host, name, text, cause, lines):
    write_files(home, {name: text})
    printed = install(host, expect=1)
    assert cause in printed
    assert lines in printed
    assert read_files(home)[name] == text
    assert len(read_files(home)) > 1


def test_symlinks_and_modes_are_preserved_and_a_bom_is_accepted(home, install):
    write_files(home, {"dotfiles/gemini.json": '\ufeff{"theme": "é"}', ".cursor/mcp.json": "{}"})
    target, link = home / "dotfiles/gemini.json", home / ".gemini/settings.json"
    target.chmod(0o640)
    link.parent.mkdir()
    link.symlink_to(target)
    install("gemini")
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o640
    assert list(json.loads(target.read_text())) == ["theme", "mcpServers", "hooks"]
    (home / ".cursor/mcp.json").chmod(0o444)
    assert "read-only" in install("cursor", expect=1)


def test_a_moved_conduit_updates_its_entries_and_keeps_what_the_user_added(
    home, install, monkeypatch
):
    old = {"command": "/old/conduit", "args": ["mcp", "--as", "me"], "env": {"A": "1"}, "trust": 1}
    user_hook = {"type": "command", "command": "say done"}
    hook = {"type": "command", "command": "/old/conduit hook gemini --budget 5"}
    settings = {
        "mcpServers": {"conduit": old},
        "hooks": {"AfterAgent": [{"hooks": [hook, user_hook]}]},
    }
    write_files(home, {".gemini/settings.json": json.dumps(settings)})
    monkeypatch.setenv("CONDUIT_HOME", other_home := str(home / "my home"))
    assert "updated" in install("gemini")
    updated = json.loads(read_files(home)[".gemini/settings.json"])
    env = {"A": "1", "CONDUIT_HOME": other_home}
    assert updated["mcpServers"]["conduit"] == old | {"command": CONDUIT, "env": env}
    hook["command"] = f"env 'CONDUIT_HOME={other_home}' {CONDUIT} hook gemini --budget 5"
    assert updated["hooks"]["AfterAgent"] == [{"hooks": [hook, user_hook]}]
    install("gemini", "--remove")
    remaining = json.loads(read_files(home)[".gemini/settings.json"])
    assert remaining == {"hooks": {"AfterAgent": [{"hooks": [user_hook]}]}}


def test_hosts_are_found_where_their_variables_point(home, install, monkeypatch):
    for variable in ("HERMES_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(variable, str(home / variable))
    write_files(home, {"XDG_CONFIG_HOME/opencode/opencode.json": '{"mcp": {"servers": {}}}'})
    install("hermes", "claude-code", "codex", "opencode")
    files = read_files(home)
    expected = {
        "HERMES_HOME/config.yaml",
        "CLAUDE_CONFIG_DIR/.claude.json",
        "CODEX_HOME/hooks.json",
    }
    assert expected < set(files)
    assert (
        "conduit" in json.loads(files["XDG_CONFIG_HOME/opencode/opencode.json"])["mcp"]["servers"]
    )


def test_a_missing_extra_names_its_install_command(home, install, monkeypatch, capsys):
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    assert "pip install '.[mcp]'" in install("claude", expect=1)
    assert ".claude/settings.json" in read_files(home)
    assert ".claude.json" not in read_files(home)
    for command in (["mcp"], ["serve", "x", "--runner", "acp", "--", "true"]):
        assert main.run(command) == 2
        assert "pip install '.[mcp]'" in capsys.readouterr().err


def create_fake_systemctl(directory, script):
    (directory / "systemctl").write_text(f"#!/bin/sh\n{script}\n")
    (directory / "systemctl").chmod(0o755)
    return {"PATH": f"{directory}{os.pathsep}{os.environ['PATH']}"}


def test_the_login_service_restarts_served_agents(nodes, tmp_path):
    lab = nodes("lab", "100% my home")
    env = create_fake_systemctl(tmp_path, f'echo "$@" >> {tmp_path}/calls')
    lab.serve("shout", "--", "tr", "a-z", "A-Z")
    service = Path(lab.json("up", "--at-login", env=env)["service"])
    if sys.platform != "darwin":
        assert (tmp_path / "calls").read_text() == f"--user enable {service.name}\n"
        assert f'Environment="CONDUIT_HOME={tmp_path}/100%% my home"' in service.read_text()
    assert sys.executable in service.read_text()

    lab.down()
    program, *arguments = login_service.NODE_COMMAND
    node = lab.spawn(*arguments, program=program)
    wait_until(lambda: os.path.exists(Home(lab.home).socket))
    assert lab.agent().ask("shout", "back") == "BACK"
    assert lab.pid == node.pid
    lab.run("down", "--at-login", env=env)
    assert node.wait(30) == 0
    assert not service.exists()


def test_without_systemd_the_refusal_gives_the_command_to_run(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setenv("PATH", create_fake_systemctl(tmp_path, "echo No bus >&2; exit 1")["PATH"])
    with pytest.raises(ConduitError, match=r"No bus.*-m conduit\.node"):
        login_service.enable_login_service(Home().path)
    assert read_files(Path.home()) == {}


def test_macos_gets_a_launchd_agent(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", "darwin")
    home = Home(tmp_path / "a & b")
    agent = plistlib.loads(login_service.enable_login_service(home.path).read_bytes())
    assert agent["ProgramArguments"] == list(login_service.NODE_COMMAND)
    assert agent["EnvironmentVariables"] == {"CONDUIT_HOME": home.path}
    assert (agent["RunAtLoad"], agent["KeepAlive"]) == (True, {"SuccessfulExit": False})
    assert login_service.disable_login_service(home.path).name == f"{agent['Label']}.plist"
