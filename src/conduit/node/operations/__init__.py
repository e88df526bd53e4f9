"""The native operations of the local socket, each defined once. All front ends call these."""

import pkgutil
from importlib import import_module


def load_operations() -> None:
    """Import every module of this package, which registers its operations."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
