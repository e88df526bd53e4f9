"""The typed asynchronous client of the node, shared by the SDK and every front end."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from time import monotonic
from typing import Any, Literal, Self, overload

import msgspec
from msgspec import Raw, UnsetType

from conduit.api import requests as calls
from conduit.api import responses
from conduit.client.async_connection import Decoder, MultiplexedConnection
from conduit.client.requests import generate_id
from conduit.client.retry import RETRY_DELAY_SECONDS
from conduit.client.session import SocketLine, SocketSession
from conduit.errors import ConduitError, ErrorCode
from conduit.home import Home
from conduit.model.exact_json import parse_exact_float
from conduit.model.message import AttachmentSet
lazy from conduit import staging
lazy from conduit.client.async_staging import stage_files_in_thread
lazy from conduit.staging import FilePath

type Follower = Callable[[str, dict[str, Any]], None]
type _StatusCalls = calls.SendCall | calls.SentMessageCall | calls.ReplyCall

_RESPONSE_TYPES: frozendict[type[calls.SocketCall], Any] = frozendict(
    {
        calls.SendCall: responses.Status,
        calls.WaitCall: responses.Status,
        calls.RetryCall: responses.Status,
        calls.StatusCall: responses.Status,
        calls.CancelCall: responses.Status,
        calls.ReplyCall: responses.Status,
        calls.BroadcastCall: responses.BroadcastResult,
        calls.InboxCall: responses.InboxPage,
        calls.LogCall: list[responses.LogEntry],
        calls.StuckCall: list[responses.LogEntry],
        calls.SentCall: responses.SentPage,
        calls.AgentsCall: list[responses.CardView],
        calls.RegisterCall: responses.CardView,
        calls.HeartbeatCall: responses.CardView,
        calls.NodeCall: responses.NodeStatus,
        calls.NodesCall: list[responses.NodeView],
        calls.InviteCall: responses.InviteResult,
    }
)


def is_outage(error: BaseException) -> bool:
    """Return whether `error` means that the node is restarting, or cannot write at present."""
    if isinstance(error, ConduitError):
        return error.code == ErrorCode.STORE_UNAVAILABLE
    return isinstance(error, ConnectionError)


@cache
def get_decoder(response_type: Any, exact_numbers: bool = False) -> Decoder[Any]:
    float_hook = parse_exact_float if exact_numbers else float
    return msgspec.json.Decoder(response_type, float_hook=float_hook).decode


class NodeClient:
    """Calls the node with the types of `conduit.api`. It starts the node, and retries in order.

    With `exact_numbers`, a number in params or a result that a float would alter is returned as an
    `ExactNumber`, which `encode_body` and `format_value` write back unchanged.
    """

    def __init__(self, home: Home | None = None, *, exact_numbers: bool = False) -> None:
        self.home = home or Home()
        self.listeners: dict[str, Callable[[dict[str, Any]], None]] = {}
        """The callback for the data of each event, by name. See also `listen`."""
        self.on_work: Callable[[list[Raw]], None] | None = None
        """The callback for the undecoded data of consecutive `work` events."""
        self._exact_numbers = exact_numbers
        self._connection = MultiplexedConnection(self.home, self._dispatch_events)
        self._followers: dict[str, Follower] = {}
        # For callers that need the fewest Python calls for each request.
        self.submit = self._connection.submit
        self.abandon = self._connection.abandon
        self.connect = self._connection.connect

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._connection.close()

    @property
    def session(self) -> SocketSession | None:
        """The open session with the node, if there is one."""
        return self._connection.session

    @overload
    async def call(self, request: _StatusCalls, **options: Any) -> responses.Status: ...
    @overload
    async def call(self, request: calls.BroadcastCall) -> responses.BroadcastResult: ...
    @overload
    async def call(self, request: calls.InboxCall, **options: Any) -> responses.InboxPage: ...
    @overload
    async def call(
        self, request: calls.LogCall | calls.StuckCall, **options: Any
    ) -> list[responses.LogEntry]: ...
    @overload
    async def call(self, request: calls.SentCall, **options: Any) -> responses.SentPage: ...
    @overload
    async def call(self, request: calls.AgentsCall, **options: Any) -> list[responses.CardView]: ...
    @overload
    async def call(
        self, request: calls.RegisterCall | calls.HeartbeatCall, **options: Any
    ) -> responses.CardView: ...
    @overload
    async def call(self, request: calls.NodeCall, **options: Any) -> responses.NodeStatus: ...
    @overload
    async def call(self, request: calls.NodesCall, **options: Any) -> list[responses.NodeView]: ...
    @overload
    async def call(self, request: calls.InviteCall, **options: Any) -> responses.InviteResult: ...
    @overload
    async def call(self, request: calls.SocketCall, **options: Any) -> Any: ...
    async def call(self, request: calls.SocketCall, **options: Any) -> Any:
        """Like `call_as`, with the usual response type of `request`.

        A `brief` request has another response type, so it needs `call_as`. For one agent's card,
        use `get_card`.
        """
        return await self.call_as(_RESPONSE_TYPES.get(type(request), Any), request, **options)

    async def call_json(self, request: calls.SocketCall, **options: Any) -> Any:
        """Like `call_as`, but return plain dicts and lists."""
        response_type: Any = Any
        return await self.call_as(response_type, request, **options)

    async def get_card(self, address: str) -> responses.CardView:
        return await self.call_as(responses.CardView, calls.AgentsCall(name=address))

    async def call_as[T](
        self,
        response_type: type[T],
        request: calls.SocketCall,
        *,
        attach: Sequence[FilePath] = (),
        follow: Follower | None = None,
        retry: bool = True,
    ) -> T:
        """Send `request`, and return its response as a `response_type`, or raise its error.

        A new message with no `request_id` is given one. If the response has `leased`, pass that
        to `ack_leases` once the messages have been handed over, or else to `release_leases`.

        `attach` lists files for a send or a reply, and copying them counts towards its `timeout`.
        `follow` receives the name and data of each `status` and `progress` event of the call. With
        `request.stream`, it receives `output` events, and the others only with `request.follow`.
        Without `retry`, the node is not started, and ConnectionError reports that it is absent.
        """
        if isinstance(request, calls.MessageOptions) and not request.request_id:
            request.request_id = generate_id()
        if follow and isinstance(request, calls.WaitOptions) and not request.stream:
            request.follow = True
        bundle = await self._stage_attachments(request, attach) if attach else None
        try:
            decode = get_decoder(response_type, self._exact_numbers)  # type: ignore[arg-type]
            future: asyncio.Future[T] = self.submit(request, decode, retry=retry)
            call_id = request.id
            if follow:
                self._followers[call_id] = follow
            try:
                return await future
            except asyncio.CancelledError:
                self.abandon(future)
                raise
            finally:
                self._followers.pop(call_id, None)
        except ConduitError as error:
            if bundle:
                staging.discard_files(self.home, bundle, error)
            raise

    def ack_leases(self, row_ids: Sequence[int] | UnsetType | None) -> None:
        """Mark leased messages as read. After a reconnect they have been released already."""
        if row_ids and (session := self._connection.session):
            session.ack_leases(row_ids)

    def release_leases(
        self, row_ids: Sequence[int] | UnsetType | None, *, unseen: bool = False
    ) -> None:
        """Return leased messages to their mailbox. With `unseen`, they are not `redelivered`."""
        if row_ids:
            request = calls.ReleaseCall(row_ids=list(row_ids), no_response=True, unseen=unseen)
            self._connection.notify(request)

    async def listen(self, *topics: Literal["mail", "roster"]) -> None:
        """Deliver the events of `topics` to `listeners` until cancelled, across node restarts.

        Events are missed while disconnected, so the listeners `connected` and `disconnected` are
        called too.
        """
        is_first_attempt = True
        while True:
            try:
                if session := await self.connect(start_stopped_node=is_first_attempt):
                    await self.call(calls.ListenCall(topics=set(topics)), retry=False)
                    self._dispatch_event("connected", {})
                    await session.wait_closed()
                    self._dispatch_event("disconnected", {})
            except (ConnectionError, ConduitError) as error:
                if not is_outage(error):
                    raise
            is_first_attempt = False
            await asyncio.sleep(RETRY_DELAY_SECONDS)

    async def _stage_attachments(
        self, request: calls.SocketCall, paths: Sequence[FilePath]
    ) -> dict[str, Any] | None:
        assert isinstance(request, calls.SendCall | calls.ReplyCall)
        started_at, loop = monotonic(), asyncio.get_running_loop()
        on_start = partial(loop.call_soon_threadsafe, partial(self._offer_files, request))
        bundle = await stage_files_in_thread(self.home, paths, on_start=on_start)
        request.attachments = msgspec.convert(bundle, AttachmentSet)
        if isinstance(request, calls.SendCall) and request.timeout:
            request.timeout = max(request.timeout - (monotonic() - started_at), 0)
        return bundle

    def _offer_files(self, request: calls.SocketCall, bundle: dict[str, Any]) -> None:
        if isinstance(request, calls.SendCall):
            offer = calls.OfferFilesCall(**msgspec.structs.asdict(request))
            offer.attachments = msgspec.convert(bundle, AttachmentSet)
            with suppress(ConduitError):  # The send that follows reports any error.
                self.submit(offer, bool).add_done_callback(asyncio.Future.exception)

    def _dispatch_events(self, events: list[SocketLine]) -> None:
        work: list[Raw] = []
        for event in events:
            if event.id == "work":
                work.append(event.data)
                continue
            # These overtake `work`, which a handler would otherwise begin and then interrupt.
            if work and self.on_work and event.id not in ("stop", "drain"):
                self.on_work(work)
                work = []
            self._dispatch_event(event.id, get_decoder(Any, self._exact_numbers)(event.data))
        if work and self.on_work:
            self.on_work(work)

    def _dispatch_event(self, name: str, data: dict[str, Any]) -> None:
        if listener := self.listeners.get(name):
            listener(data)
        elif follower := self._followers.get(data.get("call", "")):
            follower(name, data)
