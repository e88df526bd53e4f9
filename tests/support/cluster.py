"""A three-server NATS cluster on loopback, used through its MQTT ports."""

import contextlib

from tests.support.brokers import Server, find_program, free_port
from tests.support.nodes import wait_until

_CONFIG = """\
server_name: {name}
listen: "127.0.0.1:-1"
jetstream {{ store_dir: "{directory}" }}
cluster {{ name: conduit, listen: "127.0.0.1:{route}", routes: [{routes}] }}
mqtt {{ listen: "127.0.0.1:{port}" }}
"""


@contextlib.contextmanager
def nats_cluster(tmp_path):
    """Yield the servers and their combined URL, once they have elected a leader."""
    route_ports = [free_port() for _ in range(3)]
    routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in route_ports)
    with contextlib.ExitStack() as stack:
        servers = []
        for name, route in zip(("one", "two", "three"), route_ports, strict=True):
            directory, port = tmp_path / f"nats-{name}", free_port()
            directory.mkdir()
            config = directory / "nats.conf"
            config.write_text(
                _CONFIG.format(
                    name=name, directory=directory, route=route, routes=routes, port=port
                )
            )
            argv = [find_program("nats-server"), "-c", config]
            servers.append(stack.enter_context(Server(argv, port, directory)))
        wait_until(lambda: all("metadata leader" in server.log.read_text() for server in servers))
        yield servers, ",".join(server.url for server in servers)
