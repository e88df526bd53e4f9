"""Automatic direct paths, in virtual networks of the tests' own."""

import ipaddress
import re
import socket
import time

import psutil
import pytest

from tests.support.brokers import broker
from tests.support.namespaces import VirtualNetwork
from tests.support.nodes import wait_until

pytestmark = [pytest.mark.needs(program) for program in ("mosquitto", "nft", "nsenter")]


@pytest.fixture
def network(tmp_path):
    with VirtualNetwork(tmp_path) as network:
        network.start_broker()
        network.lan = network.add_lan(network.internet, "203.0.113")
        yield network


def get_peer(node, name):
    return next(peer for peer in node.call("nodes") if peer["name"] == name)


def wait_for_path(path, first, second):
    for node, other in [(first, second), (second, first)]:
        wait_until(lambda node=node, other=other: get_peer(node, other.name)["path"] == path)


def send_message(sender, recipient, text="hi", until="delivered"):
    status = sender.call("send", to=recipient.name, params={"text": text}, until=until, timeout=30)
    assert until == "queued" or status["state"] == until


def list_listening_addresses(node):
    connections = psutil.Process(node.pid).net_connections("tcp")
    return [connection.laddr for connection in connections if connection.status == "LISTEN"]


def start_pair(nodes, network, laptop_host, lab_host):
    laptop, lab = laptop_host.start_node(nodes("laptop")), lab_host.start_node(nodes("lab"))
    lab.join(laptop, broker=network.broker_url)
    return laptop, lab


def add_lan_hosts(network):
    return [network.add_host(network.internet, network.lan, f"203.0.113.{n}") for n in (2, 3)]


def test_members_on_one_lan_outlast_the_broker_a_restart_and_an_address_change(nodes, network):
    laptop_host, lab_host = add_lan_hosts(network)
    laptop, lab = start_pair(nodes, network, laptop_host, lab_host)
    wait_for_path("direct", laptop, lab)
    network.stop_broker()
    send_message(laptop, lab)

    for node in (laptop, lab):
        node.down()
    laptop_host.start_node(laptop)
    lab_host.start_node(lab)
    send_message(lab, laptop)

    laptop_host.run("ip link delete eth0")
    other_lan = network.add_lan(network.internet, "192.0.2")
    network.attach_host(laptop_host, network.internet, other_lan, "192.0.2.2")
    send_message(lab, laptop)
    assert "192.0.2.2" in " ".join(get_peer(lab, "laptop")["links"])


def test_members_use_ipv6_where_ipv4_is_blocked(nodes, network):
    laptop_host, lab_host = add_lan_hosts(network)
    laptop_host.add_ipv6_address("2001:db8::2")
    lab_host.add_ipv6_address("2001:db8::3")
    lab_host.add_firewall_rule("input", "ip saddr 203.0.113.2 drop")
    laptop, lab = start_pair(nodes, network, laptop_host, lab_host)
    wait_for_path("direct", laptop, lab)
    network.stop_broker()
    send_message(laptop, lab)
    wait_until(lambda: "direct to 2001:db8::3" in get_peer(laptop, "lab")["links"])

    laptop_host.run("ip -6 addr delete 2001:db8::2/64 dev eth0")
    laptop_host.add_ipv6_address("2001:db8::4")
    send_message(lab, laptop)
    wait_until(lambda: "direct to 2001:db8::4" in get_peer(lab, "laptop")["links"])


def test_member_behind_a_nat_dials_out(nodes, network):
    laptop_host = network.add_host_behind_nat(network.lan, "203.0.113.2", "10.1.0")
    lab_host = network.add_host(network.internet, network.lan, "203.0.113.3")
    laptop, lab = start_pair(nodes, network, laptop_host, lab_host)
    wait_for_path("direct", laptop, lab)
    network.stop_broker()
    send_message(lab, laptop)


def test_members_behind_two_nats_use_the_broker_and_say_why(nodes, network):
    """Both have the same private address, so each one's dial reaches its own machine."""
    hosts = [network.add_host_behind_nat(network.lan, f"203.0.113.{n}", "10.1.0") for n in (2, 3)]
    laptop, lab = start_pair(nodes, network, *hosts)
    wait_until(lambda: "10.1.0.2:" in get_peer(laptop, "lab")["path_reason"])
    send_message(laptop, lab)
    assert get_peer(laptop, "lab")["path"] == "broker"
    assert "10.1.0.2:" in laptop.run("nodes").stdout
    expected_pattern = r"broker, [\d.]+ ms round trip; not direct: .*10\.1\.0\.2:"
    assert re.search(expected_pattern, laptop.run("doctor").stdout)


def test_silent_firewall_moves_messages_to_the_broker_in_order(nodes, network):
    laptop_host, lab_host = add_lan_hosts(network)
    laptop, lab = start_pair(nodes, network, laptop_host, lab_host)
    wait_for_path("direct", laptop, lab)
    lab_host.add_firewall_rule("input", "ip saddr 203.0.113.2 drop")
    started_at = time.monotonic()
    for index in range(5):
        send_message(laptop, lab, str(index), "delivered" if index == 4 else "queued")
    assert time.monotonic() - started_at < 5
    assert get_peer(laptop, "lab")["path"] == "broker"

    lab_host.run("nft flush ruleset")
    for index in range(5, 10):
        send_message(laptop, lab, str(index), "queued")
    wait_for_path("direct", laptop, lab)
    send_message(laptop, lab, "10")
    texts = [message["params"]["text"] for message in lab.json("inbox", "--as", "lab")]
    assert texts == list(map(str, range(11)))


def test_members_without_a_broker_open_no_further_port(nodes):
    laptop, lab = nodes("laptop"), nodes("lab")
    lab.join(laptop)
    send_message(lab, laptop)
    assert len(list_listening_addresses(laptop)) == 1  # That of `--listen`.
    assert list_listening_addresses(lab) == []


def test_loopback_broker_opens_a_loopback_port_for_members_only(nodes, tmp_path):
    laptop, lab, guest = nodes("laptop"), nodes("lab"), nodes("guest")
    with broker(tmp_path) as server:
        code = laptop.call("invite", broker=server.url, agents=["laptop"])["code"]
        guest.call("join", code=code)
        assert list_listening_addresses(laptop) == list_listening_addresses(guest) == []

        lab.join(laptop, broker=server.url)
        wait_for_path("direct", laptop, lab)
        assert get_peer(laptop, "lab")["rtt_ms"] >= 0
        assert get_peer(guest, "laptop")["path"] == "broker"
        (address,) = list_listening_addresses(laptop)
        assert ipaddress.ip_address(address.ip).is_loopback

        upgrade = (
            b"GET /a/b HTTP/1.1\r\nHost: x\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\n\r\n"
        )
        for request in (upgrade, b"\xff\r\n\r\n", b"GET /" + b"x" * 9000):
            with socket.create_connection(address, timeout=20) as client:
                client.sendall(request)
                assert client.recv(1) == b""

        laptop.run("config", "direct_paths", "false")
        wait_for_path("broker", laptop, lab)
        assert list_listening_addresses(laptop) == []
        assert "direct_paths" in get_peer(laptop, "lab")["path_reason"]
        send_message(lab, laptop)
        laptop.run("config", "direct_paths", "true")
        wait_for_path("direct", laptop, lab)
