"""Every node enforces a worker's limits, whatever a stolen worker signs or sends."""

import pytest

from conduit.protocol.clock import SystemClocks
from conduit.protocol.environment import Dependencies, Environment
from conduit.protocol.membership.records import create_removal
from conduit.protocol.membership.team import Membership
from conduit.protocol.wire.items import MembershipUpdate, Pairing, Removal
from conduit.store import schema
from conduit.store.storage import SqliteStorage
from tests.support.records import MemoryPrekeyStorage


@pytest.fixture
def team(request):
    """The full member `owner`, the workers `stolen` and `honest`, and the outsider `thief`."""

    def create_membership(name):
        db = schema.connect(None)
        request.addfinalizer(db.close)
        clocks = SystemClocks(lambda: 1e9, lambda: 1e9, "boot")
        seed = name.encode().ljust(32)
        dependencies = Dependencies(
            SqliteStorage(db), MemoryPrekeyStorage(), clocks, lambda size: seed[:size], lambda: None
        )
        return Membership(Environment(dependencies), name)

    owner, stolen, honest, thief = map(create_membership, ("owner", "stolen", "honest", "thief"))
    pairings = [create_pairing(owner, worker, worker.name) for worker in (stolen, honest)]
    for membership in (owner, stolen, honest):
        membership.merge(pairings, [])
    return owner, stolen, honest, thief


def create_pairing(inviter, joiner, worker_name=""):
    return Pairing(
        inviter.create_attestation(joiner.identity.public_key, inviter.name, worker_name),
        joiner.create_attestation(inviter.identity.public_key, joiner.name),
    )


def get_view(membership):
    worker_ids = membership.worker_ids
    return {membership.get_name(id): id in worker_ids for id in membership.member_ids}


def test_nothing_that_a_worker_signs_changes_the_team(team):
    owner, stolen, honest, thief = team
    grant = next(iter(stolen.pairings.values())).inviter
    owner_key, owner_id = owner.identity.public_key, owner.identity.node_id
    update = MembershipUpdate(
        [
            create_pairing(stolen, thief),
            create_pairing(thief, stolen),
            create_pairing(stolen, thief, "thief"),
            Pairing(stolen.create_attestation(owner_key, "stolen"), grant),
            Pairing(stolen.create_attestation(owner_key, "stolen", "owner"), grant),
            Pairing(grant, stolen.create_attestation(owner_key, "honest")),
        ],
        [Removal(owner_id, []), create_removal(stolen.identity, honest.identity.node_id, [])],
    )
    for membership in (owner, honest):
        before = get_view(membership)
        membership.merge_update(stolen.identity.node_id, update)
        membership.merge(update.pairings, [])  # As if a full member had passed them on.
        assert (get_view(membership), membership.removed_ids) == (before, [])
    assert get_view(honest) == {"owner": False, "stolen": True}


def test_worker_passes_on_a_full_members_removal(team):
    owner, stolen, honest, _ = team
    owner.remove(stolen.identity.node_id)
    honest.merge_update(stolen.identity.node_id, owner.get_update(honest.record_ids))
    assert get_view(honest) == {"owner": False}
