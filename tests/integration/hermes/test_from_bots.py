"""Messages that bots send with `message_agent`, through real nodes."""

import json
import time

import pytest

from conduit.bridges.hermes.outbox import REPLY_TIMEOUT_SECONDS
from tests.support.nodes import wait_until
from tests.support.text_messages import queue_text, send_text, wait_for_status, wait_for_unread

QUESTION = "Codeword ZEBRA-9174: what is 17*23?"
ANSWER = {"reply": "Codeword ZEBRA-9174: 391"}


def send_reply(node, agent, request_id, result):
    node.call("reply", request_id=request_id, result=result, agent_name=agent)


@pytest.mark.parametrize(
    ("source_dialect", "target_dialect"),
    [("blocking", "receipts"), ("receipts", "chat"), ("blocking", "blocking")],
)
def test_bot_reaches_a_bot_on_another_gateway(hub, connect_gateway, source_dialect, target_dialect):
    a, b = (
        connect_gateway("a", "scout", dialect=source_dialect),
        connect_gateway("b", "ops", dialect=target_dialect),
    )
    start_time = time.monotonic()
    envelope = a.message_agent("scout", "ops@b", QUESTION)
    assert a.wait_for_reply(envelope) == ANSWER
    assert time.monotonic() - start_time < 10, "it waited for the timer, and not for the event"

    a.reoffer_envelopes()
    failed = a.wait_for_reply(a.message_agent("default", "ops@b", "FAIL 401"))
    assert failed["reason"] == (
        "handler_failed" if target_dialect == "chat" else "provider_auth_or_access"
    )
    assert b.turns == [
        ("ops", f"Message from 🤖 Scout (@scout): {QUESTION}"),
        ("ops", "Message from 🤖 Default (@hermes@a): FAIL 401"),
    ]
    assert a.token not in json.dumps(b.calls)
    assert b.token not in json.dumps(a.calls)


def test_gateways_on_different_nodes_reach_each_other(pair, connect_gateway):
    laptop, lab = pair
    a, _ = connect_gateway("a", "scout", node=laptop), connect_gateway("b", "ops", node=lab)
    assert a.wait_for_reply(a.message_agent("scout", "ops@b", QUESTION)) == ANSWER
    assert [row["connection_id"] for row in a.rosters["default"]].count("a") == 0

    lab.down()
    a.wait_until(lambda: "online" not in a.get_roster_row("ops@b"))
    envelope = a.message_agent("scout", "ops@b", QUESTION)
    wait_until(lambda: laptop.call("node")["outbox"])
    overdue = a.message_agent(
        "scout", "ops@b", "SAY late", created_at=time.time() - REPLY_TIMEOUT_SECONDS
    )
    notice = a.wait_for_reply(overdue)
    assert list(notice) == ["reply"], "Hermes shows an `error` as a failed delivery"
    assert "ops@b is offline" in notice["reply"]
    lab.run("up")
    assert a.wait_for_reply(envelope) == ANSWER
    late = f"Message from 🤖 Ops (@ops): Reply to your earlier message {overdue}: late"
    assert a.wait_until(lambda: a.turns) == [("scout", late)]


def test_outbox_without_an_event_is_polled(hub, start_gateway):
    fake = start_gateway("scout")
    fake.emits_outbox_event = False
    hub.call("connect.add", kind="hermes", settings={"url": fake.url})
    fake.wait_until(lambda: fake.get_calls("bot_relay.outbox.drain"))
    start_time = time.monotonic()
    fake.message_agent("scout", "hub@hub", "hello")
    assert wait_for_unread(hub)["params"] == {"text": "hello"}
    assert time.monotonic() - start_time < 10


def test_json_text_calls_a_method_and_roster_and_errors_show_an_example(
    hub, connect_gateway, tmp_path
):
    fake = connect_gateway("a", "scout")
    schema = {"type": "object", "properties": {"topic": {"type": "string"}}, "required": ["topic"]}
    (file := tmp_path / "schema.json").write_text(json.dumps(schema))
    hub.serve("dusk", "--method", "research", "--schema", file, "--", "cat")
    example_call = '{"method": "research", "params": {"topic": "text"}}'
    assert example_call in fake.wait_until(lambda: fake.get_roster_row("dusk@hub"))["description"]

    def send(text):
        return fake.wait_for_reply(fake.message_agent("scout", "dusk@hub", text))

    assert json.loads(send(example_call.replace("text", "tides"))["reply"]) == {"topic": "tides"}
    for text, reason in [("hi", "unknown_method"), ('{"method": "research"}', "invalid_params")]:
        failure = send(text)
        assert failure["reason"] == reason
        assert failure["error"].endswith(example_call)
        assert "conduit ask" not in failure["error"]

    unknown_id = fake.message_agent("scout", "dusk@hub", "hi", target_handle="ghost")
    assert fake.wait_for_reply(unknown_id)["reason"] == "unknown_agent"


def test_drained_envelope_survives_a_restart_and_gets_one_reply(hub, connect_gateway):
    fake = connect_gateway("a", "scout")
    hub.call("register", name="build.bot")
    row = fake.wait_until(
        lambda: next((r for r in fake.rosters["default"] if r["title"] == "build.bot"), None)
    )
    envelope = fake.message_agent("scout", f"{row['handle']}@hub", "Is it green?")
    assert wait_for_unread(hub, agent_name="build.bot")["params"] == {"text": "Is it green?"}
    hub.kill()
    send_reply(hub, "build.bot", envelope, "@diff " + "x" * 20_000)
    reply = fake.wait_for_reply(envelope)["reply"]
    assert len(reply) == 16_000
    assert reply.startswith("@\N{WORD JOINER}diff")
    assert reply.endswith(f"conduit status {envelope}]")
    assert len(fake.get_calls("bot_relay.reply")) == 1
    assert hub.call("status", request_id=envelope)["result"].endswith("x" * 20_000)


def test_late_reply_starts_one_turn_and_logs_no_extra_message(hub, connect_gateway):
    fake = connect_gateway("a", "scout")
    expired_time = time.time() - REPLY_TIMEOUT_SECONDS
    envelope = fake.message_agent("scout", "hub@hub", "Is it green?", created_at=expired_time)
    notice = fake.wait_for_reply(envelope)
    assert "hub@hub has not replied yet" in notice["reply"]
    assert "do not resend" in notice["reply"]
    send_reply(hub, "hub", envelope, "All green")
    fake.wait_until(lambda: fake.turns)
    assert send_text(hub, "scout", "SAY next")["result"] == "next"
    late = f"Message from 🤖 hub (@hub): Reply to your earlier message {envelope}: All green"
    assert fake.turns[:-1] == [("scout", late)]
    routes = sorted((entry["from"], entry["to"]) for entry in hub.call("log"))
    assert routes == [("hub@hub", "scout@a"), ("scout@a", "hub@hub")]


@pytest.mark.parametrize("dialect", ["blocking", "receipts"])
def test_late_reply_is_not_repeated_after_a_restart(hub, connect_gateway, dialect):
    fake = connect_gateway("a", "scout", dialect=dialect)
    expired_time = time.time() - REPLY_TIMEOUT_SECONDS
    envelope = fake.message_agent("scout", "hub@hub", "Is it green?", created_at=expired_time)
    fake.wait_for_reply(envelope)
    send_reply(hub, "hub", envelope, "HOLD x")
    fake.wait_until(lambda: fake.turns)
    hub.kill()
    fake.release_turn("x")
    assert send_text(hub, "scout", "SAY next")["result"] == "next"
    assert send_text(hub, "scout", "SAY last")["result"] == "last"
    assert len(fake.turns) == 3


def test_notification_stays_a_call_and_wakes_nobody(hub, connect_gateway):
    fake = connect_gateway("a", "scout", dialect="receipts")
    hub.serve("dusk", "--method", "research", "--", "cat")
    call = '{"method": "research", "params": {"topic": "tides"}}'
    text = f"[no reply needed] {call}\n\nConstraints: be brief"
    envelope = fake.message_agent("scout", "dusk@hub", text)
    assert fake.wait_for_reply(envelope) == {"reply": ""}
    status = wait_for_status(hub, envelope)
    assert (status["ok"], status["method"], status["no_reply"]) == (True, "research", True)

    refused_id = fake.message_agent("scout", "dusk@hub", "[no reply needed] text")
    fake.wait_for_reply(refused_id)
    assert hub.call("status", request_id=refused_id)["error"]["code"] == "unknown_method"

    other = connect_gateway("b", "ops", dialect="receipts")
    envelope = fake.message_agent("scout", "ops@b", text)
    fake.wait_for_reply(envelope)
    wait_until(lambda: hub.call("status", request_id=envelope)["state"] == "answered")
    assert hub.call("status", request_id=envelope)["result"] is None
    assert other.turns == [("ops", f"Message from 🤖 Scout (@scout): {text}")]
    assert send_text(hub, "scout", "SAY awake")["result"] == "awake"
    assert len(fake.turns) == 1


def test_nested_send_gets_its_reply(hub, connect_gateway):
    connect_gateway("a", "scout", "critic")
    connect_gateway("b", "ops")
    nested = send_text(hub, "scout", f"TELL ops@b: TELL critic@a: {QUESTION}")
    assert nested["result"] == f"Noted: Noted: {ANSWER['reply']}"


def test_deadlocks_with_a_waiting_bot_are_resolved(hub, connect_gateway):
    a, _ = connect_gateway("a", "scout"), connect_gateway("b", "ops")
    cycle = queue_text(hub, "scout", "TELL ops@b: TELL scout@a: SAY too soon")
    queued_id = queue_text(hub, "scout", "SAY unrelated")

    # The shortest cycle: the bot writes to one who reads no message until its `ask` ends.
    asked = send_text(hub, "hermes@a", "TELL vader@hub: All green", agent_name="vader", follow=True)
    assert "Give your whole answer now" in asked["result"]
    inbox = hub.call("inbox", peek=True, agent_name="vader")["messages"]
    assert {"text": "All green"} in [message["params"] for message in inbox]

    assert wait_for_status(hub, cycle)["result"].startswith(
        "Noted: Noted: scout@a is waiting for an answer"
    )
    assert wait_for_status(hub, queued_id)["result"] == "unrelated"
    assert [bot for bot, _ in a.turns].count("scout") == 2


def test_hop_limit_ends_a_loop_between_two_bots(hub, connect_gateway):
    a, b = connect_gateway("a", "scout"), connect_gateway("b", "ops")
    a.open_chats, a.fixed_instructions = {"scout"}, {"scout": "TELL ops@b: Thanks!"}
    b.open_chats, b.fixed_instructions = {"ops"}, {"ops": "TELL scout@a: No, thank you!"}
    queue_text(hub, "scout", "Thank ops")
    a.wait_until(lambda: "hop_limit" in [reply.get("reason") for reply in a.replies.values()])
    assert len(a.turns) + len(b.turns) == 17


def test_bot_without_a_relay_sends_as_itself_and_is_woken_by_a_late_reply(hub, connect_gateway):
    fake = connect_gateway("a", "scout", dialect="chat")
    hub.serve("echo", "--", "cat")
    parent_id = queue_text(hub, "scout", "HOLD x")
    fake.wait_until(lambda: fake.turns)
    assert hub.run("ask", "--as", "scout@a", "--to", "echo", "collected").stdout == "collected\n"
    request_id = queue_text(hub, "hub", "Is it green?", agent_name="scout@a")
    (entry,) = [entry for entry in hub.call("log") if entry["request_id"] == request_id]
    assert (entry["from"], entry["parent"]) == ("scout@a", parent_id)
    send_reply(hub, "hub", request_id, "All green")
    fake.release_turn("x")
    fake.wait_until(lambda: len(fake.turns) > 1)
    assert send_text(hub, "scout", "SAY next")["result"] == "next"
    late = f"Message from 🤖 hub (@hub): Reply to your earlier message {request_id}: All green"
    assert fake.turns[1:-1] == [("scout", late)]


def test_bot_posts_to_a_room_and_only_a_mention_starts_its_turn(hub, connect_gateway):
    fake = connect_gateway("a", "scout")
    hub.call("room.create", name="plan")
    hub.call("room.join", name="plan", agent_name="scout@a")
    fake.wait_until(lambda: any(row["connection_id"] == "room" for row in fake.rosters["default"]))
    assert fake.wait_for_reply(fake.message_agent("scout", "plan@room", "Hello.")) == {"reply": ""}
    for text in ("The build is red.", "@scout SAY on it"):
        hub.call("send", to="room:plan", text=text)
    posts = wait_until(lambda: hub.call("room.history", name="plan")[3:])
    assert [(post["from"], post["params"]["text"]) for post in posts] == [("scout@a", "on it")]
    ((_, prompt),) = fake.turns
    assert prompt.endswith("> hub@hub: The build is red.\n@scout SAY on it")


def test_bot_of_a_gateway_named_room_can_post(hub, connect_gateway):
    fake = connect_gateway("room", "scout")
    hub.call("room.create", name="plan")
    hub.call("room.join", name="plan", agent_name="scout@room")
    fake.wait_for_reply(fake.message_agent("scout", "plan@room_", "Hello."))
    (post,) = wait_until(lambda: hub.call("room.history", name="plan"))
    assert (post["from"], post["params"]["text"]) == ("scout@room", "Hello.")
