"""A message is checked against the recipient's card before it is sent, and again on arrival."""

import json
import shlex

SCHEMA = {
    "type": "object",
    "properties": {"topic": {"type": "string"}, "depth": {"type": "integer", "minimum": 2}},
    "required": ["topic", "depth"],
}
RESEARCH = ("--method", "research", "--schema", json.dumps(SCHEMA), "--", "cat")


def test_a_refusal_suggests_a_valid_command_and_stores_nothing(pair):
    laptop, lab = pair
    lab.serve("dusk", *RESEARCH)
    laptop.wait_for_agent("dusk@lab")
    example = laptop.json("agents", "dusk")["methods"]["research"]["example"]
    assert json.loads(laptop.run(*shlex.split(example)[1:]).stdout) == {"topic": "text", "depth": 2}
    lab.down()

    to = ("--as", "newcomer", "--to")
    for args, code, hint in [
        (("dusck", "hi"), "unknown_agent", "dusk@lab"),
        (("dusk@laptop", "hi"), "unknown_agent", "dusk@lab"),
        (("dusk", "--method", "reserch"), "unknown_method", example),
        (("dusk", "plain text"), "unknown_method", example),
        (
            ("dusk", "--method", "research", "--params", '{"topic": 1, "depth": 2}'),
            "invalid_params",
            "topic",
        ),
        (("du/sk", "hi"), "invalid_name", "du-sk"),
    ]:
        refusal = laptop.run_expecting_error("send", *to, *args)
        assert refusal["code"] == code and hint in refusal["message"], refusal
    assert len(laptop.call("log")) == 1
    assert "newcomer" not in [card["name"] for card in laptop.call("agents")]


def test_an_unpaired_node_suggests_invite_for_an_unknown_agent(nodes):
    assert (
        "conduit invite"
        in nodes("solo").run_expecting_error("send", "--to", "dusk", "hi")["message"]
    )


def test_a_bare_name_prefers_a_registered_agent_to_an_implicit_one(pair):
    laptop, lab = pair
    laptop.run("inbox", "--as", "ops")
    lab.call("register", name="ops")
    laptop.wait_for_agent("ops@lab")
    assert laptop.json("send", "--to", "ops", "hi")["to"] == "ops@lab"
    laptop.call("register", name="ops")
    refusal = laptop.run_expecting_error("send", "--to", "ops", "hi")
    assert refusal["code"] == "ambiguous_agent" and "ops@lab, ops@laptop" in refusal["message"]


def test_the_recipient_validates_against_its_current_card(pair):
    laptop, lab = pair
    for name in ("changed", "guarded"):
        lab.call("register", name=name)
        laptop.wait_for_agent(f"{name}@lab")
    lab.down()
    send = {"until": "queued", "pinned": True}
    for request_id, to in (("a", "changed"), ("b", "guarded"), ("c", "lab")):
        laptop.call("send", to=to, request_id=request_id, **send)
    laptop.down()
    lab.serve("changed", *RESEARCH)
    lab.serve("guarded", "--allow", "Boss@laptop", "--", "cat")
    assert laptop.json("wait", "a", expect=1)["error"]["code"] == "unknown_method"
    assert laptop.json("wait", "b", expect=1)["error"]["code"] == "not_allowed"
    laptop.run("wait", "c", "--until", "delivered")
    assert laptop.run_expecting_error("ask", "--to", "guarded", "hi")["code"] == "not_allowed"
    assert laptop.json("ask", "--to", "guarded", "hi", "--as", "boss")["result"] == "hi"


def test_serve_refuses_an_invalid_schema(nodes):
    solo = nodes("solo")
    for schema in ('{"type": "strin"}', '{"$ref": "http://127.0.0.1:1/schema"}'):
        for mode in ((), ("--detach",)):
            refusal = solo.run_expecting_error(
                "serve", "x", *mode, "--method", "m", "--schema", schema, "--", "cat"
            )
            assert refusal["code"] == "invalid_schema"
    assert [card["name"] for card in solo.call("agents")] == ["solo"]
