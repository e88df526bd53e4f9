"""The MQTT link with private CAs, client certificates, proxies and restrictive brokers."""

import asyncio
import contextlib
import ssl
import subprocess

import pytest
import trustme

from conduit.bridges.broker_checks import check_broker
from conduit.links import broker_url
from conduit.links.proxy import select_proxy
from conduit.links.tls import embed_ca
from tests.support.brokers import Server, broker, find_program, free_port
from tests.support.links import (
    NODE_A,
    assert_frame_returns,
    create_mqtt_link,
    get_first_error,
    run_link,
)
from tests.support.mqtt_proxy import MqttProxy

pytestmark = pytest.mark.needs("mosquitto")


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    for name in ("https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@contextlib.asynccontextmanager
async def run_gateway(broker_port, negotiate, tls_context=None):
    """Yield the port of a server that relays to the broker if `negotiate` returns True."""

    async def forward(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def relay(reader, writer):
        with contextlib.closing(writer):
            if await negotiate(reader, writer):
                upstream = await asyncio.open_connection("127.0.0.1", broker_port)
                await asyncio.gather(forward(reader, upstream[1]), forward(upstream[0], writer))

    server = await asyncio.start_server(relay, "127.0.0.1", 0, ssl=tls_context)
    with contextlib.closing(server):
        yield server.sockets[0].getsockname()[1]


def create_server_context(authority, host, directory):
    authority.cert_pem.write_to_path(directory / "trusted.pem")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(host).configure_cert(context)
    return context


@pytest.mark.needs("openssl")
async def test_certificates_from_the_mosquitto_recipe(tmp_path):
    """The recipe's CA has no key usage extension, which strict verification rejects."""
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    script = f"""
        openssl req -x509 {new_key} -extensions v3_ca -subj /CN=ca -keyout ca.key -out ca.crt
        echo subjectAltName=IP:127.0.0.1 > names
        for name in server client; do
            openssl req {new_key} -subj /CN=$name -keyout $name.key -out $name.csr
            openssl x509 -req -in $name.csr -CA ca.crt -CAkey ca.key -extfile names -out $name.crt
        done
        openssl pkey -in client.key -aes128 -passout pass:secret -out encrypted.key
    """
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True, capture_output=True)
    port = free_port()
    (tmp_path / "conf").write_text(
        f"user root\nallow_anonymous true\nlistener {port} 127.0.0.1\nrequire_certificate true\n"
        f"cafile {tmp_path}/ca.crt\ncertfile {tmp_path}/server.crt\nkeyfile {tmp_path}/server.key\n"
    )
    url = f"mqtts://127.0.0.1:{port}?ca={tmp_path}/ca.crt"
    with Server([find_program("mosquitto"), "-c", tmp_path / "conf"], port, tmp_path):
        for parameters, expected_text in [
            ("", "cert=PATH&key=PATH"),
            (f"&cert={tmp_path}/client.crt", "with a matching key"),
            (f"&cert={tmp_path}/client.crt&key={tmp_path}/encrypted.key", "is encrypted"),
        ]:
            error = await get_first_error(create_mqtt_link(url + parameters))
            assert expected_text in error.message
        url += f"&cert={tmp_path}/client.crt&key={tmp_path}/client.key"
        await assert_frame_returns(url)

        # A file with a byte order mark, CRLF line endings and the CA's private key.
        pem = (tmp_path / "ca.key").read_text() + (tmp_path / "ca.crt").read_text()
        expected_url = embed_ca(url)
        (tmp_path / "ca.crt").write_text(pem, encoding="utf-8-sig", newline="\r\n")
        assert embed_ca(url) == expected_url
        (tmp_path / "ca.crt").unlink()
        await assert_frame_returns(expected_url)


async def test_alpn_name_is_offered(tmp_path):
    async def require_alpn(_, writer):
        return writer.get_extra_info("ssl_object").selected_alpn_protocol() == "x-amzn-mqtt-ca"

    context = create_server_context(trustme.CA(), "127.0.0.1", tmp_path)
    context.set_alpn_protocols(["x-amzn-mqtt-ca"])
    with broker(tmp_path) as server:
        async with run_gateway(server.port, require_alpn, context) as port:
            url = f"mqtts://127.0.0.1:{port}?ca={tmp_path}/trusted.pem"
            assert "?alpn=NAME" in (await get_first_error(create_mqtt_link(url))).hint
            await assert_frame_returns(f"{url}&alpn=x-amzn-mqtt-ca")


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_http_proxy_tunnels_tls(tmp_path, monkeypatch, scheme):
    async def negotiate(reader, writer):
        request = await reader.readuntil(b"\r\n\r\n")
        is_allowed = request.startswith(b"CONNECT hub.invalid:8883 ") and b"bWU6cEB3" in request
        writer.write(b"HTTP/1.1 %d X\r\n\r\n" % (200 if is_allowed else 407))
        return is_allowed

    authority = trustme.CA()
    broker_context = create_server_context(authority, "hub.invalid", tmp_path)
    proxy_context = create_server_context(authority, "127.0.0.1", tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "trusted.pem"))
    with broker(tmp_path) as server:
        async with (
            run_gateway(server.port, lambda *_: asyncio.sleep(0, True), broker_context) as tls_port,
            run_gateway(tls_port, negotiate, proxy_context if scheme == "https" else None) as port,
        ):
            monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://me:hunter2@127.0.0.1:{port}")
            error = await get_first_error(create_mqtt_link("mqtts://hub.invalid"))
            assert "(from HTTPS_PROXY): it responded with HTTP status 407" in error.cause
            assert "hunter2" not in error.message
            monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://me:p%40w@127.0.0.1:{port}")
            await assert_frame_returns("mqtts://hub.invalid")


async def test_socks_proxy_resolves_the_host_name(tmp_path, monkeypatch):
    async def negotiate(reader, writer):
        await reader.readexactly(3)
        writer.write(b"\5\0")
        request = await reader.readexactly(18)
        writer.write(b"\5\0\0\1" + bytes(6))
        return b"hub.invalid" in request

    with broker(tmp_path) as server:
        async with run_gateway(server.port, negotiate) as port:
            monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{port}")
            await assert_frame_returns("mqtt://hub.invalid")


def test_no_proxy_matches_names_suffixes_ports_and_networks(monkeypatch):
    monkeypatch.setenv("https_proxy", "proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", "hub.invalid, *.corp.invalid,one.invalid:1883,192.0.2.0/24")
    for host in ("hub.invalid", "a.corp.invalid", "one.invalid", "192.0.2.7", "localhost"):
        assert select_proxy(host, 1883) is None
    for host in ("myhub.invalid", "one.invalid", "198.51.100.7"):
        assert select_proxy(host, 8883).port == 3128


async def test_blocked_port_falls_back_to_websocket(tmp_path, monkeypatch):
    with broker(tmp_path, websockets=True) as server:
        monkeypatch.setitem(broker_url.FALLBACK_URLS, "mqtt://127.0.0.1:1", server.url)
        assert (await assert_frame_returns("mqtt://127.0.0.1:1")).label == server.url


async def test_connack_refusals_name_their_own_cause(tmp_path):
    with broker(tmp_path) as server:
        for reason_code, expected_text in [
            (0x85, "client ids"),
            (0x86, "USER:PASSWORD"),
            (0x87, "no credentials"),
            (0x89, "Wait"),
            (0x8A, "lift the ban"),
            (0x9D, "new URL"),
        ]:
            with MqttProxy(server.port, connack=bytes([0, reason_code, 0])) as proxy:
                error = await get_first_error(create_mqtt_link(proxy.url))
            assert expected_text in error.hint
            assert ("PASSWORD" in error.hint) == (reason_code in (0x86, 0x87))


@pytest.mark.parametrize(
    "connack", [b"\0\0\5\x11\0\0\0\0", b"\0\0\2\x24\0"], ids=["no session", "QoS 0"]
)
async def test_frame_is_not_accepted_by_a_broker_that_cannot_queue_it(tmp_path, connack):
    with broker(tmp_path) as server, MqttProxy(server.port, connack=connack) as proxy:
        async with run_link(create_mqtt_link(proxy.url)) as link:
            accepted = []
            transport = await link.events.wait_for_transport()
            transport.send(NODE_A, b"frame", lambda: accepted.append(True))
            assert await link.events.receive_frames() == [b"frame"]
        assert not accepted


async def test_doctor_names_the_proxy_and_reports_no_dns_lookup(tmp_path, monkeypatch):
    async def negotiate(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        return True

    with broker(tmp_path) as server:
        async with run_gateway(server.port, negotiate) as port:
            monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter2@127.0.0.1:{port}")
            async with run_link(create_mqtt_link("mqtt://hub.invalid")) as link:
                await link.wait_until_ready()
                checks = await check_broker("link", link, link.session, lambda _: asyncio.sleep(0))
    details = {check.name: check.detail for check in checks}
    assert "link: DNS" not in details
    assert details["link: TCP"].endswith(f"the proxy http://127.0.0.1:{port} (from HTTPS_PROXY)")
