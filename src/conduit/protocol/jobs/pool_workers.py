"""The workers of each pool, and how many more jobs this node may give to each of them."""

from collections import Counter

from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model.cards import Card, DirectoryEntry, check_call, check_caller
from conduit.model.message import LOCAL_NODE_ID, Envelope, MessageRecord
from conduit.model.names import POOL_PREFIX, find_misspelled, quote_text
from conduit.protocol.delivery.dispatcher import Dispatcher
from conduit.protocol.delivery.state_machine import MessageStateMachine
from conduit.protocol.discovery.directory import Directory
from conduit.protocol.gossip.load import LoadTracker
from conduit.protocol.transport.peers import PeerTable

_MAX_CACHED_POOLS = 10_000

type WorkerKey = tuple[str, str]  # A node id and a mailbox.


def get_worker_key(entry: DirectoryEntry) -> WorkerKey:
    return entry.node, entry.card.name


def _is_named(entry: DirectoryEntry, name: str) -> bool:
    return entry.name == name or entry.card.has_capability(name)


class PoolWorkers:
    """A worker's free slots are its card's `slots`, less this node's jobs and the others' jobs.

    Two senders with backlogs would never see a free slot. So while this node has a backlog, it
    earns a credit for a worker whenever that finishes one of its jobs or starts another's. A credit
    sends one job, which then waits its turn in the worker's queue.
    """

    def __init__(
        self,
        directory: Directory,
        peers: PeerTable,
        loads: LoadTracker,
        state_machine: MessageStateMachine,
        dispatcher: Dispatcher,
    ) -> None:
        self._directory = directory
        self._peers = peers
        self._loads = loads
        self._state_machine = state_machine
        self._dispatcher = dispatcher
        self._revision = -1
        self._by_pool: dict[str, list[DirectoryEntry]] = {}
        self._job_counts: Counter[WorkerKey] = Counter()
        self._credits: Counter[WorkerKey] = Counter()
        self._last_foreign_row_ids: dict[WorkerKey, int] = {}
        self._last_turns: dict[WorkerKey, int] = {}
        self._turn = 0

    def list_workers(self, pool: str) -> list[DirectoryEntry]:
        """Return the team's served agents with the pool's name or capability, online or not."""
        if self._revision != self._directory.revision:
            self._revision, self._by_pool = self._directory.revision, {}
        if pool not in self._by_pool:
            name = pool.removeprefix(POOL_PREFIX)
            if len(self._by_pool) >= _MAX_CACHED_POOLS:
                self._by_pool.clear()
            self._by_pool[pool] = [e for e in self._list_served() if _is_named(e, name)]
        return self._by_pool[pool]

    def list_online(self, pool: str) -> list[DirectoryEntry]:
        return [
            entry
            for entry in self.list_workers(pool)
            if entry.card.online and (not entry.node or self._peers.is_online(entry.node))
        ]

    def list_candidates(self, envelope: Envelope) -> list[DirectoryEntry]:
        """Return the online workers that take the sender and the method of a pool's job."""
        return [
            entry
            for entry in self.list_online(envelope.pool)
            if (
                entry.card.any_method
                or not entry.card.methods
                or envelope.method in entry.card.methods
            )
            and self._allows_caller(entry, envelope)
        ]

    def _allows_caller(self, entry: DirectoryEntry, envelope: Envelope) -> bool:
        caller = self._directory.get_address(LOCAL_NODE_ID, envelope.sender)
        try:
            check_caller(entry.card, entry.address, caller, is_teammate=envelope.verified)
        except ConduitError:
            return False
        return True

    def check_call(
        self, pool: str, sender: str, method: str, params: bytes, verified: bool
    ) -> None:
        """Refuse a call that none of the pool's workers accepts. A pool may have none yet."""
        first_error = None
        for entry in self.list_workers(pool):
            if not (error := self.get_error(entry, sender, method, params, verified)):
                return
            first_error = first_error or error
        if first_error:
            raise first_error
        self._check_empty_pool(pool, verified)
        check_call(Card(pool), pool, method, params)

    def get_error(
        self, entry: DirectoryEntry, sender: str, method: str, params: bytes, verified: bool
    ) -> ConduitError | None:
        try:
            caller = self._directory.get_address(LOCAL_NODE_ID, sender)
            check_caller(entry.card, entry.address, caller, is_teammate=verified)
            check_call(entry.card, entry.address, method, params)
        except ConduitError as error:
            return error
        return None

    def list_free(self, pool: str) -> list[DirectoryEntry]:
        """Return the workers that can take a job: least loaded, then least recently used."""
        ranked = []
        for entry in self.list_online(pool):
            key = get_worker_key(entry)
            if self._job_counts[key] < max(entry.card.slots, 1):
                free_count = self.count_free_slots(entry)
                if free_count > 0 or self._credits[key]:
                    ranked.append((-free_count, self._last_turns.get(key, 0), entry))
        return [entry for *_, entry in sorted(ranked, key=lambda rank: rank[:2])]

    def count_free_slots(self, entry: DirectoryEntry) -> int:
        key = node_id, mailbox = get_worker_key(entry)
        own_count = self._job_counts[key]
        if node_id:
            load = self._loads.get_loads(node_id).get(mailbox)
            foreign_count, row_id = (load.foreign_count, load.foreign_row_id) if load else (0, 0)
        else:
            foreign_count, row_id = self._dispatcher.count_foreign_jobs(mailbox, LOCAL_NODE_ID)
            foreign_count += max(self._state_machine.get_unread_count(mailbox) - own_count, 0)
        if row_id > self._last_foreign_row_ids.setdefault(key, row_id):
            self._last_foreign_row_ids[key] = row_id
            self._credits[key] = max(self._credits[key], 1)
        return max(entry.card.slots, 1) - own_count - foreign_count

    def add_job(self, message: MessageRecord) -> WorkerKey:
        key = message.destination_node_id, message.envelope.recipient
        self._job_counts[key] += 1
        self._credits[key] = max(self._credits[key] - 1, 0)
        self._turn = self._last_turns[key] = self._turn + 1
        return key

    def remove_job(self, key: WorkerKey, *, was_finished: bool) -> None:
        self._job_counts[key] -= 1
        self._credits[key] += was_finished

    def clear_credits(self) -> None:
        """This node has no backlog."""
        self._credits.clear()
        self._last_foreign_row_ids.clear()

    def _list_served(self) -> list[DirectoryEntry]:
        directory = self._directory
        return [
            e for e in directory.list_entries() if e.card.has_handler and directory.is_teammate(e)
        ]

    def _check_empty_pool(self, pool: str, verified: bool) -> None:
        """Refuse a pool with no worker if its name is probably a mistake."""
        name, entries = pool.removeprefix(POOL_PREFIX), self._directory.list_entries()
        named = [entry for entry in entries if _is_named(entry, name) and not entry.card.private]
        if verified and any(map(self._directory.is_teammate, named)):
            return
        names = {*(entry.name, *entry.card.capabilities) for entry in self._list_served()}
        if not verified:
            hint = ""
        elif named:
            hint = f"A pool stays within the team. To reach {named[0].address}, use that address."
        elif match := find_misspelled(name, sorted(map(str.lower, names))):
            hint = f"Did you mean {POOL_PREFIX}{match}? If not, serve a worker of {pool} first."
        else:
            return
        raise ConduitError(
            ErrorCode.UNKNOWN_AGENT,
            f"No served agent of the team has the name or capability {quote_text(name)}.",
            hint=hint,
            example=Example("agents"),
        )
