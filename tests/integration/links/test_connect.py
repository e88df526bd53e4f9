"""`conduit connect` over ssh, docker and any command, between real nodes."""

import getpass
import os
import shlex
import shutil
import subprocess

import psutil
import pytest

from tests.support.brokers import Server, find_program, free_port
from tests.support.nodes import CONDUIT, wait_until


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def build_remote_command(node):
    return f"env CONDUIT_HOME={shlex.quote(str(node.home))} CONDUIT_NODE={node.name} {CONDUIT}"


def assert_requests_succeed_both_ways(laptop, lab):
    for sender, recipient, name in [(laptop, lab, "dusk"), (lab, laptop, "dawn")]:
        recipient.serve(name, "--", "tr", "a-z", "A-Z")
        sender.wait_for_agent(f"{name}@{recipient.name}")
        assert sender.run("ask", "--to", name, "-", input="x" * 500_000).stdout.strip() == (
            "X" * 500_000
        )


class SshFixture:
    """An sshd on loopback, and an `ssh` that reads this test's config in place of the user's."""

    def __init__(self, directory):
        self.directory, port = directory, free_port()
        self.remote_home = directory / "remote"
        self.remote_home.mkdir()
        for name in ("host", "user"):
            self.generate_key(name)
        (directory / "banner").write_text("Never share your password.\n")
        (directory / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {directory}/host\nPidFile none\n"
            f"AuthorizedKeysFile {directory}/user.pub\nStrictModes no\nBanner {directory}/banner\n"
            f"SetEnv HOME={self.remote_home} PATH=/usr/bin:/bin\n"
            'ForceCommand echo "Welcome to the lab"; eval "$SSH_ORIGINAL_COMMAND"\n'
        )
        self.trust_host_key("host")
        (directory / "config").write_text(
            f"Host Lab\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\n"
            f"IdentityFile {directory}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"HostKeyAlias lab\nUserKnownHostsFile {directory}/known_hosts\nRequestTTY force\n"
            f"LocalForward 127.0.0.1:{free_port()} 127.0.0.1:1\n"
        )
        write_script(
            directory / "bin/ssh", f'exec {shutil.which("ssh")} -F {directory}/config "$@"'
        )
        self.env = {"PATH": f"{directory}/bin:{os.environ['PATH']}"}
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)  # As root, sshd insists on it.
        self.server = Server(
            [find_program("sshd"), "-De", "-f", directory / "sshd_config"], port, directory
        )

    def generate_key(self, name):
        argv = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.directory / name]
        subprocess.run(argv, check=True)

    def trust_host_key(self, name):
        (self.directory / "known_hosts").write_text(
            "lab " + (self.directory / f"{name}.pub").read_text()
        )


@pytest.fixture
def ssh(tmp_path):
    fixture = SshFixture(tmp_path)
    with fixture.server:
        yield fixture


@pytest.mark.needs("sshd")
def test_ssh_link_pairs_after_banner_and_survives_restarts(ssh, nodes):
    laptop, lab = nodes("laptop"), nodes("lab")
    write_script(ssh.remote_home / ".local/bin/conduit", f'exec {build_remote_command(lab)} "$@"')
    assert laptop.json("connect", "ssh://Lab", env=ssh.env)["joined"] == "lab"
    assert_requests_succeed_both_ways(laptop, lab)
    for process in laptop.processes() + lab.processes():
        assert psutil.CONN_LISTEN not in [entry.status for entry in process.net_connections("tcp")]

    def kill_ssh():
        next(entry for entry in laptop.processes() if entry.name() == "ssh").kill()

    for inject_failure in (kill_ssh, laptop.kill, lab.kill, laptop.down):
        inject_failure()
        assert laptop.run("ask", "--to", "dusk", "again").stdout == "AGAIN\n"
    laptop.run("disconnect", "lab")
    wait_until(lambda: "ssh" not in [entry.name() for entry in laptop.processes()])


@pytest.mark.needs("sshd")
def test_ssh_failures_are_reported_and_store_no_link(ssh, nodes):
    laptop = nodes("laptop")

    def get_connect_error(target="ssh://Lab"):
        return laptop.run_expecting_error("connect", target, env=ssh.env)

    assert get_connect_error()["code"] == "conduit_missing"
    assert get_connect_error("ssh://Lab/no/such/conduit")["code"] == "conduit_missing"
    assert "Connection refused" in get_connect_error("ssh://Lab:1")["message"]
    (ssh.directory / "user.pub").write_text("")
    assert "requires a password" in get_connect_error()["message"]
    ssh.generate_key("other")
    ssh.trust_host_key("other")
    assert "key has changed" in get_connect_error()["message"]
    (ssh.directory / "known_hosts").write_text("")
    assert "key is not known" in get_connect_error()["message"]
    assert laptop.json("status")["links"] == []


def test_docker_link_with_fake_docker_command(nodes, tmp_path):
    laptop, lab = nodes("laptop"), nodes("lab")
    write_script(tmp_path / "container/conduit", f'exec {build_remote_command(lab)} "$@"')
    write_script(
        tmp_path / "bin/docker",
        '[ "$1 $2 $3" = "exec -i worker" ] || { echo "No such container: $3" >&2; exit 1; }\n'
        f'shift 3; PATH={tmp_path}/container:/usr/bin:/bin exec "$@"',
    )
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    assert (
        "No such container"
        in laptop.run_expecting_error("connect", "docker://nope", env=env)["message"]
    )
    laptop.run("connect", "docker://worker", env=env)
    assert_requests_succeed_both_ways(laptop, lab)


def test_command_link_is_idempotent(nodes):
    laptop, lab = nodes("laptop"), nodes("lab")
    for _ in range(2):
        assert (
            laptop.json("connect", "--", *shlex.split(build_remote_command(lab)), "link")["joined"]
            == "lab"
        )
    assert len(laptop.json("status")["links"]) == 1
    laptop.down()
    assert laptop.json("send", "--to", "lab", "hi", "--timeout", 30)["state"] == "delivered"
    assert "Cannot run" in laptop.run_expecting_error("connect", "--", "no-such-program")["message"]
