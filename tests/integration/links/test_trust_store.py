"""TLS clients other than the broker's trust the system's store, which SSL_CERT_FILE names here."""

import json
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme

from conduit.node.notifications import apprise_worker
from tests.support.fake_gateway import FakeGateway
from tests.support.text_messages import send_text


class AcceptingHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()


@pytest.fixture
def certificate_path(tmp_path):
    """A key and a certificate for 127.0.0.1, whose CA is in `ca.pem` beside it."""
    authority, path = trustme.CA(), tmp_path / "server.pem"
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
    return path


def test_hermes_gateway_needs_a_trusted_certificate(nodes, certificate_path, tmp_path):
    trusting, other = nodes("trusting"), nodes("other")
    trusting.run("up", env={"SSL_CERT_FILE": str(tmp_path / "ca.pem")})
    with FakeGateway("ops", certificate_path=certificate_path) as gateway:
        error = other.run_expecting_error("connect", "--hermes", gateway.url)
        assert "certificate" in error["message"]
        assert gateway.calls == []
        trusting.run("connect", "--hermes", gateway.url)
        assert send_text(trusting, "ops", "SAY secure")["result"] == "secure"


def test_notification_service_needs_a_trusted_certificate(certificate_path, tmp_path, monkeypatch):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), AcceptingHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        request = {"url": f"jsons://127.0.0.1:{server.server_port}", "title": "a", "body": "b"}

        def send_notification():
            threading.Thread(target=server.handle_request, daemon=True).start()
            argv = [sys.executable, "-m", apprise_worker.__name__]
            return subprocess.run(argv, input=json.dumps(request).encode()).returncode

        assert send_notification() == apprise_worker.EXIT_NOT_SENT
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert send_notification() == 0
