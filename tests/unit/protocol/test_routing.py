"""Frames take a direct link, a broker, or a chain of members that relay them."""

import pytest

from tests.support.protocol_harness import list_unread


def get_path_kind(node, peer):
    return node.engine.get_peer_status(peer.id).path_kind


def set_link_up(link, is_up):
    link.outage_count = int(not is_up)
    link.update_state()


@pytest.fixture
def line(harness, ann):
    """Four nodes, each linked only to its neighbours."""
    nodes = [ann]
    for name in ("bob", "cat", "dan"):
        nodes.append(harness.add_node(name, nodes[-1], is_direct=True))
    harness.run_for(2)
    return nodes


def test_request_and_reply_cross_two_relays(harness, line):
    ann, bob, cat, dan = line
    assert [get_path_kind(ann, peer) for peer in line[1:]] == ["direct", "relay", "relay"]
    message = harness.send(ann, "desk@dan", b'"%s"' % (b"x" * 300_000))
    harness.run_for()
    dan.engine.reply(list_unread(dan)[0], b"42")
    harness.run_for()
    assert message.state == "answered"
    assert not (list_unread(bob) or list_unread(cat))


def test_members_behind_a_relay_depend_on_it(line):
    ann, bob, cat, dan = line
    assert set(ann.engine.list_dependent_members(bob.id)) == {cat.id, dan.id}
    assert ann.engine.list_dependent_members(dan.id) == []


def test_relay_holds_a_request_for_an_offline_member(harness, line):
    ann, _, cat, _ = line
    cat.shut_down(10)
    harness.run_for()
    message = harness.send(ann, "desk@cat")
    harness.run_for(1.5)
    assert message.state == "accepted"
    ann.shut_down(60)
    harness.run_for(11)
    assert len(list_unread(cat)) == 1


def test_broker_holds_a_request_between_nodes_that_are_never_up_together(harness, ann, bob):
    bob.shut_down(10)
    harness.run_for()
    message = harness.send(ann, "desk@bob")
    harness.run_for()
    assert message.state == "accepted"
    ann.shut_down(60)
    harness.run_for(11)
    assert len(list_unread(bob)) == 1


def test_traffic_moves_to_the_broker_when_the_direct_link_closes(harness, ann):
    bob = harness.add_node("bob", ann, is_direct=True)
    direct_link = harness.network.links[-1]
    bob.connect_to_broker(harness.broker)
    harness.run_for()
    assert get_path_kind(ann, bob) == "direct"
    set_link_up(direct_link, False)
    message = harness.send(ann, "desk@bob")
    harness.run_for(0.5)
    assert (message.state, get_path_kind(ann, bob)) == ("delivered", "broker")


def test_relayed_path_is_replaced_by_a_shorter_one(harness, line):
    ann, *_, dan = line
    dan.connect_to_broker(harness.broker)
    harness.run_for(12)
    assert get_path_kind(ann, dan) == get_path_kind(dan, ann) == "broker"


def test_member_with_no_chain_of_links_has_no_route(harness, line):
    ann, bob, cat, _ = line
    assert ann.engine.has_route(cat.id)
    harness.remove(ann, bob)
    assert not ann.engine.has_route(cat.id)
    assert not ann.engine.is_node_online(cat.id)
