"""Pairings and removals: their ids and signatures, and the team that a set of them defines.

The full members are the nodes that a path of pairings connects. A removed node still connects them
through the pairings that its removers knew of, and through no others. A worker's pairing leads only
from a full member to the worker, so nothing that a worker signs can add a node.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from hashlib import blake2b
from typing import NamedTuple

from msgspec.structs import astuple, replace

from conduit.model.names import is_mailbox
from conduit.protocol.wire import codec
from conduit.protocol.wire.crypto import Identity, get_node_id, is_usable_key, verify_signature
from conduit.protocol.wire.items import Attestation, GuestRevocation, Pairing, Removal

_ATTESTATION_PURPOSE = b"conduit vow 1"
_REMOVAL_PURPOSE = b"conduit removal 2"
_REVOCATION_PURPOSE = b"conduit guest revocation 2"


class Team(NamedTuple):
    """Node ids, including those of removed nodes."""

    full_ids: set[str]
    worker_ids: set[str]


def derive_team(
    own_id: str, pairings: Mapping[str, Pairing], removals: Collection[Removal]
) -> Team:
    paired_with: dict[str, list[str]] = defaultdict(list)
    inviters_of: dict[str, set[str]] = defaultdict(set)  # By worker.
    for key, pairing in pairings.items():
        if not any(revokes_pairing(removal, key, pairing) for removal in removals):
            inviter_id, joiner_id = get_node_ids(pairing)
            if pairing.inviter.worker_name:
                inviters_of[joiner_id].add(inviter_id)
            else:
                paired_with[inviter_id].append(joiner_id)
                paired_with[joiner_id].append(inviter_id)
    full_ids = set(inviters_of.get(own_id) or [own_id])
    frontier = list(full_ids)
    while frontier:
        new_ids = set(paired_with[frontier.pop()]) - full_ids
        full_ids |= new_ids
        frontier += new_ids
    worker_ids = {node_id for node_id, inviter_ids in inviters_of.items() if inviter_ids & full_ids}
    return Team(full_ids, worker_ids - full_ids)


def sign_attestation(identity: Identity, unsigned: Attestation) -> Attestation:
    return replace(unsigned, signature=identity.sign(_ATTESTATION_PURPOSE, _get_terms(unsigned)))


def verify_pairing(pairing: Pairing) -> bool:
    inviter, joiner = pairing.inviter, pairing.joiner
    return (
        (inviter.key, inviter.other) == (joiner.other, joiner.key)
        and inviter.worker_name in ("", joiner.name)
        and not joiner.worker_name  # Otherwise a worker could present itself as the inviter.
        and _verify_attestation(inviter)
        and _verify_attestation(joiner)
    )


def create_removal(identity: Identity, node_id: str, retained_pairing_ids: list[str]) -> Removal:
    signature = identity.sign(_REMOVAL_PURPOSE, codec.encode((node_id, retained_pairing_ids)))
    return Removal(node_id, retained_pairing_ids, identity.public_key, signature)


def get_remover_id(removal: Removal) -> str | None:
    """Return the id of the node that signed `removal`, or None without a valid signature."""
    key, terms = removal.remover_key, codec.encode((removal.node, removal.retained_pairing_ids))
    is_valid = len(key) == 32 and is_usable_key(key)
    is_valid = is_valid and verify_signature(key, _REMOVAL_PURPOSE, terms, removal.signature)
    return get_node_id(key) if is_valid else None


def create_guest_revocation(identity: Identity, guest_id: str, nonce: int) -> GuestRevocation:
    signature = identity.sign(_REVOCATION_PURPOSE, codec.encode((guest_id, nonce)))
    return GuestRevocation(identity.public_key, guest_id, nonce, signature)


def verify_guest_revocation(revocation: GuestRevocation) -> bool:
    key, terms = revocation.host_key, codec.encode((revocation.guest_id, revocation.nonce))
    is_valid = len(key) == 32 and is_usable_key(key)
    return is_valid and verify_signature(key, _REVOCATION_PURPOSE, terms, revocation.signature)


def revokes_pairing(removal: Removal, pairing_id: str, pairing: Pairing) -> bool:
    return pairing_id not in removal.retained_pairing_ids and removal.node in get_node_ids(pairing)


def get_node_ids(pairing: Pairing) -> tuple[str, str]:
    return get_node_id(pairing.inviter.key), get_node_id(pairing.joiner.key)


def get_record_id(record: Pairing | Removal | GuestRevocation) -> str:
    """Stored removals refer to these ids, so they cover only the fields that format 1 had."""
    fields: object
    if isinstance(record, Pairing):
        fields = (astuple(record.inviter)[:5], astuple(record.joiner)[:5])
    elif isinstance(record, GuestRevocation):
        fields = astuple(record)[:3]
    else:
        fields = (record.node, record.retained_pairing_ids)
    return blake2b(codec.encode(fields), digest_size=10).hexdigest()


def _get_terms(attestation: Attestation) -> bytes:
    terms = (attestation.key, attestation.name, attestation.other, attestation.at)
    return codec.encode((*terms, attestation.worker_name) if attestation.worker_name else terms)


def _verify_attestation(attestation: Attestation) -> bool:
    key, name, terms = attestation.key, attestation.name, _get_terms(attestation)
    return (
        is_mailbox(name)
        and "@" not in name
        and is_usable_key(key)
        and verify_signature(key, _ATTESTATION_PURPOSE, terms, attestation.signature)
    )
