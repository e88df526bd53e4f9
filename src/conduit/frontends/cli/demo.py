"""A demonstration on two temporary nodes, with the commands that a user would type."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import output
from conduit.frontends.cli.parser import Parser
from conduit.platform.spawning import get_module_command

_HANDLER = """\
import re, sys
codeword, a, b = re.search(r"Codeword (\\S+): what is (\\d+)\\*(\\d+)", sys.stdin.read()).groups()
print(f"Codeword {codeword}: {int(a) * int(b)}")
"""
_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


def configure_demo(parser: Parser) -> None:
    parser.add_argument("--broker", metavar="URL", help="go through this broker, not directly")


def run_demo(args: Namespace) -> int:
    """Pair two scratch nodes on this machine, show what conduit does, and clean up.

    Examples:
      conduit demo
      conduit demo --broker mqtt://127.0.0.1:1883
    """
    with tempfile.TemporaryDirectory(prefix="conduit-demo-") as directory:
        demo = _Demo(Path(directory), quiet=args.json)
        try:
            demo.run_steps(args.broker)
        finally:
            for node in ("laptop", "lab"):
                demo.execute(node, "down")
    closing = "\nBoth nodes are gone. For the real thing: conduit invite"
    return output.print_result(args, {"ok": True, "steps": demo.steps}, closing)


class _Demo:
    """Runs the steps in `directory`, and records each one's command and output."""

    def __init__(self, directory: Path, quiet: bool) -> None:
        self._directory = directory
        self._quiet = quiet
        self.steps: list[dict[str, Any]] = []

    def run_steps(self, broker: str | None) -> None:
        """Run and print each step of the demo, through `broker` or else a loopback link."""
        (self._directory / "multiply.py").write_text(_HANDLER)
        (self._directory / "text.json").write_text(json.dumps(_SCHEMA))
        to_ops = ("--as", "scout", "--to", "ops")

        self._print("1. Two nodes pair, with one code.")
        route = ("--broker", broker) if broker else ("--listen", "127.0.0.1:0")
        code = self._run_step(
            "laptop", "invite", *route, display_text="invite", silent=True
        ).strip()
        self._run_step("lab", "join", code, display_text=f"join {code[:24]}...")

        self._print("\n2. A script becomes an agent, and scout asks it from the other node.")
        serve = ("serve", "ops", "--method", "message", "--schema", "text.json", "--detach", "--")
        display_text = f"{shlex.join(serve)} python multiply.py"
        self._run_step("lab", *serve, sys.executable, "multiply.py", display_text=display_text)
        self._run_step("laptop", "ask", *to_ops, "Codeword ZEBRA-9174: what is 17*23?")

        self._print("\n3. A mistyped method is refused before anything is sent.")
        self._run_step(
            "laptop", "ask", *to_ops, "--method", "mesage", "hello", expected_status=output.REFUSED
        )

        self._print("\n4. A message for a stopped node waits, and the sender is told just that.")
        self._run_step("lab", "down")
        question = "Codeword HERON-2048: what is 12*34?"
        self._run_step(
            "laptop", "send", *to_ops, "--id", "later", question, expected_status=output.PENDING
        )
        self._run_step("lab", "up", silent=True)
        self._run_step("laptop", "wait", "later", "--as", "scout", "--timeout", "30")
        self._run_step("laptop", "status", "later")

    def execute(self, node: str, *argv: str) -> subprocess.CompletedProcess[str]:
        env = {name: value for name, value in os.environ.items() if not name.startswith("CONDUIT_")}
        env |= {"CONDUIT_HOME": str(self._directory / node), "CONDUIT_NODE": node}
        command = get_module_command("conduit", *argv)
        return subprocess.run(command, cwd=self._directory, env=env, capture_output=True, text=True)

    def _run_step(
        self,
        node: str,
        *argv: str,
        display_text: str = "",
        expected_status: int = output.OK,
        silent: bool = False,
    ) -> str:
        command = f"conduit {display_text or shlex.join(argv)}"
        self._print(f"  {node}$ {command}")
        process = self.execute(node, *argv)
        printed = (process.stdout + process.stderr).strip()
        if process.returncode != expected_status:
            reason = printed.removeprefix("conduit: ")
            raise ConduitError(ErrorCode.DEMO_FAILED, f"The demo stopped at `{command}`: {reason}")
        self.steps.append({"node": node, "command": command, "output": "" if silent else printed})
        if not silent:
            self._print("\n".join(f"    {line}" for line in printed.splitlines()))
        return process.stdout

    def _print(self, text: str) -> None:
        if not self._quiet:
            output.print_text(text)
