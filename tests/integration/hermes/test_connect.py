"""`conduit connect --hermes`, as a user types it."""

import json

import psutil

from tests.support.nodes import wait_until
from tests.support.text_messages import send_text


def test_bots_are_listed_on_every_node_and_the_token_is_not_exposed(pair, start_gateway, tmp_path):
    laptop, lab = pair
    fake = start_gateway("ops", dialect="chat")
    token = tmp_path / "token"
    token.write_bytes(b"\xef\xbb\xbf " + fake.token.encode() + b" \r\n")
    socket_url = f"ws{fake.url.removeprefix('http')}/api/ws"
    result = lab.run("connect", "--hermes", socket_url, "--name", "B", "--token-file", token)
    assert "hermes@b, ops@b" in result.stdout
    assert "conduit install hermes" in result.stderr

    assert laptop.wait_for_agent("ops@b")["description"] == "Test bot ops"
    assert "conduit ask --to ops@b - <<" in laptop.run("agents", "ops@b").stdout
    assert laptop.run("ask", "--to", "ops@b", "Codeword X: what is 17*23?").stdout == (
        "Codeword X: 391\n"
    )
    outputs = [result, lab.call("node"), laptop.call("agents"), lab.log, laptop.log]
    assert fake.token not in f"{outputs} {psutil.Process(lab.pid).cmdline()}"

    lab.run("disconnect", "b")
    wait_until(lambda: "ops@b" not in json.dumps(laptop.call("agents")))


def test_password_sign_in_survives_a_node_restart(hub, start_gateway):
    fake = start_gateway("ops", password=" pass word ")
    sign_in = ("--user", "admin", "--password-file", "-")
    hub.run("connect", "--hermes", fake.url, *sign_in, input=" pass word \n")
    hub.kill()
    assert send_text(hub, "ops@hermes", "SAY back")["result"] == "back"


def test_failed_connection_is_explained_and_not_stored(hub, start_gateway):
    fake = start_gateway()
    error = hub.run_expecting_error(
        "connect", "--hermes", fake.url, "--token-file", "-", input="wrong"
    )
    assert error["code"] == "gateway_refused"
    assert hub.run_expecting_error("connect", "--hermes", "127.0.0.1:1")["code"] == "tcp_failed"
    assert (
        hub.run_expecting_error("connect", "--hermes", fake.url, "--user", "me")["code"] == "usage"
    )
    assert hub.call("node")["links"] == []


def test_connect_warns_of_a_second_relay_and_receive_only_never_drains(hub, start_gateway):
    shared, exclusive = start_gateway("ops"), start_gateway()
    connection = hub.json("connect", "--hermes", shared.url, "--name", "b", "--receive-only")
    assert connection["warnings"] == []
    assert send_text(hub, "ops@b", "SAY hello")["result"] == "hello"

    warning = hub.run("connect", "--hermes", exclusive.url, "--name", "a").stderr
    assert "Desktop" in warning
    assert "--receive-only" in warning
    exclusive.wait_until(lambda: exclusive.get_roster_row("ops@b"))
    assert {method for method, _ in shared.calls} == {"bot_relay.deliver", "profiles.list"}

    assert (
        hub.run_expecting_error("connect", "--hermes", exclusive.url, "--name", "again")["code"]
        == "name_taken"
    )


def test_second_gateway_does_not_replace_the_first(pair, start_gateway):
    laptop, lab = pair
    laptop.run("connect", "--hermes", start_gateway("ops").url)
    lab.wait_for_agent("ops@hermes")
    for node in pair:
        assert (
            node.run_expecting_error("connect", "--hermes", start_gateway().url)["code"]
            == "name_taken"
        )
    assert send_text(lab, "ops", "SAY here")["result"] == "here"


def test_bot_mode_is_offered_and_no_title_is_overwritten(hub, start_gateway, connect_gateway):
    unmarked = start_gateway("ops", bot_mode=False)
    assert "--bot-mode" in hub.run("connect", "--hermes", unmarked.url).stderr
    assert not unmarked.get_calls("profiles.configure")
    assert hub.json("connect", "--hermes", unmarked.url, "--bot-mode")["bot_mode"]
    assert unmarked.profiles["default"] == {"hermes-bots": {}}

    titled = connect_gateway("b", "ops", settings={"bot_mode": True})
    assert not titled.get_calls("profiles.configure")


def test_doctor_reports_the_dialect_of_each_gateway(hub, connect_gateway):
    old = connect_gateway("old", dialect="chat")
    connect_gateway("new", dialect="receipts")
    checks = {check["name"]: check for check in hub.json("doctor", expect=None)["checks"]}
    assert "no relay" in checks["bridge old"]["detail"]
    assert "skill" in checks["bridge old sending"]["detail"]
    assert "receipts" in checks["bridge new"]["detail"]
    assert "reach the whole team" in checks["bridge new sending"]["detail"]
    assert [call for call in old.calls if "relay" in call[0]] == [("bot_relay.deliver", {})]
