import asyncio
import json
import os
import pty
import signal
import sys
from pathlib import Path

import psutil
import pytest

from conduit.errors import ConduitError
from conduit.handler_log import HandlerLog
from conduit.home import Home
from conduit.platform.watchdog import Watchdog
from conduit.runners import acp
from conduit.runners.acp import AcpAgent
from conduit.runners.acp_turn import AcpTurn
from conduit.runners.launcher import CommandLauncher
from tests.support.nodes import CONDUIT, has_exited, wait_until

FAKE_AGENT = str(Path(__file__).parents[2] / "support/fake_acp_agent.py")


def create_launcher(argv, directory):
    (home := Home(directory / "home")).create()
    return CommandLauncher(argv, os.environ, None, Watchdog(home.run), HandlerLog(home, "a"))


class AgentDriver:
    """Prompts the fake ACP agent, and reads its log."""

    def __init__(self, log, *flags, permitted=()):
        self.log = log
        self.launcher = create_launcher([sys.executable, FAKE_AGENT, str(log), *flags], log.parent)
        self.agent = AcpAgent(self.launcher, permitted)
        self.progress = asyncio.Queue()

    async def prompt(self, text, thread="t"):
        return await self.agent.prompt(thread, text, AcpTurn(self.progress.put))

    def get_log_values(self, expected_key):
        lines = map(str.split, self.log.read_text().splitlines())
        return [value for key, value in lines if key == expected_key]


@pytest.fixture
async def create_driver(tmp_path):
    drivers = []

    def create(*flags, **options):
        drivers.append(AgentDriver(tmp_path / "agent.log", *flags, **options))
        return drivers[-1]

    yield create
    for driver in drivers:
        await driver.agent.close()
        driver.launcher.watchdog.close()
        assert not any(psutil.pid_exists(int(pid)) for pid in driver.get_log_values("pid"))


async def test_one_process_keeps_a_session_per_thread(create_driver):
    driver = create_driver()
    answers = [await driver.prompt("COUNT", thread) for thread in "aaba"]
    (pid,) = driver.get_log_values("pid")
    assert answers == [f"turn {n} in {pid}" for n in (1, 2, 1, 3)]


async def test_concurrent_turns_have_separate_output(create_driver):
    driver = create_driver()
    texts = [f"ECHO {n} " + "é" * 100_000 for n in range(6)]
    answers = await asyncio.gather(*(driver.prompt(t, str(n % 3)) for n, t in enumerate(texts)))
    assert answers == texts
    assert len(driver.get_log_values("pid")) == 1


async def test_tool_calls_are_progress_and_not_part_of_the_answer(create_driver):
    driver = create_driver()
    assert await driver.prompt("WORK") == "Let me look.\n\nIt is 391."
    seen = [driver.progress.get_nowait() for _ in range(driver.progress.qsize())]
    assert seen == ["Writing", "Reading notes.txt", "Writing"]


@pytest.mark.parametrize(
    ("permitted", "choice"),
    [
        ((), "reject_once"),
        (("read", "edit"), "reject_once"),
        (("execute",), "allow_once"),
        (("all",), "allow_once"),
    ],
)
async def test_permission_is_denied_unless_its_kind_is_permitted(create_driver, permitted, choice):
    assert await create_driver(permitted=permitted).prompt("PERMIT execute") == choice


@pytest.mark.parametrize(("keyword", "process_count"), [("HANG", 1), ("STUBBORN", 2)])
async def test_cancel_is_passed_on_and_enforced(create_driver, monkeypatch, keyword, process_count):
    if keyword == "STUBBORN":
        monkeypatch.setattr(acp, "CANCEL_TIMEOUT_SECONDS", 0.1)
    driver = create_driver()
    turn = asyncio.create_task(driver.prompt(keyword))
    await driver.progress.get()
    turn.cancel()
    with pytest.raises(asyncio.CancelledError):
        await turn
    assert await driver.prompt("ECHO next") == "ECHO next"
    assert len(driver.get_log_values("pid")) == process_count
    assert len(driver.get_log_values("cancelled")) == 2 - process_count


@pytest.mark.parametrize(("flags", "turn"), [((), 1), (("--can-load",), 2)])
async def test_exited_agent_fails_its_turn_and_is_restarted(create_driver, flags, turn):
    driver = create_driver(*flags)
    with pytest.raises(ConduitError, match="exit status 1: out of memory"):
        await driver.prompt("DIE")
    assert await driver.prompt("COUNT") == f"turn {turn} in {driver.get_log_values('pid')[1]}"


@pytest.mark.parametrize(
    ("keyword", "pattern"), [("REFUSE", "refusal.*I will not"), ("LOGIN", "not signed in")]
)
async def test_an_unfinished_turn_is_a_failure(create_driver, keyword, pattern):
    with pytest.raises(ConduitError, match=pattern):
        await create_driver().prompt(keyword)


async def test_the_oldest_thread_is_closed_past_the_limit(create_driver, monkeypatch):
    monkeypatch.setattr(acp, "MAX_CONVERSATIONS", 2)
    driver = create_driver()
    for thread in "abac":
        await driver.prompt("COUNT", thread)
    assert driver.get_log_values("closed") == [driver.get_log_values("turn")[1]]


@pytest.mark.parametrize(
    ("command", "pattern"),
    [
        (["/no/such/agent"], "Cannot run /no/such/agent"),
        (["sh", "-c", "echo unknown flag >&2; exit 2"], "exit status 2: unknown flag.*--acp"),
    ],
)
async def test_non_acp_program_error_names_the_cause(tmp_path, command, pattern):
    launcher = create_launcher(command, tmp_path)
    with pytest.raises(ConduitError, match=pattern):
        await AcpAgent(launcher).start()
    launcher.watchdog.close()


def test_a_served_agent_across_two_nodes(pair, tmp_path):
    laptop, lab = pair
    log = tmp_path / "agent.log"
    options = ("--runner", "acp", "--permit", "edit")
    lab.serve("coder", *options, "--", sys.executable, FAKE_AGENT, log)
    laptop.wait_for_agent("coder@lab")
    scout, pid = laptop.agent("scout"), int(log.read_text().split()[1])

    assert "from scout@laptop:\n  ECHO\nThe sender is verified." in scout.ask("coder", "ECHO")
    assert scout.ask("coder", "COUNT", id="first") == f"turn 1 in {pid}"
    assert scout.ask("coder", "COUNT", reply_to="first") == f"turn 2 in {pid}"
    assert laptop.agent("nosy").ask("coder", "COUNT", reply_to="first") == f"turn 1 in {pid}"
    assert scout.ask("coder", "PERMIT edit") == "allow_once"
    assert scout.ask("coder", "PERMIT execute") == "reject_once"

    onward = json.dumps([CONDUIT, "send", "--to", "scout", "--id", "onward", "hello"])
    scout.ask("coder", f"RUN {onward}", id="cause")
    (sent,) = [entry for entry in laptop.call("log") if entry["request_id"] == "onward"]
    assert (sent["from"], sent["parent"], sent["hops"]) == ("coder@lab", "cause", 1)

    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        laptop.spawn("ask", "--as", "scout", "--to", "coder", "--id", "slow", "HANG", stderr=stderr)
        seen = b""
        while b"Running the tests" not in seen:
            seen += shown.read(4096)
        assert scout.cancel("slow", timeout=30).ok
    assert "cancelled" in log.read_text()

    with pytest.raises(ConduitError, match="exit status 1: out of memory"):
        scout.ask("coder", "DIE leaving a child")
    assert has_exited(int(log.read_text().split()[-1]))
    pid = int(scout.ask("coder", "COUNT").split()[-1])
    lab.call("unserve", agent_name="coder")
    wait_until(lambda: has_exited(pid))


def test_killing_serve_kills_the_agent_before_its_request_is_interrupted(nodes, tmp_path):
    lab, log = nodes("lab").start(), tmp_path / "agent.log"
    server = lab.spawn("serve", "coder", "--runner", "acp", "--", sys.executable, FAKE_AGENT, log)
    assert "Serving" in server.stderr.readline()
    status = lab.call("send", to="coder", params={"text": "STUBBORN"}, until="read")
    wait_until(lambda: "turn" in log.read_text())
    agent_pid = int(log.read_text().split()[1])
    os.kill(agent_pid, signal.SIGSTOP)  # Now it cannot exit merely because its stdin closes.
    server.kill()
    assert lab.call("wait", request_id=status["request_id"])["error"]["code"] == "interrupted"
    assert has_exited(agent_pid)


def test_detach_refuses_non_acp_program(nodes):
    refusal = nodes("lab").run_expecting_error(
        "serve", "coder", "--runner", "acp", "--detach", "--", "true"
    )
    assert "did not answer in the Agent Client Protocol" in refusal["message"]


@pytest.mark.parametrize("ending", ["Ctrl-C", "--stop", "down"])
def test_starting_agent_is_terminated_with_its_handler(nodes, ending):
    lab = nodes("lab").start()
    serve = lab.spawn("serve", "coder", "--runner", "acp", "--detach", "--", "sleep", "600")
    [silent] = wait_until(
        lambda: [process for process in lab.processes() if process.name() == "sleep"]
    )
    if ending == "Ctrl-C":
        serve.send_signal(signal.SIGINT)
    elif ending == "--stop":
        assert lab.json("serve", "coder", "--stop")["stopped"] == 1
    else:
        serve.send_signal(signal.SIGSTOP)
        lab.down()
    wait_until(lambda: has_exited(silent.pid), acp.START_TIMEOUT_SECONDS / 2)
    serve.kill()
    lab.down()
    assert lab.run_expecting_error("serve", "coder", "--stop")["code"] == "unknown_agent"
