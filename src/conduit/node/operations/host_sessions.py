"""The operations with which a coding-agent host's processes keep its agent online and wakeable."""

from collections.abc import Callable, Hashable
from typing import Any

from msgspec.structs import replace

from conduit.api.requests import AttachSessionCall, DetachSessionCall, WaitForWakeCall
from conduit.node.client_connection import Call
from conduit.node.host_sessions import HostSessionTracker
from conduit.node.operation_table import DEFERRED, operation
from conduit.node.runtime import Runtime
from conduit.node.serializer import Json
from conduit.store.message_query import MessageQuery


class _EngineBackend:
    """The `SessionBackend` of a running node. An agent can be unregistered at any time."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._engine = runtime.engine

    def open_card(self, name: str, description: str) -> None:
        self._engine.register_implicit_agent(name)
        card = self._engine.get_card(name)
        if description and not card.has_handler:
            self._engine.put_card(
                replace(
                    card,
                    description=card.description or description,
                    online=True,
                    heartbeat=0,
                    is_implicit=False,
                    connection_bound=True,
                )
            )

    def close_card(self, name: str, description: str) -> None:
        self._engine.set_activity(name, "idle")
        self._engine.set_wakeable(name, False)
        card = self._engine.local_cards.get(name)
        if description and card and not card.has_handler:
            self._engine.set_online(name, False)
            self._runtime.scheduler.spawn(self._delete_if_unused(name, description))

    def set_wakeable(self, name: str, wakeable: bool) -> None:
        self._engine.set_wakeable(name, wakeable)

    def is_idle(self, name: str) -> bool:
        return self._engine.get_declared_activity(name) == "idle"

    def get_wake_key(self, name: str, budget: int) -> Hashable | None:
        if (message := self._engine.find_message_needing_turn(name, budget)) is None:
            return None
        first_unread = next(self._engine.iter_unread(name), message)
        return message.row_id, message.unread_kind, first_unread.row_id

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Callable[[], None]:
        scheduler = self._runtime.scheduler
        return scheduler.loop.call_later(seconds, scheduler.call_guarded, callback).cancel

    async def _delete_if_unused(self, name: str, description: str) -> None:
        query = MessageQuery(agent=name, limit=1)
        if await self._runtime.read_history(lambda history: history.search(query, {})):
            return
        if any(room.has_local_member(name) for room in self._engine.list_rooms()):
            return
        card = self._engine.local_cards.get(name)
        is_unchanged = card and card.description == description and not card.capabilities
        if card and is_unchanged and not (card.online or self._engine.get_unread_count(name)):
            self._engine.unregister_agent(name)


def get_session_tracker(runtime: Runtime) -> HostSessionTracker:
    return runtime.get_adapter_state(
        HostSessionTracker, lambda: HostSessionTracker(_EngineBackend(runtime))
    )


@operation(AttachSessionCall)
def attach_session(call: Call, request: AttachSessionCall) -> Json:
    tracker, name = get_session_tracker(call.runtime), call.get_agent(request)
    connection = call.connection
    tracker.attach(name, connection, request.description)
    connection.call_on_close(call.runtime, lambda: tracker.detach(name, connection))
    return {}


@operation(DetachSessionCall)
def detach_session(call: Call, request: DetachSessionCall) -> Json:
    get_session_tracker(call.runtime).detach(call.get_agent(request), call.connection)
    return {}


@operation(WaitForWakeCall)
def wait_for_wake(call: Call, request: WaitForWakeCall) -> Any:
    runtime, name = call.runtime, call.get_agent(request)
    tracker, is_woken = get_session_tracker(runtime), False
    runtime.engine.register_implicit_agent(name)

    def update_tracker() -> bool:
        tracker.update(name)
        return False

    def wake() -> None:
        nonlocal is_woken
        is_woken = True
        runtime.waiters.finish(waiter)

    def respond() -> None:
        tracker.remove_waker(name, call)
        call.respond({"wake": is_woken})

    waiter = runtime.waiters.wait_for_mailbox(name, request.timeout, update_tracker, respond)
    call.waiter = waiter
    tracker.add_waker(name, call, request.budget, wake)
    return DEFERRED
