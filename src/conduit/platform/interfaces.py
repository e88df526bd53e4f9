"""This machine's network addresses, and listening on all of them."""

import ipaddress
import socket

lazy import psutil


def list_interface_addresses() -> list[str]:
    """Return the addresses that another machine could connect to, IPv4 first."""
    statistics = psutil.net_if_stats()
    addresses = {
        ipaddress.ip_address(entry.address.partition("%")[0])
        for name, entries in psutil.net_if_addrs().items()
        if name in statistics and statistics[name].isup
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }
    routable = (ip for ip in addresses if not (ip.is_loopback or ip.is_link_local))
    return [str(ip) for ip in sorted(routable, key=lambda ip: (ip.version, ip.packed))]


def list_ipv4_addresses() -> list[str]:
    """Return every IPv4 address of this machine, with loopback last."""
    entries = [*group for group in psutil.net_if_addrs().values()]
    addresses = (entry.address for entry in entries if entry.family == socket.AF_INET)
    return sorted(addresses, key=lambda address: address.startswith("127."))


def listen_on_all_interfaces(port: int) -> socket.socket:
    """Return a listening socket for IPv4, and also for IPv6 if the machine has it."""
    if socket.has_dualstack_ipv6():
        return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("0.0.0.0", port))
