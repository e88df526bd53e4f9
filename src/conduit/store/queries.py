"""The named queries that select messages for the engine.

The table lags behind memory by the commit log. So each query is an SQL condition, for the rows in
the table, together with the equivalent predicate, for the records that changed since. A read
therefore never has to write. A unit test checks that the two forms agree.
"""

from collections.abc import Callable
from typing import NamedTuple

from conduit.model import states
from conduit.model.message import MessageRecord, UnreadKind


class Query(NamedTuple):
    """`condition` and `matches` both take one argument, which is `?1` in the SQL."""

    condition: str
    matches: Callable[[MessageRecord, str], object]
    index_name: str = ""  # Named where SQLite would otherwise scan by row id.


WITH_ID = Query("id = ?1", lambda message, request_id: message.envelope.id == request_id, "by_id")

UNREAD_REQUESTS = Query(
    "unread_kind = 1 AND recipient = ?1",
    lambda message, mailbox: (
        message.unread_kind == UnreadKind.REQUEST and message.envelope.recipient == mailbox
    ),
    "unread_requests",
)

UNREAD_REPLIES = Query(
    "unread_kind = 2 AND sender = ?1",
    lambda message, mailbox: (
        message.unread_kind == UnreadKind.REPLY and message.envelope.sender == mailbox
    ),
    "unread_replies",
)

BRIDGE_REPLIES = Query(
    "unread_kind = 2 AND sender GLOB '*@' || ?1",
    lambda message, bridge: (
        message.unread_kind == UnreadKind.REPLY and message.envelope.sender.endswith(f"@{bridge}")
    ),
    "unread_replies",
)

UNANSWERED = Query(
    "state = 'read' AND destination_node_id = '' AND recipient = ?1",
    lambda message, mailbox: (
        message.state == states.READ and message.inbound and message.envelope.recipient == mailbox
    ),
    "unanswered",
)

ASSIGNED = Query(
    "worker_token != '' AND worker_token != ?1",
    lambda message, excluded_token: message.worker_token not in ("", excluded_token),
    "assigned",
)

UNFINISHED = Query(
    "source_node_id || destination_node_id = ?1 "
    "AND (state NOT IN ('answered', 'failed', 'expired', 'cancelled') OR pending_item > 0)",
    lambda message, node_id: (
        message.source_node_id + message.destination_node_id == node_id
        and (message.state not in states.TERMINAL_STATES or message.pending_item)
    ),
)

IN_CHAIN = Query(
    "chain != '' AND chain = ?1",
    lambda message, chain: chain and message.envelope.chain == chain,
    "chains",
)

IN_THREAD = Query(
    "thread != '' AND thread = ?1",
    lambda message, thread: thread and message.envelope.thread == thread,
    "threads",
)

WITH_ID_STEM = Query(
    "id > ?1 || '-' AND id < ?1 || '.'",
    lambda message, stem: f"{stem}-" < message.envelope.id < f"{stem}.",
    "by_id",
)
"""The ids that begin with a stem and a dash, as the copies of one broadcast do."""

ASSIGNED_POOL_JOB_CONDITIONS = (
    "pending_item > 0 AND pending_item = 1",
    "state IN ('delivered', 'read') AND unread_kind = 0 AND source_node_id = ''",
    "unread_kind = 1 AND source_node_id = ''",
)
"""Each selects by one index. Together they cover what local agents sent and is under way."""
