"""Whether a local agent accepts a request: on arrival, and again when it is handed over."""

from collections.abc import Callable
from functools import partial

from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model import states
from conduit.model.cards import Card, check_call, check_caller
from conduit.model.message import LOCAL_NODE_ID, Envelope, ErrorInfo, MessageRecord
from conduit.model.names import ROOM_PREFIX
from conduit.model.schemas import ValidationPending
from conduit.protocol.delivery.outcomes import describe_refusal
from conduit.protocol.delivery.state_machine import MessageStateMachine
from conduit.protocol.discovery.directory import Directory
from conduit.protocol.discovery.registry import Registry
from conduit.protocol.environment import Environment
from conduit.protocol.membership.team import Membership, Role

_NOT_MENTIONED = ErrorInfo(
    ErrorCode.EXPIRED, "A handler gets only its mentions. The post is in the room's history."
)


class Admission:
    """Applies the local cards and the guests' rights."""

    def __init__(
        self,
        environment: Environment,
        membership: Membership,
        registry: Registry,
        directory: Directory,
        state_machine: MessageStateMachine,
        on_reopen: Callable[[str], None],
    ) -> None:
        """`on_reopen` is called with a mailbox once a slow `recheck` of its request has ended."""
        self._environment = environment
        self._storage = environment.storage
        self._on_reopen = on_reopen
        self._pending: dict[int, tuple[str, ValidationPending]] = {}  # By row id, with the mailbox.
        self._membership = membership
        self._registry = registry
        self._directory = directory
        self._state_machine = state_machine

    @property
    def revision(self) -> int:
        """Increases with every change that could alter the result of a check."""
        return self._registry.contract_revision + self._membership.revision

    def check_caller(
        self, source_node_id: str, sender: str, recipient: str, verified: bool = True
    ) -> tuple[Card, str]:
        """Refuse a sender that may not call `recipient`. Return its card and address."""
        address = self._directory.get_address(LOCAL_NODE_ID, recipient)
        node = self._membership.nodes.get(source_node_id)
        is_non_member = node is not None and node.role != Role.MEMBER
        if node and is_non_member and recipient not in node.agents:
            raise ConduitError(
                ErrorCode.NOT_ALLOWED, f"This node was not invited to reach {address}."
            )
        bridge = sender.partition("@")[2]
        if node and bridge and not self._directory.is_authorized_for_bridge(source_node_id, bridge):
            cause = "The sender's bridge has a name that is taken here."
            raise ConduitError(ErrorCode.NOT_ALLOWED, cause)
        if recipient.startswith(ROOM_PREFIX) and not is_non_member:
            return Card(recipient), address
        card = self._registry.cards.get(recipient)
        if card is None or (card.private and source_node_id):
            cause = f"{address} is no longer there."
            raise ConduitError(ErrorCode.UNKNOWN_AGENT, cause, example=Example("agents"))
        if card.allow:
            caller = self._directory.get_address(source_node_id, sender)
            check_caller(card, address, caller, is_teammate=verified and not is_non_member)
        return card, address

    def find_question_parent(self, source_node_id: str, question: Envelope) -> MessageRecord:
        """Return the request that gives its recipient the right to send `question`, or raise."""
        parent = self._storage.find_message(LOCAL_NODE_ID, question.recipient, question.parent_id)
        if (
            parent is None
            or (parent.destination_node_id, parent.envelope.recipient)
            != (source_node_id, question.sender)
            or not parent.is_active
        ):
            cause = "The request that this question is about has ended."
            raise ConduitError(ErrorCode.ALREADY_FINISHED, cause)
        return parent

    def get_pending_validation(self, mailbox: str) -> ValidationPending | None:
        pending = (p for name, p in self._pending.values() if name == mailbox)
        return next((p for p in pending if not p.future.done()), None)

    def recheck(self, message: MessageRecord) -> bool:
        """Return whether an unread request still passes the contract. If it does not, fail it.

        During a slow validation, the result is False and the request stays unread.
        """
        assert message.inbound
        revision, envelope = self.revision, message.envelope
        if envelope.room and envelope.is_passive_post:
            member = self._registry.cards.get(envelope.recipient)
            if member and member.has_handler:  # It was served after the post arrived.
                self._state_machine.transition_to(message, states.EXPIRED, _NOT_MENTIONED)
                return False
        if message.inbound.checked_revision == revision or envelope.is_for_requester:
            return True
        if (entry := self._pending.get(message.row_id)) and not entry[1].future.done():
            return False
        try:
            card, address = self.check_caller(
                message.source_node_id, envelope.sender, envelope.recipient, envelope.verified
            )
            if card.methods:
                check_call(card, address, envelope.method, self._storage.get_params(message))
        except ValidationPending as pending:
            row_id = message.row_id
            self._pending[row_id] = (envelope.recipient, pending)
            self._environment.defer(("recheck", row_id), pending, partial(self._resume, row_id))
            return False
        except ConduitError as error:
            error_info = describe_refusal(error, is_restored=message.is_restored)
            self._state_machine.transition_to(message, states.FAILED, error_info)
            return False
        self._state_machine.record_contract_check(message, revision)
        return True

    def _resume(self, row_id: int) -> None:
        self._on_reopen(self._pending.pop(row_id)[0])
