"""Generates docs/errors.md from `ErrorCode`. Run: python -m scripts.generate_errors_page"""

import inspect
import re
from pathlib import Path

from conduit.errors import ErrorCode

PAGE_PATH = Path(__file__).parents[1] / "docs/errors.md"
INTRODUCTION = """\
<!-- Generated from src/conduit/errors.py by: python -m scripts.generate_errors_page -->

# Error codes

An error has a `code` for programs, and a `message` for people that gives the cause and the fix.
Rely on the code, since messages can be reworded. Where there is a fix, the JSON also has the
message's parts: `cause`, `hint`, and `example`, a call that would work.

A code appears in a refusal, in the `error` of a message that failed or is held up, or in the
`error` of a connection. *Transient* means that the condition can clear with no change to the call.
A message that is held up stays stored, so do not send it again. A handler or another system can
also fail a message with a code of its own.
"""


def render_page():
    lines = [INTRODUCTION.rstrip()]
    source = inspect.getsource(ErrorCode)
    for heading, name in re.findall(r"^    (?:# (.+)|([A-Z_]+) = )", source, re.M):
        if heading:
            lines += ["", f"## {heading}", "", "| code | meaning | transient |", "|---|---|---|"]
        else:
            code = ErrorCode[name]
            lines.append(f"| `{code}` | {code.description} | {'yes' * code.retriable} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
