"""One module for each store format. Its `migrate` converts a store from the previous format."""

import sqlite3


def execute_statements(db: sqlite3.Connection, script: str) -> None:
    """Run `script` within the open transaction, which `executescript` would commit."""
    for statement in script.split(";\n"):
        db.execute(statement)
