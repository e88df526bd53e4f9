from pathlib import Path

from conduit.node.operation_table import list_operation_names
from conduit.node.operations import load_operations

DOCS = Path(__file__).parents[3] / "docs"


def test_every_operation_has_a_row_in_the_reference():
    load_operations()
    lines = [(DOCS / page).read_text().splitlines() for page in ("socket.md", "deskbrid.md")]
    first_cells = " ".join(row.split("|")[1] for page in lines for row in page if row[:1] == "|")
    assert [name for name in list_operation_names() if f"`{name}`" not in first_cells] == []
