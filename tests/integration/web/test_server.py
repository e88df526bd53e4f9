"""`conduit ui` without a browser: authorization, file transfers, start-up and shutdown."""

import http.client
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlparse

import psutil
import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from tests.support.browser import UiServer
from tests.support.nodes import TIMEOUT_SECONDS, wait_until
from tests.support.socket_client import SocketHandler


def send_request(server, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("GET" if body is None else "POST", path, body, headers)
    with connection.getresponse() as response:
        response.body = response.read()
        connection.close()
        return response


def open_socket(server, token, **options):
    url = f"ws://127.0.0.1:{server.port}/api/socket"
    return connect(url, subprotocols=["conduit", f"token.{token}"], proxy=None, **options)


def call_operation(socket, operation, **fields):
    socket.send(json.dumps({"id": 1, "operation": operation, "fields": fields}))
    while "updates" in (response := json.loads(socket.recv(TIMEOUT_SECONDS))):
        pass
    return response


def test_data_requires_the_token_a_loopback_host_and_the_same_origin(nodes):
    server = UiServer(nodes("laptop"), "--no-browser")
    connections = psutil.Process(server.process.pid).net_connections("inet")
    assert [connection.laddr.ip for connection in connections] == ["127.0.0.1"]
    bearer = {"Authorization": f"Bearer {server.token}"}
    assert send_request(server, "/api/token", **bearer).status == 204
    assert send_request(server, "/api/token").status == 401
    assert send_request(server, "/api/uploads?name=a", b"data").status == 401
    assert send_request(server, "/api/token", Authorization="Bearer é").status == 401
    for host in ("elsewhere.test", f"localhost.elsewhere.test:{server.port}"):
        assert send_request(server, "/", Host=host, **bearer).status == 403
    for origin in ("http://elsewhere.test", "http://127.0.0.1:9", "null"):
        assert send_request(server, "/api/token", Origin=origin, **bearer).status == 403
        with pytest.raises(InvalidStatus, match="403"):
            open_socket(server, server.token, origin=origin)
    with pytest.raises(InvalidStatus, match="403"):
        open_socket(server, "wrong")
    assert send_request(server, "/js/../../app.py").status == 404
    policy = send_request(server, "/").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy

    with open_socket(server, server.token, origin=server.origin) as socket:

        def get_error(operation, **fields):
            return call_operation(socket, operation, **fields)["error"]

        assert json.loads(socket.recv(TIMEOUT_SECONDS))["updates"]["node"] == "up"
        assert call_operation(socket, "node")["data"]["address"] == "laptop@laptop"
        assert get_error("stop")["code"] == "not_allowed"
        assert get_error("send", to="laptop", params="{")["code"] == "invalid_params"
        assert "limit" in get_error("log", limit="many")["message"]
        socket.send("not JSON")
        with pytest.raises(ConnectionClosedError, match="A call is JSON"):
            call_operation(socket, "node")

    with open_socket(server, server.token):
        server.process.send_signal(signal.SIGINT)
        assert server.process.communicate(timeout=TIMEOUT_SECONDS) == ("", "")
    assert server.process.returncode == 0


def test_uploads_are_validated_and_downloads_are_never_markup(nodes):
    laptop = nodes("laptop")
    server = UiServer(laptop, "--no-browser")

    def upload_file(name, **headers):
        headers["Authorization"] = f"Bearer {server.token}"
        return json.loads(send_request(server, f"/api/uploads?name={name}", b"<b>", **headers).body)

    for name in ("", "..", "..%2Fescaped", "a%00b", "x" * 300):
        assert upload_file(name)["error"]["code"] == "invalid_attachment"
    assert upload_file("big", **{"Content-Length": 2**30 + 1})["error"]["code"] == "too_large"
    uploads = [upload_file("page.html")["data"]["upload_id"]]
    upload_file("unused")

    with open_socket(server, server.token) as socket:
        fields = {"to": "laptop", "params": '{"price":1.10}', "uploads": uploads}
        number = call_operation(socket, "send", **fields)["data"]["number"]
        assert call_operation(socket, "send", **fields)["error"]["code"] == "invalid_attachment"
        for part, content in ("request_attachments", b"<b>"), ("params", b'{"price":1.10}'):
            ticket = call_operation(socket, "create_download", number=number, part=part)
            response = send_request(server, ticket["data"]["url"])
            assert response.body == content
            assert response.headers["Content-Type"] == "application/octet-stream"
            assert response.headers["Content-Disposition"].startswith("attachment")
            assert "sandbox" in response.headers["Content-Security-Policy"]
        response = call_operation(socket, "create_download", number=number, part="attachments")
        assert response["error"]["code"] == "invalid_attachment"
    assert b"invalid or has expired" in send_request(server, "/downloads/guessed").body

    server.process.terminate()
    assert server.process.communicate(timeout=TIMEOUT_SECONDS) == ("", "")
    assert not list(laptop.home.glob("run/upload-*"))


def test_watching_a_handlers_message_does_not_make_the_handler_await_it(nodes):
    laptop = nodes("laptop")
    server = UiServer(laptop, "--no-browser")
    with (
        SocketHandler(laptop, "boss", warm=True) as boss,
        open_socket(server, server.token) as socket,
    ):
        laptop.call("send", to="boss")
        job = boss.read_request()
        child = boss.call("send", to="laptop", agent_name="boss")
        assert json.loads(socket.recv(TIMEOUT_SECONDS))["updates"]["node"] == "up"
        fields = {"request_id": child["request_id"], "as": "boss"}
        socket.send(json.dumps({"id": 2, "operation": "watch", "fields": fields}))
        call_operation(socket, "node")  # The node handles calls in order, so the watch has begun.
        boss.reply(job)  # This cancels the children that the handler awaited.
    assert laptop.call("status", **fields)["state"] == "delivered"


@pytest.mark.parametrize("page_connects", [True, False])
def test_browser_gets_the_token_from_a_private_unhidden_file(nodes, tmp_path, page_connects):
    laptop, script, argv_path = nodes("laptop"), tmp_path / "browser", tmp_path / "argv"
    script.write_text(f'#!/bin/sh\necho noise; echo "$@" > {argv_path}\n')
    script.chmod(0o700)
    server = UiServer(laptop, env={"BROWSER": str(script)})
    arguments = wait_until(lambda: argv_path.exists() and argv_path.read_text().strip())
    file = Path(unquote(urlparse(arguments).path))
    assert server.token not in arguments and server.url in file.read_text()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert file.parent == Path(os.environ["HOME"]) and not file.name.startswith(".")

    if page_connects:
        with open_socket(server, server.token):
            assert not file.exists()
    else:
        error = laptop.run_expecting_error("ui", "--port", server.port)
        assert error["code"] == "port_unavailable"
        server.process.terminate()
        assert server.process.communicate(timeout=TIMEOUT_SECONDS) == ("", "")
        assert not file.exists()


def test_missing_extra_names_its_install_command():
    program = "import sys; sys.modules['starlette'] = None; "
    program += "from conduit.frontends.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", program, "ui"], capture_output=True, text=True)
    assert result.returncode == 2 and "[web]" in result.stderr
