"""Decides when to notify. The mailbox is the queue: each unread request is announced once."""

import asyncio
import logging

import msgspec
from msgspec import Struct

from conduit.api.requests import NotificationTarget
from conduit.bridges.base import Check
from conduit.errors import ConduitError
from conduit.model.message import LOCAL_NODE_ID, MessageRecord, UnreadKind
from conduit.model.names import ROOM_PREFIX
from conduit.model.questions import is_approval_request
from conduit.model.rooms import get_text
from conduit.node.notifications.content import MAX_LISTED_REQUESTS, Notification, WaitingRequest
from conduit.node.scheduler import Scheduler
from conduit.protocol.engine import Engine
from conduit.protocol.storage import RecordKind
from conduit.store.storage import SqliteStorage
lazy from conduit.links.retry import iter_backoff_delays
lazy from conduit.node.notifications.channels import deliver_notification

log = logging.getLogger(__name__)

_MIN_INTERVAL_SECONDS = 1.0
_MAX_INTERVAL_SECONDS = 60.0
_MAX_RETRY_DELAY_SECONDS = 300.0


class _StoredSubscription(Struct):
    """The field names are persisted. `announced` holds row ids of unread requests."""

    target: NotificationTarget
    announced: set[int]


class _Subscription:
    """Notifies the target of one mailbox, in a task of its own."""

    def __init__(
        self,
        mailbox: str,
        stored: _StoredSubscription,
        engine: Engine,
        storage: SqliteStorage,
        scheduler: Scheduler,
    ) -> None:
        self.stored = stored
        self.last_error: ConduitError | None = None
        self._mailbox = mailbox
        self._engine = engine
        self._storage = storage
        self._scheduler = scheduler
        self._has_new_requests = asyncio.Event()
        self._has_new_requests.set()
        self.task = scheduler.spawn(self._run())

    def handle_change(self, message: MessageRecord) -> None:
        is_due = message.unread_kind == UnreadKind.REQUEST and not message.envelope.is_passive_post
        if is_due and message.row_id not in self.stored.announced:
            self._has_new_requests.set()

    def save(self) -> None:
        record = msgspec.json.encode(self.stored)
        self._storage.put_record(RecordKind.NOTIFICATION, self._mailbox, record)
        self._engine.request_commit()

    async def _run(self) -> None:
        while await self._has_new_requests.wait():
            # The interval doubles for as long as new requests arrive within it.
            interval = _MIN_INTERVAL_SECONDS
            while self._has_new_requests.is_set() and await self._notify_with_retry():
                await asyncio.sleep(interval)
                interval = min(2 * interval, _MAX_INTERVAL_SECONDS)

    async def _notify_with_retry(self) -> bool:
        """Announce the new requests. Return False if none of them is still unread."""
        delays = iter_backoff_delays(_MIN_INTERVAL_SECONDS, _MAX_RETRY_DELAY_SECONDS)
        while True:
            self._has_new_requests.clear()
            senders = self._list_unread_senders()
            new_row_ids = [
                row_id
                for row_id, sender in senders.items()
                if row_id not in self.stored.announced and not self._is_passive_post(row_id, sender)
            ]
            if not new_row_ids:
                return False
            notification = self._create_notification(new_row_ids)
            # Wait for the commit, so that a crash cannot undo a request that was announced.
            self._engine.request_commit()
            await self._scheduler.wait_until(lambda: True, _MAX_RETRY_DELAY_SECONDS)
            try:
                await deliver_notification(self.stored.target, notification)
            except ConduitError as error:
                if not self.last_error:
                    log.warning("cannot notify %s: %s", self._mailbox, error.cause)
                self.last_error = error
                await asyncio.sleep(next(delays))
            else:
                self.last_error, self.stored.announced = None, set(senders)
                self.save()
                return True

    def _list_unread_senders(self) -> dict[int, str]:
        """Return the sender of each unread request, by row id in ascending order."""
        card = self._engine.local_cards.get(self._mailbox)
        if card and card.has_handler:
            return {}
        keys = self._storage.iter_unread_keys(self._mailbox)
        return {row_id: sender for row_id, _, sender in keys}

    def _is_passive_post(self, row_id: int, sender: str) -> bool:
        """Only a post has a room in its `sender`, so no other message has to be loaded."""
        message = self._storage.get_message(row_id) if ROOM_PREFIX in sender else None
        return message is not None and message.envelope.is_passive_post

    def _create_notification(self, row_ids: list[int]) -> Notification:
        listed = filter(None, map(self._storage.get_message, row_ids[:MAX_LISTED_REQUESTS]))
        requests = [
            WaitingRequest(
                kind=_get_kind(message),
                sender=self._engine.get_address(message.source_node_id, message.envelope.sender),
                request_id=message.envelope.id,
                room=message.envelope.thread if message.envelope.is_post else "",
                verified=message.envelope.verified,
                text=get_text(self._storage.get_params(message))
                if self.stored.target.include_text
                else "",
            )
            for message in listed
        ]
        recipient = self._engine.get_address(LOCAL_NODE_ID, self._mailbox)
        return Notification(recipient, requests, len(row_ids))


def _get_kind(message: MessageRecord) -> str:
    if message.envelope.question:
        return "approval" if is_approval_request(message.envelope) else "question"
    return "mention" if message.envelope.is_post else "request"


class Notifier:
    """The notification targets of this node's agents."""

    def __init__(self, engine: Engine, storage: SqliteStorage, scheduler: Scheduler) -> None:
        self._engine = engine
        self._storage = storage
        self._scheduler = scheduler
        self._subscriptions: dict[str, _Subscription] = {}
        for mailbox, record in storage.get_records(RecordKind.NOTIFICATION).items():
            self._subscribe(mailbox, msgspec.json.decode(record, type=_StoredSubscription))

    def list_mailboxes(self) -> list[str]:
        return sorted(self._subscriptions)

    def set_target(self, mailbox: str, target: NotificationTarget | None) -> None:
        """Replace the target of `mailbox`, or with None remove it."""
        if previous := self._subscriptions.pop(mailbox, None):
            previous.task.cancel()
            self._storage.put_record(RecordKind.NOTIFICATION, mailbox, None)
        if target:
            announced = previous.stored.announced if previous else set()
            self._subscribe(mailbox, _StoredSubscription(target, announced)).save()

    def handle_changes(self, messages: list[MessageRecord]) -> None:
        if self._subscriptions:
            for message in messages:
                if subscription := self._subscriptions.get(message.envelope.recipient):
                    subscription.handle_change(message)

    def run_checks(self) -> list[Check]:
        """Return the result of each target's last attempt, for `doctor`."""
        checks = []
        for mailbox, subscription in self._subscriptions.items():
            if error := subscription.last_error:
                cause = f"The last notification for {mailbox} failed. {error.cause}"
                checks.append(Check("notify", False, cause, error.hint))
            else:
                channel = "a URL" if subscription.stored.target.url else "a command"
                checks.append(Check("notify", True, f"{mailbox} is notified through {channel}"))
        return checks

    def _subscribe(self, mailbox: str, stored: _StoredSubscription) -> _Subscription:
        subscription = _Subscription(mailbox, stored, self._engine, self._storage, self._scheduler)
        self._subscriptions[mailbox] = subscription
        return subscription
