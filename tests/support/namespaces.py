"""Virtual networks of Linux network namespaces, with no connection to this machine's network.

Each namespace belongs to a placeholder process, so nothing outlives the test. All share one user
namespace, so the tests need no root. Unix sockets work across network namespaces.
"""

import itertools
import os
import subprocess

from tests.support.brokers import find_program
from tests.support.nodes import CONDUIT, wait_until

_PLACEHOLDER = ["sh", "-c", "echo ready; read line"]


class Host:
    """One network namespace."""

    def __init__(self, create_command):
        self._process = subprocess.Popen(
            [*create_command, *_PLACEHOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._process.stdout.readline() == b"ready\n", "cannot create a network namespace"
        self.pid = self._process.pid
        self.prefix = ["nsenter", "-t", str(self.pid), "-U", "-n", "--preserve-credentials"]
        self.run("ip link set lo up")

    def run(self, script):
        environment = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
        argv = [*self.prefix, "sh", "-ec", script]
        return subprocess.check_output(argv, env=environment, text=True)

    def start_node(self, node):
        """Start `node` in this namespace, without any proxy that the environment names."""
        environment = {k: v for k, v in node.env.items() if not k.lower().endswith("_proxy")}
        subprocess.run(
            [*self.prefix, CONDUIT, "up"], env=environment, check=True, capture_output=True
        )
        return node

    def add_firewall_rule(self, hook, rule):
        kind = "nat" if hook == "postrouting" else "filter"
        self.run(
            f"nft 'add table ip test; add chain ip test {hook} "
            f"{{ type {kind} hook {hook} priority 0; }}; add rule ip test {hook} {rule}'"
        )

    def add_ipv6_address(self, address):
        """Give eth0 `address`/64, which is usable at once."""
        self.run(f"ip -6 addr add {address}/64 dev eth0 nodad")

    def close(self):
        self._process.kill()
        self._process.communicate()


class VirtualNetwork:
    """An "internet" host that routes between its neighbours, and runs a broker at `broker_url`."""

    broker_url = "mqtt://198.51.100.1"

    def __init__(self, directory):
        self._directory = directory
        self._interface_numbers = itertools.count()
        self.internet = Host(["unshare", "--map-root-user", "--net"])
        self._hosts = [self.internet]
        self._broker = None
        self.internet.run("ip addr add 198.51.100.1/32 dev lo")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop_broker()
        for host in self._hosts:
            host.close()

    def start_broker(self):
        config = self._directory / "mosquitto.conf"
        config.write_text("user root\nallow_anonymous true\nset_tcp_nodelay true\nlistener 1883\n")
        argv = [*self.internet.prefix, find_program("mosquitto"), "-c", config]
        self._broker = subprocess.Popen(argv, stderr=subprocess.DEVNULL)
        wait_until(lambda: ":1883" in self.internet.run("ss -ltn"))

    def stop_broker(self):
        if self._broker:
            self._broker.kill()
            self._broker.wait()

    def add_lan(self, router, subnet):
        """Give `router` the address `subnet`.1 on a new bridge, and return the bridge's name."""
        bridge = f"lan{next(self._interface_numbers)}"
        router.run(
            f"echo 1 > /proc/sys/net/ipv4/ip_forward; ip link add name {bridge} type bridge;"
            f"ip addr add {subnet}.1/24 dev {bridge}; ip link set {bridge} up"
        )
        return bridge

    def add_host(self, router, bridge, address):
        host = Host([*self.internet.prefix, "unshare", "--net"])
        self._hosts.append(host)
        self.attach_host(host, router, bridge, address)
        return host

    def attach_host(self, host, router, bridge, address):
        """Connect `host`'s interface eth0 to `bridge`, whose .1 address is its gateway."""
        port = f"port{next(self._interface_numbers)}"
        router.run(
            f"ip link add name {port} type veth peer name eth0 netns {host.pid};"
            f"ip link set {port} master {bridge} up"
        )
        host.run(
            f"ip addr add {address}/24 dev eth0; ip link set eth0 up;"
            f"ip route add default via {address.rpartition('.')[0]}.1"
        )

    def add_host_behind_nat(self, bridge, public_address, private_subnet):
        router = self.add_host(self.internet, bridge, public_address)
        router.add_firewall_rule("postrouting", "oifname eth0 masquerade")
        return self.add_host(router, self.add_lan(router, private_subnet), f"{private_subnet}.2")
