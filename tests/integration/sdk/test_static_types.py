"""What a type checker tells a user of the SDK."""

import re
from pathlib import Path

from mypy import api as mypy

PROGRAM = """\
from conduit import Agent, AsyncAgent

async def main(agent: AsyncAgent, blocking: Agent) -> None:
    status = await agent.send("a", "hi", until="delivered")
    await agent.send("a", "hi", until="deliverd")  # error
    blocking.wait("1", until="deliverd")  # error
    print(status.state == "delivered")
    print(status.state == "deliverd")  # error
    (await agent.ask("a", "hi", result_type=list[int])).append("text")  # error
    blocking.ask("a", "hi", result_type=int).upper()  # error
    blocking.ask("a", "hi").anything()
    async for message in agent.messages():
        print(message.txet)  # error
"""


def test_checker_catches_misspelled_states_and_misused_results(monkeypatch, tmp_path):
    monkeypatch.chdir(Path(__file__).parents[3])  # The cache of the project's own check is reused.
    (path := tmp_path / "program.py").write_text(PROGRAM)
    output = mypy.run([str(path)])[0]
    expected_lines = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if "# error" in line}
    assert set(map(int, re.findall(r"program.py:(\d+): error", output))) == expected_lines, output
