"""Real MQTT brokers on free loopback ports."""

import contextlib
import getpass
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def find_program(name):
    return shutil.which(name, path=os.environ.get("PATH", "") + os.pathsep + "/usr/sbin")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


class Server:
    """A process that listens on `port`, and can be killed and started again."""

    def __init__(self, argv, port, directory, url=None):
        self.port = port
        self.url = url or f"mqtt://127.0.0.1:{port}"
        self.log = directory / "server.log"
        self._argv = argv
        self._process = None

    @property
    def pid(self):
        return self._process.pid

    def start(self):
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self._argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        deadline = time.monotonic() + 30
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.01)
        self.kill()
        raise RuntimeError(f"{self._argv[0]} did not start:\n{self.log.read_text()}")

    def kill(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


def broker(tmp_path, **options):
    """Mosquitto, or amqtt where that is absent. Options need Mosquitto: see `mosquitto`."""
    if options or find_program("mosquitto"):
        return mosquitto(tmp_path, **options)
    return amqtt(tmp_path)


def mosquitto(tmp_path, *, users=None, acl=None, tls=False, websockets=False, **settings):
    """`users` maps names to passwords, `acl` is an ACL file's text, `settings` are config lines.

    With `tls`, the URL names the private CA, which is also at `.ca_file`.
    """
    directory = Path(tempfile.mkdtemp(prefix="mosquitto-", dir=tmp_path))
    port = free_port()
    if unsafe_names := settings.keys() & {"listener", "port", "bind_address", "bind_interface"}:
        raise ValueError(f"{sorted(unsafe_names)} could open a port beyond loopback")
    # `listener` comes first. A per-listener setting before it would configure the default
    # listener, which opens port 1883 on every interface.
    if websockets:
        # Mosquitto 2.0 does not start with a WebSocket listener alone.
        lines = [f"listener {free_port()} 127.0.0.1", f"listener {port} 127.0.0.1"]
        lines += ["protocol websockets", "socket_domain ipv4"]
    else:
        lines = [f"listener {port} 127.0.0.1"]
    lines += [f"user {getpass.getuser()}", "set_tcp_nodelay true"]
    lines += [f"{name} {value}" for name, value in settings.items()]
    lines.append(f"allow_anonymous {'false' if users else 'true'}")
    if users:
        passwords = directory / "passwords"
        passwords.write_text("".join(f"{name}:{password}\n" for name, password in users.items()))
        passwords.chmod(0o600)
        subprocess.run([find_program("mosquitto_passwd"), "-U", passwords], check=True)
        lines.append(f"password_file {passwords}")
    if acl is not None:
        (directory / "acl").write_text(acl)
        lines.append(f"acl_file {directory / 'acl'}")
    url = f"{'ws' if websockets else 'mqtt'}{'s' if tls else ''}://127.0.0.1:{port}"
    if tls:
        lines += _create_certificate_config(directory)
        url += f"?ca={directory / 'ca.pem'}"
    config = directory / "mosquitto.conf"
    config.write_text("\n".join(lines) + "\n")
    server = Server([find_program("mosquitto"), "-c", config], port, directory, url)
    server.ca_file = directory / "ca.pem" if tls else None
    return server


def _create_certificate_config(directory):
    import trustme

    authority = trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    pem = directory / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    return [f"certfile {pem}", f"keyfile {pem}"]


def amqtt(tmp_path):
    """A pure-Python broker that speaks only 3.1.1. It has an environment of its own."""
    directory = Path(tempfile.mkdtemp(prefix="amqtt-", dir=tmp_path))
    port = free_port()
    config = directory / "amqtt.yaml"
    anonymous = {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}}
    listener = {"type": "tcp", "bind": f"127.0.0.1:{port}"}
    config.write_text(json.dumps({"listeners": {"default": listener}, "plugins": anonymous}))
    return Server([Path(sys.prefix, "amqtt/bin/amqtt"), "-c", config], port, directory)
