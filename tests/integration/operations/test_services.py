"""The node under a service manager, and its life cycle."""

import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.nodes import CONDUIT, TIMEOUT_SECONDS, has_exited, wait_until
from tests.support.text_messages import queue_text, send_text, wait_for_status

EXAMPLES = Path(__file__).parents[3] / "examples"
BLOCK_UNTIL_FILE = 'for i in $(seq 2000); do [ -e "$0" ] && break; sleep 0.02; done; '


def start_foreground(node, *options):
    process = node.spawn("up", "--foreground", *options)
    assert f"is up as {node.name}" in process.stderr.readline()
    return process


def test_the_health_check_never_starts_the_node(nodes):
    lab = nodes("lab")
    assert lab.json("status", "--no-start", expect=1)["error"]["code"] == "node_unavailable"
    assert not lab.home.exists()
    assert lab.pid == lab.json("status", "--no-start")["pid"]
    lab.kill()
    assert "is not running" in lab.run("status", "--no-start", expect=1).stderr
    assert lab.processes() == []


def test_sigterm_finishes_running_requests_and_starts_no_other(pair, tmp_path):
    laptop, lab = pair
    gate = tmp_path / "gate"
    lab.serve("shout", "--", "tr", "a-z", "A-Z")
    lab.serve("slow", "--", "sh", "-c", BLOCK_UNTIL_FILE + "conduit ask --to shout -", gate)
    detached_pid = lab.pid
    process = start_foreground(lab)
    assert lab.pid == process.pid
    wait_until(lambda: has_exited(detached_pid))
    assert "already runs" in lab.run("up", "--foreground", expect=1).stderr
    laptop.wait_for_agent("slow@lab")
    running_id = send_text(laptop, "slow", "first", until="read")["request_id"]
    waiting_id = send_text(laptop, "slow", "second", until="delivered")["request_id"]

    process.send_signal(signal.SIGTERM)
    wait_until(lambda: "waiting up to 30 s for running requests: 1" in lab.log)
    gate.touch()
    assert process.wait(TIMEOUT_SECONDS) == 0
    assert wait_for_status(laptop, running_id)["result"] == "FIRST"
    assert laptop.call("status", request_id=waiting_id)["state"] == "delivered"
    wait_until(lambda: not lab.processes())
    lab.run("up")
    assert wait_for_status(laptop, waiting_id)["result"] == "SECOND"


def test_the_drain_ends_after_the_grace_period(nodes, tmp_path):
    lab = nodes("lab")
    process = start_foreground(lab, "--grace-period", "0.1")
    lab.serve("slow", "--", "sh", "-c", BLOCK_UNTIL_FILE + "cat", tmp_path / "gate")
    send_text(lab, "slow", "x", until="read")
    process.send_signal(signal.SIGTERM)
    assert process.wait(TIMEOUT_SECONDS) == 0
    assert "stopping with requests still running: 1" in lab.log


def test_upgrading_a_running_team_interrupts_no_request(nodes, tmp_path):
    script = "import conduit; conduit.__version__ = '0.0.9'\n"
    script += "from conduit.node.__main__ import main; raise SystemExit(main())"
    laptop, lab, gate = nodes("laptop"), nodes("lab"), tmp_path / "gate"
    lab.join(laptop)
    lab.serve("slow", "--", "sh", "-c", BLOCK_UNTIL_FILE + 'echo run >> "$0.runs"; cat', gate)
    laptop.wait_for_agent("slow@lab")
    request_ids = [send_text(laptop, "slow", "one", until="read")["request_id"]]
    request_ids.append(queue_text(laptop, "slow", "two"))
    lab.down()
    laptop.down()
    old_nodes = [
        n.spawn("-c", script, "--foreground", 30, program=sys.executable) for n in (lab, laptop)
    ]
    for process in old_nodes:
        assert "conduit 0.0.9 is up" in process.stderr.readline()
    assert laptop.json("status", "--no-start")["version"] == "0.0.9"
    for node, process in zip((lab, laptop), old_nodes, strict=True):
        assert node.json("up")["version"] != "0.0.9"
        assert process.wait(TIMEOUT_SECONDS) == 75  # So that a service manager restarts it.
    gate.touch()
    assert [wait_for_status(laptop, id)["result"] for id in request_ids] == ["one", "two"]
    assert Path(f"{gate}.runs").read_text() == "run\nrun\n"


def test_a_node_is_renamed_by_removal_and_a_new_join(pair):
    laptop, lab = pair
    lab.serve("echo", "--", "cat")
    laptop.wait_for_agent("echo@lab")
    request_id = send_text(laptop, "echo", "before")["request_id"]
    refusal = lab.run_expecting_error("join", laptop.call("invite")["code"], "--name", "gpu")
    assert "conduit remove lab" in refusal["message"]
    laptop.run("remove", "lab")
    assert lab.json("join", laptop.call("invite")["code"], "--name", "gpu")["node"] == "gpu"
    laptop.wait_for_agent("echo@gpu")
    assert send_text(laptop, "echo@gpu", "after")["result"] == "after"
    assert [node["name"] for node in laptop.call("nodes")] == ["laptop", "gpu"]
    assert request_id in [entry["request_id"] for entry in lab.call("log")]


def test_uninstalling_leaves_no_process_and_no_file(pair):
    laptop, lab = pair
    lab.serve("echo", "--", "cat")
    laptop.run("remove", "lab")
    lab.run("down", "--at-login")
    wait_until(lambda: not lab.processes())
    shutil.rmtree(lab.home)
    assert list(Path.home().iterdir()) == []
    assert [node["name"] for node in laptop.call("nodes")] == ["laptop"]


def test_peers_stay_listed_after_the_last_link_is_disconnected(pair):
    laptop, lab = pair
    lab.serve("echo", "--", "cat")
    laptop.wait_for_agent("echo@lab")
    for link in laptop.call("node")["links"]:
        laptop.run("disconnect", link["name"])
    laptop.down()
    laptop.wait_for_agent("echo@lab", online=False)
    status = laptop.json("send", "--to", "echo", "kept", "--timeout", "0", expect=3)
    assert (status["state"], status["reason"]) == ("queued", "There is no link to lab.")
    assert "There is no link to lab." in laptop.run("doctor", expect=1).stdout
    lab.join(laptop)
    assert wait_for_status(laptop, status["request_id"])["result"] == "kept"


@pytest.mark.needs("systemd-analyze")
def test_systemd_accepts_the_example_unit(tmp_path):
    text = (EXAMPLES / "service/conduit.service").read_text()
    unit = tmp_path / "conduit.service"
    unit.write_text(text.replace("/opt/conduit/bin/conduit", CONDUIT))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (result.returncode, unit.name in result.stderr) == (0, False), result.stderr


def test_the_help_leads_with_the_newcomers_six_commands(nodes):
    section = nodes("lab").run("--help").stdout.split("\n\n")[1].splitlines()
    assert [line.split()[0] for line in section[1:]] == [
        "demo",
        "invite",
        "join",
        "serve",
        "agents",
        "ask",
    ]


def test_the_dockerfiles_commands_run_and_its_sources_exist(nodes):
    lab, text = nodes("lab"), (EXAMPLES / "service/Dockerfile").read_text()
    for line in re.findall(r"^COPY (.*) \S+$", text, re.MULTILINE):
        assert all((EXAMPLES.parent / source).exists() for source in line.split())
    health_check, command = (json.loads(a)[1:] for a in re.findall(r"CMD (\[.*\])", text))
    lab.run(*health_check, expect=1)
    process = lab.spawn(*command)
    assert "is up as lab" in process.stderr.readline()
    lab.run(*health_check)
    process.send_signal(signal.SIGTERM)
    assert process.wait(TIMEOUT_SECONDS) == 0
