"""One step of a node. The daemon and the simulation both run this function."""

from collections.abc import Iterable
from typing import Protocol

from conduit.protocol.engine import Engine
from conduit.protocol.events import EngineEvent, FileTask, OutboundFrame
from conduit.protocol.storage import Storage


class Driver(Protocol):
    """The I/O around an engine."""

    def handle_events(self, events: list[EngineEvent]) -> None:
        """Prepare output for local clients, without releasing it. This may issue commands."""

    def release_output(self, file_tasks: list[FileTask]) -> None:
        """Write to local clients, and start `file_tasks`. What they depend on is now durable."""


def run_step(engine: Engine, storage: Storage, driver: Driver) -> float:
    """Finish what the commands so far began, commit once, and only then release the output.

    Return the seconds after which the next step is due, unless a command requests one sooner.
    If this raises, memory may be ahead of the disk: reopen the storage and create a new engine.
    """
    outputs = [engine.collect_output()]
    while outputs[-1].events:
        driver.handle_events(outputs[-1].events)
        outputs.append(engine.collect_output())
    for output in outputs:
        _send_frames(output.early_frames)
    if outputs[-1].sync_required:
        storage.commit()
    for output in outputs:
        _send_frames(output.frames)
    driver.release_output([*output.file_tasks for output in outputs])
    return outputs[-1].timeout


def _send_frames(frames: Iterable[OutboundFrame]) -> None:
    for frame in frames:
        frame.transport.send(frame.to, frame.data, frame.on_accepted)
