"""The blocking SDK: an `AsyncAgent` on a background thread."""

import asyncio
import atexit
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator, Sequence
from functools import cache, partial, wraps
from typing import Any, Concatenate, Self, TypeForm
from weakref import WeakSet

from conduit.api.responses import Message
from conduit.platform.event_loop import create_event_loop
from conduit.sdk.agent import AsyncAgent
from conduit.sdk.caller import NO_PARAMS, FilePath
from conduit.sdk.questions import InputCallback
lazy from conduit.sdk.tools import Framework, create_tools, list_teammates

_open_agents: WeakSet[Agent] = WeakSet()
_loop_lock = threading.Lock()


@cache
def _start_background_loop() -> asyncio.AbstractEventLoop:
    loop = create_event_loop()
    threading.Thread(target=loop.run_forever, name="conduit", daemon=True).start()
    # Closing flushes the last lease acknowledgements. Otherwise answers would be redelivered.
    atexit.register(lambda: [agent.close() for agent in list(_open_agents)])
    return loop


def _run_blocking[T](loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on `loop`, in the caller's context. Ctrl-C cancels it and awaits its exit."""
    finished = threading.Lock()
    finished.acquire()
    tasks: list[asyncio.Task[T]] = []

    def start_task() -> None:
        tasks.append(asyncio.Task(coroutine, loop=loop, eager_start=True))
        tasks[0].add_done_callback(lambda _: finished.release())

    loop.call_soon_threadsafe(start_task)
    try:
        finished.acquire()
    except BaseException:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        finished.acquire()
        raise
    return tasks[0].result()


def _make_blocking[**P, T](
    method: Callable[Concatenate[AsyncAgent, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Agent, P], T]:
    @wraps(method)
    def call(self: Agent, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _run_blocking(self._loop, method(self._agent, *args, **kwargs))

    return call


def _make_blocking_iterator[**P, T](
    method: Callable[Concatenate[AsyncAgent, P], AsyncGenerator[T]],
) -> Callable[Concatenate[Agent, P], Iterator[T]]:
    @wraps(method)
    def iterate(self: Agent, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        generator = method(self._agent, *args, **kwargs)
        try:
            while (item := _run_blocking(self._loop, _get_next(generator))) is not None:
                yield item
        finally:
            # This does not block, since the garbage collector can call it from any thread.
            asyncio.run_coroutine_threadsafe(_close(generator), self._loop)

    return iterate


async def _get_next[T](iterator: AsyncIterator[T]) -> T | None:
    return await anext(iterator, None)


async def _close(generator: AsyncGenerator[Any]) -> None:
    await generator.aclose()


class Agent:
    """The blocking form of `AsyncAgent`. Any thread may call it, including its own handlers."""

    def __init__(
        self,
        name: str | None = None,
        *,
        home: FilePath | None = None,
        description: str | None = None,
    ) -> None:
        self._agent = AsyncAgent(name, home=home, description=description)
        with _loop_lock:
            self._loop = _start_background_loop()
        self.name = self._agent.name
        self.handle = self._agent.handle
        _open_agents.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __del__(self) -> None:
        if (agent := getattr(self, "_agent", None)) and agent.client.session:
            asyncio.run_coroutine_threadsafe(agent.close(), self._loop)

    def method[F: Callable[..., Any]](self, function: F) -> F:
        """Serve `function`. Its name, signature and docstring become the contract."""
        return self._agent.method(function)

    def ask[T = Any](
        self,
        to: str,
        method: str,
        params: Any = NO_PARAMS,
        *,
        result_type: TypeForm[T] | None = None,
        timeout: float | None = None,
        ttl: float | None = None,
        id: str | None = None,
        reply_to: str = "",
        attach: Sequence[FilePath] = (),
        delay: float = 0,
        on_input: InputCallback | None = None,
        output_directory: FilePath | None = None,
    ) -> T:
        """See `AsyncAgent.ask`. `_make_blocking` cannot preserve its type parameter."""
        coroutine = self._agent.ask(
            to,
            method,
            params,
            result_type=result_type,
            timeout=timeout,
            ttl=ttl,
            id=id,
            reply_to=reply_to,
            attach=attach,
            delay=delay,
            on_input=on_input,
            output_directory=output_directory,
        )
        return _run_blocking(self._loop, coroutine)

    def messages(self, *, wait: float | None = None) -> Iterator[Message]:
        """See `AsyncAgent.messages`."""
        stream = self._agent.messages(wait=wait)
        try:
            while message := _run_blocking(self._loop, _get_next(stream)):
                yield message
        finally:
            # This does not block, since the garbage collector can call it from any thread.
            self._loop.call_soon_threadsafe(stream.release_lease)

    def tools(
        self,
        framework: Framework | None = None,
        *,
        capability: str = "",
        timeout: float | None = None,
    ) -> list[Any]:
        """See `AsyncAgent.tools`. These tools work on any event loop."""

        async def ask(to: str, method: str, params: Any) -> Any:
            coroutine = self._agent.ask(to, method, params, timeout=timeout)
            if asyncio.get_running_loop() is self._loop:
                return await coroutine
            return await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(coroutine, self._loop)
            )

        run_blocking = partial(_run_blocking, self._loop)
        cards = _run_blocking(self._loop, list_teammates(self._agent.client, self.name, capability))
        return create_tools(cards, framework, ask, run_blocking)

    serve = _make_blocking(AsyncAgent.serve)
    stream = _make_blocking_iterator(AsyncAgent.stream)
    as_completed = _make_blocking_iterator(AsyncAgent.as_completed)
    retry = _make_blocking(AsyncAgent.retry)
    request_input = _make_blocking(AsyncAgent.request_input)
    handlers = _make_blocking(AsyncAgent.handlers)
    send = _make_blocking(AsyncAgent.send)
    broadcast = _make_blocking(AsyncAgent.broadcast)
    wait = _make_blocking(AsyncAgent.wait)
    status = _make_blocking(AsyncAgent.status)
    cancel = _make_blocking(AsyncAgent.cancel)
    create_room = _make_blocking(AsyncAgent.create_room)
    join_room = _make_blocking(AsyncAgent.join_room)
    leave_room = _make_blocking(AsyncAgent.leave_room)
    rooms = _make_blocking(AsyncAgent.rooms)
    room_history = _make_blocking(AsyncAgent.room_history)
    inbox = _make_blocking(AsyncAgent.inbox)
    reply = _make_blocking(AsyncAgent.reply)
    progress = _make_blocking(AsyncAgent.progress)
    agents = _make_blocking(AsyncAgent.agents)
    card = _make_blocking(AsyncAgent.card)
    register = _make_blocking(AsyncAgent.register)
    open = _make_blocking(AsyncAgent.open)
    heartbeat = _make_blocking(AsyncAgent.heartbeat)
    unregister = _make_blocking(AsyncAgent.unregister)
    node_status = _make_blocking(AsyncAgent.node_status)
    log = _make_blocking(AsyncAgent.log)
    config = _make_blocking(AsyncAgent.config)
    invite = _make_blocking(AsyncAgent.invite)
    invitations = _make_blocking(AsyncAgent.invitations)
    revoke_invitation = _make_blocking(AsyncAgent.revoke_invitation)
    connect_hermes = _make_blocking(AsyncAgent.connect_hermes)
    apply = _make_blocking(AsyncAgent.apply)
    restore = _make_blocking(AsyncAgent.restore)
    backup = _make_blocking(AsyncAgent.backup)
    delete = _make_blocking(AsyncAgent.delete)
    metrics = _make_blocking(AsyncAgent.metrics)
    close = _make_blocking(AsyncAgent.close)
