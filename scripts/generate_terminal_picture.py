"""Generates docs/terminal.svg from the output of two real nodes and a broker on loopback.

Run: python -m scripts.generate_terminal_picture
"""

import io
import re
import subprocess
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

from tests.support.brokers import broker
from tests.support.nodes import TIMEOUT_SECONDS, Nodes

PICTURE_PATH = Path(__file__).parents[1] / "docs/terminal.svg"
COMMANDS = (
    ("laptop", "conduit invite"),
    ("lab", "conduit join {code}"),
    ("lab", "conduit serve shout --detach -- tr a-z A-Z"),
    ("laptop", 'conduit ask --to shout "hello"'),
)
PROMPT_STYLES = {"laptop": "bold cyan", "lab": "bold yellow"}
CODE_PATTERN = re.compile(r"\S{80,}")
SHOWN_CODE_LENGTH = 32


def run_commands(directory):
    """Yield the node's name, the command and the output for each of `COMMANDS`."""
    with broker(directory) as mqtt, Nodes(directory) as create_node:
        nodes, code = {name: create_node(name) for name in PROMPT_STYLES}, ""
        for name, template in COMMANDS:
            command = template.format(code=code)
            output = subprocess.check_output(
                ["sh", "-c", command],
                env=nodes[name].env | {"CONDUIT_BROKER": mqtt.url, "PYTHONUNBUFFERED": "1"},
                stderr=subprocess.STDOUT,
                text=True,
                timeout=TIMEOUT_SECONDS,
            )
            code = code or CODE_PATTERN.search(output)[0]
            yield name, command, output


def truncate_code(text):
    return CODE_PATTERN.sub(lambda match: match[0][:SHOWN_CODE_LENGTH] + "…", text)


def render_picture(steps):
    console = Console(record=True, width=84, file=io.StringIO())
    for name, command, output in steps:
        prompt = (f"{name}$ ", PROMPT_STYLES[name])
        console.print(Text.assemble(prompt, (truncate_code(command), "bold")))
        console.print(Text(truncate_code(output).rstrip()))
    svg = console.export_svg(title="conduit", unique_id="terminal")
    return re.sub(r"@font-face \{.*?\}", "", svg, flags=re.S)  # Those load a font from a CDN.


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        PICTURE_PATH.write_text(render_picture(run_commands(Path(directory))))
