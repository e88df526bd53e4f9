"""docs/errors.md lists every code that conduit raises."""

import ast

from conduit.errors import ErrorCode
from scripts.generate_errors_page import PAGE_PATH, render_page


def test_page_is_current():
    assert PAGE_PATH.read_text() == render_page(), "Run: python -m scripts.generate_errors_page"
    assert all(f"| `{code}` | " in render_page() and code.description for code in ErrorCode)


def test_no_error_is_created_with_a_string_literal_as_its_code():
    locations = [
        f"{path}:{node.lineno}"
        for path in (PAGE_PATH.parents[1] / "src").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and getattr(node.func, "id", "") in ("ConduitError", "StorageError", "ErrorInfo")
        and node.args
        and isinstance(node.args[0], ast.Constant)
    ]
    assert locations == []
