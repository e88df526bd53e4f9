"""One attached handler, and the accounting of its concurrency slots."""

from msgspec import Struct
from msgspec.structs import replace

from conduit.model import states
from conduit.model.message import MessageRecord

ISOLATION_THRESHOLD = 2
"""A request whose handler has died this often runs alone, so that it cannot fail other jobs."""


class WorkerConfig(Struct, frozen=True):
    """What a handler declares when it attaches."""

    token: str  # The same after a reconnect.
    mailbox: str
    methods: frozenset[str] = frozenset()  # Empty if it takes any.
    concurrency: int = 1
    retry_safe: bool = False
    hourly_limit: int = 0
    is_persistent: bool = False  # It cannot say which request it acts on, so the node infers it.
    acknowledges: bool = False  # It reports each start. Otherwise assignment counts as the start.
    timeout: float = 0.0  # Zero for none.
    max_attempts: int = 1  # For a request that it fails temporarily.
    holds_slots: bool = False  # It reports the end of each run, which may come after the reply.


class Worker:
    """A job occupies one slot, unless it has borrowed the slot of an ancestor that waits for it."""

    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        self.jobs: dict[int, MessageRecord] = {}
        self.started_at: dict[int, float] = {}  # In node time, for the jobs known to have started.
        self.is_draining = False
        self._borrowers: dict[int, int] = {}  # Row ids: of the borrower, by that of its lender.
        self._isolated_row_id = 0

    @property
    def free_slots(self) -> int:
        if self.is_draining or self._isolated_row_id:
            return 0
        return self.config.concurrency - len(self.jobs) + len(self._borrowers)

    def accepts(self, method: str) -> bool:
        return not self.config.methods or method in self.config.methods

    def can_lend(self, row_id: int) -> bool:
        return row_id in self.jobs and row_id not in self._borrowers

    def add_job(self, message: MessageRecord, lender_row_id: int = 0) -> None:
        self.jobs[message.row_id] = message
        if lender_row_id:
            self._borrowers[lender_row_id] = message.row_id
        elif message.inbound and message.inbound.run_count > ISOLATION_THRESHOLD:
            self._isolated_row_id = message.row_id

    def find_lender(self, row_id: int) -> int:
        """Return the row id of the job whose slot `row_id` has borrowed, or 0."""
        return next((lender for lender, job in self._borrowers.items() if job == row_id), 0)

    def add_finished_job(self, message: MessageRecord, lender_row_id: int = 0) -> None:
        """Occupy a slot with a copy of `message`, which has ended while its handler runs on."""
        assert message.inbound
        inbound = replace(message.inbound, worker_token=self.config.token, is_detached=True)
        self.jobs[message.row_id] = replace(message, state=states.READ, inbound=inbound)
        if self.can_lend(lender_row_id):
            self._borrowers[lender_row_id] = message.row_id

    def record_start(self, row_id: int, now: float) -> None:
        self.started_at.setdefault(row_id, now)

    def remove_job(self, row_id: int) -> bool:
        """Return whether that returned a slot to a lender."""
        del self.jobs[row_id]
        self.started_at.pop(row_id, None)
        if row_id == self._isolated_row_id:
            self._isolated_row_id = 0
        if not self._borrowers:
            return False
        # If it had lent its slot, the borrower keeps it.
        borrower_row_id = self._borrowers.pop(row_id, None)
        for lender_row_id, borrowed_by in self._borrowers.items():
            if borrowed_by == row_id:
                if borrower_row_id:
                    self._borrowers[lender_row_id] = borrower_row_id
                else:
                    del self._borrowers[lender_row_id]
                return not borrower_row_id
        return False

    def drain(self) -> None:
        self.is_draining = True
