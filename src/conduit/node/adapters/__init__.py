"""Foreign interfaces on the local socket. They use the engine's commands, as the native
operations do, and nothing else in the node imports them."""

import pkgutil
from importlib import import_module


def load_adapters() -> None:
    """Import every adapter, which registers its operations and hooks."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
