"""Chains: the trees of messages that handlers send while they handle other messages."""

from hashlib import blake2b

from conduit import limits
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model.message import MessageRecord
from conduit.protocol.environment import Environment

_MAX_CACHED_COUNTS = 1024


def compute_key(*names: str) -> int:
    """Return a hash of 56 bits."""
    return int.from_bytes(blake2b("/".join(names).encode(), digest_size=7).digest())


class ChainTracker:
    """Bounds the depth and size of a chain, and identifies a message's ancestors."""

    def __init__(self, environment: Environment, own_node_id: str) -> None:
        self._environment = environment
        self._own_node_id = own_node_id
        self._sent_counts: dict[str, int] = {}

    def get_lineage_key(self, message: MessageRecord) -> int:
        """Return a hash of `message`'s identity that is the same on every node."""
        node_id, envelope = message.source_node_id or self._own_node_id, message.envelope
        return compute_key(node_id, envelope.sender, envelope.id)

    def get_lineage(self, message: MessageRecord) -> tuple[int, ...]:
        """Return the lineage keys of `message`'s ancestors, and then its own."""
        return (*message.envelope.ancestors, self.get_lineage_key(message))

    def check_child(self, parent: MessageRecord) -> None:
        """Refuse another message from the handler of `parent`, if its chain is at a limit."""
        hops, chain_limit = parent.envelope.hops + 1, self._environment.settings.chain_limit
        if hops > limits.CHAIN_HOPS:
            raise ConduitError(
                ErrorCode.HOP_LIMIT,
                f"This would be hop {hops} in a chain of messages sent by handlers, and the limit "
                f"is {limits.CHAIN_HOPS}.",
                hint="The agents may be in a loop: answer instead.",
            )
        if self._get_sent_count(parent.envelope.chain_key) >= chain_limit:
            raise ConduitError(
                ErrorCode.HOP_LIMIT,
                f"This chain reached chain_limit={chain_limit} messages from this node.",
                hint="Check the handlers for a loop, or increase the limit.",
                example=Example("up", chain_limit="N"),
            )

    def count_child(self, parent: MessageRecord) -> None:
        """Note a stored message that `check_child` has just allowed."""
        self._sent_counts[parent.envelope.chain_key] += 1

    def _get_sent_count(self, chain: str) -> int:
        if chain not in self._sent_counts:
            if len(self._sent_counts) >= _MAX_CACHED_COUNTS:
                del self._sent_counts[next(iter(self._sent_counts))]
            messages = self._environment.storage.iter_chain(chain)
            self._sent_counts[chain] = sum(
                not (m.source_node_id or m.envelope.is_post) for m in messages
            )
        return self._sent_counts[chain]
