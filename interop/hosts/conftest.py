"""The fixture `install_host`, and the summary of the measured wake times."""

import contextlib
import os
import socket
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psutil
import pytest

from interop.hosts.launch import CONFIGURATORS, Launch
from interop.hosts.model_server import ModelServer
from interop.hosts.terminal import Terminal

WAKE_SECONDS = pytest.StashKey[dict]()


@dataclass
class InstalledHost:
    """A host on which `conduit install` has run. `environment` has none of conduit's variables."""

    launch: Launch
    project: Path
    environment: dict
    model: ModelServer
    exit_stack: contextlib.ExitStack

    def __post_init__(self):
        self._terminal_numbers = count()

    def open_terminal(self, *arguments, **variables):
        socket_path = self.project.parent / f"tmux-{next(self._terminal_numbers)}"
        command = [*self.launch.command, *arguments]
        terminal = Terminal(socket_path, command, self.project, self.environment | variables)
        self.exit_stack.callback(terminal.close)
        return terminal


def kill_processes(home):
    """Kill what the hosts left behind, such as Codex's daemon. Only those have this HOME."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("HOME") == str(home):
                process.kill()


@pytest.fixture
def install_host(pair, tmp_path_factory):
    """`install_host("claude")` sets up that host on the node `laptop`, in a directory `app`."""
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "Run the hosts only through interop/hosts/run."
    with contextlib.ExitStack() as exit_stack:

        def install(name):
            home = tmp_path_factory.mktemp("h")
            (project := home / "app").mkdir()
            model = exit_stack.enter_context(ModelServer())
            exit_stack.callback(model.shutdown)
            exit_stack.callback(kill_processes, home)
            launch = CONFIGURATORS[name](home, project, model.url)
            environment = {"HOME": str(home), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
            pair[0].run("install", name, "--experimental", env=environment)
            environment |= launch.environment | {"CONDUIT_BROKER": os.environ["CONDUIT_BROKER"]}
            return InstalledHost(launch, project, environment, model, exit_stack)

        yield install


@pytest.fixture
def wake_seconds(request):
    """The times from `send` to the model's request, by host."""
    return request.config.stash.setdefault(WAKE_SECONDS, {})


def pytest_terminal_summary(terminalreporter, config):
    for name, times in config.stash.get(WAKE_SECONDS, {}).items():
        formatted = ", ".join(f"{seconds:.2f}" for seconds in times)
        terminalreporter.write_line(
            f"{name}: seconds from send to the model's request: {formatted}"
        )
