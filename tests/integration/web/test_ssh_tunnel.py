"""The page through `ssh -L`, where its origin has another port than the server's."""

import getpass
import os
import subprocess

import psutil
import pytest
from playwright.sync_api import expect

from tests.integration.web.helpers import get_button, send_text, wait_for_outcome
from tests.support.brokers import Server, find_program, free_port
from tests.support.browser import UiServer

pytestmark = pytest.mark.needs("chromium")


def reply_with_a_file(node, page):
    """Exercise the WebSocket, an upload and a download."""
    request = send_text(node, node.name, "May I deploy?", agent_name="bot")
    needs_you = page.locator("#needs-you")
    needs_you.get_by_role("textbox").fill("Yes.")
    (path := node.home.with_name("plan.txt")).write_text("Step 1: back up.")
    needs_you.locator("[type=file]").set_input_files(path)
    get_button(needs_you, "Reply").click()
    assert wait_for_outcome(node, request, agent_name="bot")["result"] == "Yes."
    page.locator(".thread", has_text="May I deploy?").click()
    page.locator("#chat .answer .file").click()
    expect(page.locator("#file-dialog pre")).to_have_text("Step 1: back up.")
    page.keyboard.press("Escape")


def create_tunnel(directory, target_port):
    """Return `ssh -L` to `target_port`, whose sshd runs as its proxy command."""
    for name in ("host_key", "user_key"):
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / name]
        subprocess.run(keygen, check=True)
    (directory / "sshd_config").write_text(
        f"HostKey {directory}/host_key\nAuthorizedKeysFile {directory}/user_key.pub\n"
        f"StrictModes no\nPermitOpen 127.0.0.1:{target_port}\n"
    )
    (directory / "known_hosts").write_text("lab " + (directory / "host_key.pub").read_text())
    (directory / "ssh_config").write_text(
        f"ProxyCommand {find_program('sshd')} -ie -f {directory}/sshd_config\n"
        f"User {getpass.getuser()}\nIdentityFile {directory}/user_key\nIdentityAgent none\n"
        f"UserKnownHostsFile {directory}/known_hosts\nBatchMode yes\nExitOnForwardFailure yes\n"
    )
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # The privilege separation directory.
    port = free_port()
    forward = f"127.0.0.1:{port}:127.0.0.1:{target_port}"
    argv = ["ssh", "-F", directory / "ssh_config", "-N", "-L", forward, "lab"]
    return Server(argv, port, directory)


@pytest.mark.needs("sshd")
def test_page_works_through_an_ssh_tunnel_on_another_port(nodes, browser, tmp_path):
    lab = nodes("lab")
    server = UiServer(lab, "--no-browser")
    with create_tunnel(tmp_path, server.port) as tunnel, browser.new_page() as page:
        connections = psutil.Process(tunnel.pid).net_connections("tcp")
        assert tunnel.port in [entry.laddr.port for entry in connections if not entry.raddr]
        page.goto(f"http://127.0.0.1:{tunnel.port}/#token={server.token}")
        reply_with_a_file(lab, page)
        tunnel.kill()
        expect(page.locator("#connection")).to_have_text("Not live")
        tunnel.start()
        expect(page.locator("#connection")).to_have_text("Live")
