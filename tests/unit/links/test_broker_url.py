import subprocess
import sys

import pytest

from conduit.errors import ConduitError
from conduit.links.broker_url import DEFAULT_BROKER, BrokerAddress, TlsOptions, parse_broker


@pytest.mark.parametrize(
    ("url", "label"),
    [
        (DEFAULT_BROKER, "mqtts://broker.emqx.io:8883"),
        (" MQTT://Lab/ \r\n", "mqtt://lab:1883"),
        ("wss://me:secret@lab/mqtt?ca=/ca.pem", "wss://lab:443/mqtt"),
        ("mqtt://[::1]:9", "mqtt://[::1]:9"),
        ("mqtt://a:1 , mqtts://b,", "mqtt://a:1,mqtts://b:8883"),
    ],
)
def test_label_is_normalized_and_has_no_secret(url, label):
    assert parse_broker(url).label == label
    assert "secret" not in repr(parse_broker(url))


def test_bare_host_inherits_previous_settings():
    broker = parse_broker("mqtts://me:p%2Cw@d@a?ca=/my%20ca.pem,b:2")
    assert broker.addresses[1] == BrokerAddress(
        "mqtts", "b", 2, "", "me", "p,w@d", TlsOptions("/my ca.pem")
    )
    assert not broker.anonymous


def test_loopback_and_anonymous_consider_every_address():
    assert parse_broker("mqtt://localhost,127.0.0.2,[::1]").is_loopback
    assert not parse_broker("mqtt://localhost,127.0.0.1.example").is_loopback
    assert parse_broker("mqtt://me:pw@a,mqtt://me@b").anonymous


@pytest.mark.parametrize(
    "url",
    [
        *("", "lab:1883", "http://me:secret@lab", "mqtt://", "mqtt://a b", "mqtt://lab:0"),
        *("mqtt://lab:99999", "mqtt://lab/topic", "mqtts://lab?verify=no", "mqtt://lab?ca=x"),
        *("mqtts://lab?key=/k", "mqtts://lab?alpn=", "mqtts://lab?ca=%00", "mqtts://lab?alpn=é"),
        *("mqtt://me:secret/x@lab", "ws://me:12/secret@lab", "mqtt://me:12,secret@lab"),
    ],
)
def test_invalid_url_is_rejected_without_being_quoted(url):
    with pytest.raises(ConduitError) as raised:
        parse_broker(url)
    assert raised.value.code == "invalid_broker"
    assert "secret" not in raised.value.message


def test_url_and_stdio_modules_import_no_network_library():
    code = (
        "import sys, conduit.links.broker_url, conduit.links.stdio;"
        "sys.exit(bool({'truststore', 'python_socks', 'websockets'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_default_broker_falls_back_to_its_websocket_port_under_the_same_label():
    broker = parse_broker(DEFAULT_BROKER)
    endpoints = [address.label for address in broker.list_endpoints()]
    assert endpoints == [DEFAULT_BROKER, "wss://broker.emqx.io:8084/mqtt"]
    assert broker.label == DEFAULT_BROKER
    assert len(parse_broker("mqtts://lab").list_endpoints()) == 1
