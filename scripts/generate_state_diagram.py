"""Generates the state diagram of docs/architecture.md from `states.TRANSITIONS`.

Run: python -m scripts.generate_state_diagram
"""

import re
from pathlib import Path

from conduit.model.states import TRANSITIONS, State

PAGE_PATH = Path(__file__).parents[1] / "docs/architecture.md"


def render_diagram():
    edges = [
        f"    {source} --> {target}"
        for source in State
        for target in State
        if target in TRANSITIONS[source]
    ]
    return "\n".join(["```mermaid", "stateDiagram-v2", "    direction LR", *edges, "```"])


def render_page():
    page, count = re.subn(
        r"```mermaid\n.*?```", render_diagram(), PAGE_PATH.read_text(), flags=re.S
    )
    assert count == 1, f"{PAGE_PATH} must have one mermaid block, and has {count}"
    return page


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
