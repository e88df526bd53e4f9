"""The signals that stop a process, and a timeout for blocking calls."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
lazy import asyncio

type _SignalHandler = Callable[[int, FrameType | None], object]

_TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def add_stop_handler(callback: Callable[[int], object], *, ignore_hangup: bool = False) -> None:
    """Have the running event loop call `callback` with the number of each stop signal.

    Those are Ctrl-C, `kill` and, unless `ignore_hangup`, the closing of the terminal.
    """
    if ignore_hangup:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    for number in _TERMINATION_SIGNALS + (() if ignore_hangup else (signal.SIGHUP,)):
        asyncio.get_running_loop().add_signal_handler(number, callback, number)


def exit_with_signal(number: int) -> None:
    """End this process at once, as if it had not handled the signal `number`."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def handle_termination(handler: _SignalHandler) -> AbstractContextManager[None]:
    """Within the block, call `handler` on Ctrl-C and `kill`."""
    return _replace_handlers(_TERMINATION_SIGNALS, handler)


def raise_on_interrupt() -> AbstractContextManager[None]:
    """Within the block, Ctrl-C raises KeyboardInterrupt, even in a running event loop."""
    return _replace_handlers((signal.SIGINT,), signal.default_int_handler)


@contextmanager
def _replace_handlers(numbers: Sequence[int], handler: _SignalHandler) -> Iterator[None]:
    previous_handlers = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


@contextmanager
def raise_on_timeout(timeout: float, error: Exception) -> Iterator[None]:
    """Raise `error` in the main thread if the block takes more than `timeout` seconds."""

    def raise_error(*_: object) -> None:
        raise error

    signal.signal(signal.SIGALRM, raise_error)
    signal.setitimer(signal.ITIMER_REAL, timeout)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
