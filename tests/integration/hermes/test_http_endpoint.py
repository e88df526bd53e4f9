"""Parsing a gateway's URL, signing in, and detecting its dialect."""

import logging

import pytest

from conduit.bridges.hermes.gateway import open_gateway
from conduit.bridges.hermes.http_endpoint import HttpEndpoint, is_cleartext_remote, parse_origin
from conduit.errors import ConduitError
from tests.support.fake_gateway import FakeGateway


@pytest.mark.parametrize(
    ("url", "origin"),
    [
        ("ws://127.0.0.1:9119/api/ws", "http://127.0.0.1:9119"),
        (" HTTP://LocalHost:9119/ ", "http://localhost:9119"),
        ("localhost:9119", "http://localhost:9119"),
        ("wss://bots.example/hermes/api/ws/", "https://bots.example/hermes"),
        ("http://[::1]:9119", "http://[::1]:9119"),
    ],
)
def test_page_and_websocket_urls_have_the_same_origin(url, origin):
    assert parse_origin(url) == origin


@pytest.mark.parametrize(
    "url",
    ["ws://h/api/ws?token=s3cret", "http://me:s3cret@h", "ftp://s3cret", "http://h:s3cret", ""],
)
def test_invalid_url_is_refused_and_not_echoed(url):
    with pytest.raises(ConduitError) as caught:
        parse_origin(url)
    assert caught.value.code == "invalid_url"
    assert "s3cret" not in caught.value.message


def test_only_http_to_another_machine_is_cleartext():
    safe = ["http://127.0.0.1:1", "http://[::1]", "http://localhost", "https://bots.example"]
    assert not any(map(is_cleartext_remote, safe))
    assert all(map(is_cleartext_remote, ["http://bots.example", "http://192.0.2.1"]))


@pytest.mark.parametrize("dialect", ["chat", "blocking"])
async def test_probe_detects_the_dialect_without_side_effects(dialect, caplog):
    caplog.set_level(logging.DEBUG)
    with FakeGateway("ops", dialect=dialect) as fake:
        async with open_gateway(HttpEndpoint(fake.url, fake.token)) as gateway:
            assert gateway.dialect == dialect
            assert fake.calls == [("bot_relay.deliver", {})]
            assert [
                gateway.get_handle(profile.name) for profile in await gateway.list_profiles()
            ] == ["hermes", "ops"]
            assert fake.token not in repr(gateway.endpoint)
    records = [record for record in caplog.records if not record.name.startswith("uvicorn")]
    assert not [record for record in records if fake.token in record.getMessage()]


async def test_password_gets_a_new_ticket_for_each_connection():
    with FakeGateway(dialect="chat", password="pass word ü") as fake:
        endpoint = HttpEndpoint(fake.url, user="admin", password="pass word ü")
        for _ in range(2):
            async with open_gateway(endpoint) as gateway:
                assert len(await gateway.list_profiles()) == 1


async def test_token_is_read_from_the_page_for_each_connection():
    with FakeGateway() as fake:
        endpoint = HttpEndpoint(fake.url)
        for fake.token in ("first", "after-a-restart"):
            async with open_gateway(endpoint) as gateway:
                assert gateway.has_relay


@pytest.mark.parametrize(
    ("gateway", "credentials", "cause"),
    [
        ({}, {"token": "s3cret"}, "refused the credential"),
        ({"dialect": "chat"}, {}, "requires a token"),
        ({"password": "right"}, {}, "requires a sign-in"),
        ({"password": "right"}, {"user": "admin", "password": "s3cret"}, "refused the password"),
    ],
)
async def test_refused_sign_in_names_the_fix_and_not_the_secret(gateway, credentials, cause):
    with FakeGateway(**gateway) as fake, pytest.raises(ConduitError) as caught:
        async with open_gateway(HttpEndpoint(fake.url, **credentials)):
            pass
    assert caught.value.code == "gateway_refused"
    assert cause in caught.value.message
    assert "--token-file" in caught.value.message
    assert "s3cret" not in caught.value.message
