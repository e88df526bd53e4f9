"""What every part of one engine shares: storage, time, randomness and the pending output."""

from collections.abc import Callable, Hashable
from typing import Any

import msgspec
from msgspec import Struct

from conduit.errors import ConduitError, ErrorCode
from conduit.model.names import find_near_matches, format_list, quote_text
from conduit.model.schemas import ValidationPending
from conduit.model.settings import Settings, describe_valid_values
from conduit.protocol.clock import Clock, SystemClocks
from conduit.protocol.events import EngineEvent, FileTask
from conduit.protocol.storage import PrekeyStorage, RecordKind, Storage

_VALIDATION_POLL_SECONDS = 0.02


class Dependencies(Struct, frozen=True):
    """All that an engine needs from outside. The protocol has no other I/O, clock or randomness."""

    storage: Storage
    prekey_storage: PrekeyStorage
    clocks: SystemClocks
    get_random_bytes: Callable[[int], bytes]
    request_step: Callable[[], None]  # Asks the driver to call `run_step` soon.


class Environment:
    """The services that the engine's parts use."""

    def __init__(self, dependencies: Dependencies) -> None:
        self.storage = dependencies.storage
        self.prekey_storage = dependencies.prekey_storage
        self.get_random_bytes = dependencies.get_random_bytes
        self.clock = Clock(dependencies.clocks, self.storage)
        self.boot_id = self.get_random_id()
        """Identifies this run of the engine to its peers."""
        records = self.storage.get_records(RecordKind.SETTING)
        values = {key: msgspec.json.decode(value) for key, value in records.items()}
        self.settings = msgspec.convert(values, Settings)
        self._request_step = dependencies.request_step
        self._is_step_requested = self._is_in_step = self._has_command = False
        self._events: list[EngineEvent] = []
        self._file_tasks: list[FileTask] = []
        self._deferred: dict[Hashable, tuple[ValidationPending, Callable[[], object]]] = {}

    def get_random_id(self) -> int:
        """Return a random positive integer of 56 bits."""
        return int.from_bytes(self.get_random_bytes(7)) + 1

    def renew_boot_id(self) -> None:
        """Make every frame that a peer created before now stale."""
        self.boot_id = self.get_random_id()

    def begin_command(self) -> None:
        """Called by every command. The first since the last step reads the clocks for them all."""
        self._has_command = True
        if not self._is_step_requested:
            self.request_step()

    def request_step(self) -> None:
        """Like `begin_command`, for a command whose only effect is a write to the storage."""
        if not self._is_step_requested:
            self._is_step_requested = True
            self.clock.refresh()
            self._request_step()

    def begin_pass(self) -> bool:
        """Begin a step, or continue it. Return whether anything can have become due.

        The commands that a driver issues during a step belong to that step, and its time.
        """
        is_due, self._has_command = self._has_command or not self._is_in_step, False
        if not self._is_in_step:
            self._is_in_step = self._is_step_requested = True
            self.clock.refresh()
        return is_due

    def end_step(self) -> None:
        self._is_in_step = self._is_step_requested = False

    def emit(self, event: EngineEvent) -> None:
        self._events.append(event)

    def take_events(self) -> list[EngineEvent]:
        events, self._events = self._events, []
        return events

    def submit_file_task(self, task: FileTask) -> None:
        self._file_tasks.append(task)

    def take_file_tasks(self) -> list[FileTask]:
        tasks, self._file_tasks = self._file_tasks, []
        return tasks

    def defer(
        self, key: Hashable, pending: ValidationPending, resume: Callable[[], object]
    ) -> None:
        """Call `resume` in a step, once `pending` has ended. This replaces an earlier `key`."""
        self._deferred[key] = (pending.with_traceback(None), resume)
        self.clock.schedule_timer(self.clock.now + _VALIDATION_POLL_SECONDS)

    def resume_deferred(self) -> None:
        for key in [key for key, (pending, _) in self._deferred.items() if pending.future.done()]:
            self._deferred.pop(key)[1]()
        if self._deferred:
            self.clock.schedule_timer(self.clock.now + _VALIDATION_POLL_SECONDS)

    def get_setting(self, key: str) -> Any:
        if key not in Settings.__struct_fields__:
            matches = find_near_matches(key, Settings.__struct_fields__)
            choices = f"The keys are: {format_list(Settings.__struct_fields__)}."
            raise ConduitError(
                ErrorCode.USAGE,
                f"There is no setting {quote_text(key)}.",
                hint=f"Did you mean '{matches[0]}'?" if matches else choices,
            )
        return getattr(self.settings, key)

    def change_setting(self, key: str, value: Any) -> None:
        """Store `value`, which may be the text form of a number or a boolean."""
        self.get_setting(key)
        try:
            values = msgspec.structs.asdict(self.settings) | {key: value}
            self.settings = msgspec.convert(values, Settings, strict=False)
        except msgspec.ValidationError:
            cause = f"{quote_text(str(value))} is not a valid value for {key}."
            hint = f"Use {describe_valid_values(key)}."
            raise ConduitError(ErrorCode.USAGE, cause, hint=hint) from None
        self.storage.put_record(RecordKind.SETTING, key, msgspec.json.encode(self.get_setting(key)))
