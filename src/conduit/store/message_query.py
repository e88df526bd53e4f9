"""The filters of `log`, and their translation to SQL."""

import json
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from conduit.model.names import parse_address, parse_name
from conduit.model.rooms import RoomHeader
from conduit.store import search_index
from conduit.store.row_codec import StoredEnvelope

UNREAD_ROWS = (
    "SELECT row_id FROM messages WHERE pending_item > 0 AND pending_item < 3 "
    "UNION ALL SELECT row_id FROM messages WHERE unread_kind = 1"
)
AWAITED_ROWS = (
    "SELECT row_id FROM messages WHERE state IN ('delivered', 'read') AND unread_kind = 0"
)
_get_envelope_index = StoredEnvelope.__struct_fields__.index
_IS_AWAITED = f"ifnull(json_extract(envelope, '$[{_get_envelope_index('is_awaited')}]'), 0)"
_IS_NO_REPLY = f"ifnull(json_extract(envelope, '$[{_get_envelope_index('no_reply')}]'), 0)"
_MENTION_PATH = (
    f"$[{_get_envelope_index('room')}][{RoomHeader.__struct_fields__.index('is_mention')}]"
)
_IS_PASSIVE_POST = (
    f"thread GLOB 'room:*' AND NOT ifnull(json_extract(envelope, '{_MENTION_PATH}'), 0)"
)
# A room's post on its way to a node is left out.
_IS_NOT_INTERNAL = "(sender != recipient OR sender NOT GLOB 'room:*')"
IS_UNFINISHED = (
    f"row_id IN ({UNREAD_ROWS} UNION ALL {AWAITED_ROWS}) "
    "AND state IN ('queued', 'accepted', 'delivered', 'read') "
    f"AND NOT (state = 'read' AND {_IS_NO_REPLY})"
)
LAST_CHANGED_AT = "json_extract(progress, '$[0][#-1][1]')"


class MessageQuery(Struct, kw_only=True):
    """The filters of `log`. `api.requests.LogCall` describes them."""

    limit: int = 50
    before: int = 0
    oldest_first: bool = False
    thread: str = ""
    chain: str | list[str] = ""
    agent: str = ""
    recipient: str = ""
    needs_reply: list[str] = []
    state: str = ""
    since: float = 0
    search: str = ""
    stuck: bool = False
    unfinished: bool = False
    rooms: bool = True
    latest: bool = False
    among: list[int] | None = None


class StatementBuilder:
    """Builds the statement for one query. It can call the SQL function `matches_search`."""

    def __init__(
        self, query: MessageQuery, node_names: Mapping[str, str], terms: list[str]
    ) -> None:
        """`node_names` maps node ids to names, and `terms` is the parsed `query.search`."""
        self.values: dict[str, Any] = {}
        self._query = query
        self._node_names = node_names
        self._terms = terms

    def build(self, search_arguments: str) -> str:
        """Return SQL that selects row ids. `search_arguments` is passed to `matches_search`."""
        query, bind = self._query, self._bind
        conditions = self._list_conditions()
        search = [f"matches_search({search_arguments})"] if query.search else []
        # A search includes this node's history of each room, of which no member may have a copy.
        is_listed = (
            f"({_IS_NOT_INTERNAL} OR destination_node_id = '')" if search else _IS_NOT_INTERNAL
        )
        clauses = [is_listed, *conditions, *self._list_row_restrictions(), *search]
        if query.latest:
            # In the subquery, unqualified columns are those of `later`.
            later = " AND ".join(["later.row_id > messages.row_id", *conditions, *search])
            clauses.append(
                "NOT EXISTS (SELECT 1 FROM messages AS later INDEXED BY threads "
                "WHERE thread != '' "
                "AND thread = coalesce(nullif(messages.thread, ''), messages.id) "
                f"AND {later})"
            )
        order = "ASC" if query.oldest_first else "DESC"
        condition = " AND ".join(clauses)
        return (
            f"SELECT row_id FROM messages WHERE {condition} "
            f"ORDER BY row_id {order} LIMIT {bind(query.limit)}"
        )

    def _list_conditions(self) -> list[str]:
        """Return the conditions on a message itself, apart from the search."""
        query, bind, conditions = self._query, self._bind, []
        if query.thread:
            thread = bind(query.thread)
            find_root = f"SELECT thread FROM messages WHERE id = {thread} AND thread != ''"
            root = f"ifnull(({find_root}), {thread})"
            conditions.append(f"(id = {root} OR (thread != '' AND thread = {root}))")
        if query.chain:
            keys = [query.chain] if isinstance(query.chain, str) else query.chain
            chains, ids = (
                self._bind_list(keys),
                self._bind_list([k.partition("/")[2] for k in keys]),
            )
            conditions.append(
                f"row_id IN (SELECT row_id FROM messages WHERE chain != '' AND chain IN {chains} "
                "UNION ALL SELECT row_id FROM messages "
                f"WHERE id IN {ids} AND sender || '/' || id IN {chains})"
            )
        if query.agent:
            is_sender = self._match_address(query.agent, "sender", "source_node_id")
            is_recipient = self._match_address(query.agent, "recipient", "destination_node_id")
            conditions.append(f"({is_sender} OR {is_recipient})")
        if query.recipient:
            conditions.append(
                self._match_address(query.recipient, "recipient", "destination_node_id")
            )
        if query.needs_reply:
            mailboxes = self._bind_list(list(map(parse_name, query.needs_reply)))
            conditions.append(
                "row_id IN (SELECT row_id FROM messages "
                f"WHERE unread_kind = 1 AND recipient IN {mailboxes} "
                "UNION ALL SELECT row_id FROM messages WHERE state = 'read' "
                f"AND destination_node_id = '' AND recipient IN {mailboxes} AND worker_token = '' "
                f"AND {_IS_AWAITED} AND NOT {_IS_NO_REPLY}) AND NOT ({_IS_PASSIVE_POST})"
            )
        if query.state:
            conditions.append(f"state = {bind(query.state)}")
        if query.since:
            conditions.append(f"{LAST_CHANGED_AT} >= {bind(query.since)}")
        if query.stuck:
            conditions.append(
                f"row_id IN ({UNREAD_ROWS} UNION ALL {AWAITED_ROWS} AND state = 'delivered') "
                "AND state IN ('queued', 'accepted', 'delivered')"
            )
        if not query.rooms:
            conditions.append("recipient NOT GLOB 'room:*' AND thread NOT GLOB 'room:*'")
        if query.unfinished:
            conditions.append(IS_UNFINISHED)
        return conditions

    def _list_row_restrictions(self) -> list[str]:
        """Return the conditions that limit which rows are examined."""
        query, restrictions = self._query, []
        if query.before:
            restrictions.append(f"row_id < {self._bind(query.before)}")
        if query.among is not None:
            restrictions.append(f"row_id IN {self._bind_list(query.among)}")
        elif expression := search_index.build_match_expression(
            self._terms, self._node_names.values()
        ):
            restrictions.append(
                f"row_id IN ({search_index.select_candidates(self._bind(expression))})"
            )
        return restrictions

    def _match_address(self, address: str, mailbox_column: str, node_column: str) -> str:
        """A bare name matches on any node. The mailbox of a bridged agent is its whole address."""
        if ":" in address:  # A pool or a room.
            return f"{mailbox_column} = {self._bind(address.strip().lower())}"
        name, namespace = parse_address(address)
        has_name = f"{mailbox_column} = {self._bind(name)}"
        if not namespace:
            return has_name
        node_ids = [
            node_id for node_id, node_name in self._node_names.items() if node_name == namespace
        ]
        is_bridged = f"{mailbox_column} = {self._bind(f'{name}@{namespace}')}"
        return f"({is_bridged} OR ({has_name} AND {node_column} IN {self._bind_list(node_ids)}))"

    def _bind(self, value: object) -> str:
        name = f"value_{len(self.values)}"
        self.values[name] = value
        return f":{name}"

    def _bind_list(self, values: list[Any]) -> str:
        return f"(SELECT value FROM json_each({self._bind(json.dumps(values))}))"
