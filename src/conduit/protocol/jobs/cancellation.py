"""Cancelling a message, and ending what depends on a request once that request has ended."""

from conduit.errors import ErrorCode
from conduit.model import states
from conduit.model.message import ErrorInfo, MessageRecord, UnreadKind
from conduit.protocol.delivery.receiver import Receiver
from conduit.protocol.delivery.sender import Sender
from conduit.protocol.delivery.state_machine import MessageStateMachine
from conduit.protocol.storage import Storage

_QUESTION_OBSOLETE = ErrorInfo(
    ErrorCode.CANCELLED, "The request that this question was about has ended."
)


class Canceller:
    """A request's dependents are its questions, and the children that its handler waited for."""

    def __init__(
        self,
        storage: Storage,
        state_machine: MessageStateMachine,
        sender: Sender,
        receiver: Receiver,
    ) -> None:
        self._storage = storage
        self._state_machine = state_machine
        self._sender = sender
        self._receiver = receiver

    def cancel(self, message: MessageRecord) -> None:
        """Cancel a message on behalf of its sender, which is a local agent."""
        if not message.is_active:
            return
        if message.inbound:
            self._receiver.cancel(message)
        else:
            self._state_machine.request_cancel(message)
            self._sender.withdraw(message, states.CANCELLED)

    def handle_change(self, message: MessageRecord) -> None:
        is_over = not message.is_active
        if is_over and message.envelope.question:
            for parent in self._storage.list_messages_with_id(message.envelope.parent_id):
                self._state_machine.close_question(parent, message)
        # A request that is back in a queue will run again, and then asks its questions again.
        is_requeued = message.unread_kind == UnreadKind.REQUEST or message.state == states.QUEUED
        if is_over or is_requeued:
            for row_id in message.dependent_row_ids:
                dependent = self._storage.get_message(row_id)
                if dependent and (is_over or dependent.envelope.question):
                    self._end_dependent(dependent)

    def _end_dependent(self, message: MessageRecord) -> None:
        if message.state in states.TERMINAL_STATES:
            return
        is_idle_question = message.envelope.question and not (
            message.worker_token or message.is_bridged
        )
        if message.inbound and is_idle_question:
            self._state_machine.request_cancel(message)
            self._receiver.end(message, states.CANCELLED, _QUESTION_OBSOLETE)
        else:
            self.cancel(message)
