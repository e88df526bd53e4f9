"""The benchmarks and soak scripts use the tests' helpers, and CI does not otherwise load them."""

import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATHS = [*ROOT.glob("benchmarks/[a-z]*.py"), *ROOT.glob("soak/[a-z]*.py")]


@pytest.mark.parametrize("name", sorted(f"{path.parent.name}.{path.stem}" for path in PATHS))
def test_module_can_be_imported(name):
    assert importlib.import_module(name).__doc__
