"""Real nodes in scratch homes, driven through the CLI or their sockets."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from conduit import Agent
from conduit.client import startup
from conduit.client.connection import Connection
from conduit.home import Home

CONDUIT = str(Path(sys.executable).with_name("conduit"))
TIMEOUT_SECONDS = 40


def wait_until(condition, timeout=TIMEOUT_SECONDS):
    """Poll `condition`, and return its first true value. For changes that have no event."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not become true before the timeout"
        time.sleep(0.02)
    return value


def has_exited(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


class Node:
    def __init__(self, name, home):
        self.name = name
        self.home = home
        self._children = []
        self._agents = []

    @property
    def env(self):
        path = f"{Path(CONDUIT).parent}{os.pathsep}{os.environ['PATH']}"
        variables = {"CONDUIT_HOME": str(self.home), "CONDUIT_NODE": self.name, "PATH": path}
        return os.environ | variables

    def run(self, *args, expect=0, input=None, env=None, **options):
        """Run `conduit ARGS`, and check its exit status unless `expect` is None."""
        result = subprocess.run(
            [CONDUIT, *map(str, args)],
            env=self.env | (env or {}),
            input=input or "",
            capture_output=True,
            text=True,
            timeout=90,
            **options,
        )
        assert "Traceback" not in result.stderr, result.stderr
        assert expect is None or result.returncode == expect, (
            result.returncode,
            result.stdout,
            result.stderr,
        )
        return result

    def json(self, command, *args, **options):
        return json.loads(self.run(command, "--json", *args, **options).stdout)

    def run_expecting_error(self, command, *args, **options):
        return self.json(command, *args, expect=2, **options)["error"]

    def spawn(self, *args, program=CONDUIT, env=None, **options):
        """Start `conduit ARGS` in the background. It is killed after the test."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        argv = [program, *map(str, args)]
        child = subprocess.Popen(argv, env=self.env | (env or {}), text=True, **pipes | options)
        self._children.append(child)
        return child

    def call(self, type, **fields):
        """Make one socket call, which is much faster than `run`. `agent_name` is sent as `as`."""
        self.start()
        connection = Connection(Home(self.home))
        try:
            return connection.call(type, {"as": fields.pop("agent_name", ""), **fields})
        finally:
            connection.close()

    def agent(self, name=None, **options):
        self.start()
        self._agents.append(Agent(name, home=self.home, **options))
        return self._agents[-1]

    def start(self):
        if not os.path.exists(Home(self.home).store):  # The first start takes its name from `env`.
            self.run("up")
        return self

    def join(self, inviter, broker=None):
        route = {"broker": broker} if broker else {"listen": "127.0.0.1:0"}
        return self.call("join", code=inviter.call("invite", **route)["code"])

    def join_via_broker(self, inviter, broker):
        """Join through `broker`, and keep all traffic of this node on it."""
        self.disable_direct_paths()
        return self.join(inviter, broker)

    def disable_direct_paths(self):
        self.call("config", key="direct_paths", value=False)

    def serve(self, name, *args):
        """`conduit serve NAME --detach ARGS`, where ARGS ends with `-- CMD`."""
        return self.json("serve", name, "--detach", *args)

    def wait_for_agent(self, address, online=True):
        def find_card():
            cards = self.call("agents")
            return next(
                (c for c in cards if (c["address"], c["online"]) == (address, online)), None
            )

        return wait_until(find_card)

    @property
    def pid(self):
        return self.call("node")["pid"]

    def kill(self):
        os.kill(pid := self.pid, signal.SIGKILL)
        wait_until(lambda: has_exited(pid))

    def down(self):
        startup.stop(Home(self.home))

    def processes(self):
        """Return the processes whose CONDUIT_HOME is the home of this node."""
        home = os.path.realpath(self.home)
        matches = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                process_home = process.environ().get("CONDUIT_HOME")
                if (
                    process_home
                    and os.path.realpath(process_home) == home
                    and process.pid != os.getpid()
                ):
                    matches.append(process)
        return matches

    def destroy(self):
        for agent in self._agents:
            agent.close()
        for child in self._children:
            child.kill()
        while processes := self.processes():  # A node restarts its handlers, and they restart it.
            for action in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with contextlib.suppress(psutil.Error):
                        action(process)
            wait_until(lambda: all(has_exited(process.pid) for process in processes))
        for child in self._children:
            with child:
                pass
        with contextlib.suppress(OSError):
            os.unlink(Home(self.home).socket)

    @property
    def log(self):
        path = Path(Home(self.home).log)
        return path.read_text() if path.exists() else ""


class Nodes:
    def __init__(self, directory):
        self._directory = directory
        self._nodes = []

    def __call__(self, name, directory=None):
        self._nodes.append(Node(name, self._directory / (directory or name)))
        return self._nodes[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self._nodes:
            node.destroy()
        for node in self._nodes:
            assert "Traceback" not in node.log, node.log
