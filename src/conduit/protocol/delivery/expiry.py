"""Ending the messages whose ttl has elapsed."""

from conduit.model import states
from conduit.model.message import MessageRecord
from conduit.protocol.delivery import outcomes
from conduit.protocol.delivery.mailboxes import Mailboxes
from conduit.protocol.delivery.receiver import Receiver
from conduit.protocol.delivery.sender import Sender
from conduit.protocol.delivery.state_machine import MessageStateMachine
from conduit.protocol.environment import Environment

_BATCH_SIZE = 1000


class ExpiryTimer:
    """The sender's node decides expiry until it has a receipt, and then the recipient's does."""

    def __init__(
        self,
        environment: Environment,
        state_machine: MessageStateMachine,
        mailboxes: Mailboxes,
        sender: Sender,
        receiver: Receiver,
    ) -> None:
        self._environment = environment
        self._state_machine = state_machine
        self._mailboxes = mailboxes
        self._sender = sender
        self._receiver = receiver

    def handle_timer(self) -> None:
        if not self._state_machine.take_due_expiry():
            return
        now = self._environment.clock.now
        for message in self._environment.storage.list_expiring(_BATCH_SIZE):
            if message.expires_at > now:
                self._state_machine.schedule_expiry(message.expires_at)
                break
            # A collector or a handler that holds it may be reading it at this moment.
            if not (message.worker_token or self._mailboxes.is_leased(message)):
                self.expire(message)
                self._state_machine.schedule_expiry(now)

    def expire(self, message: MessageRecord) -> None:
        if message.destination_node_id:
            self._sender.withdraw(message, states.EXPIRED)
        elif message.transmitted:
            error = outcomes.create_unconfirmed_error(states.EXPIRED)
            self._receiver.end(message, states.EXPIRED, error)
        else:
            self._receiver.end(message, states.EXPIRED, outcomes.get_expiry_error(message))
