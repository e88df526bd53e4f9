"""`conduit connect --a2a`, against the SDK's server."""

import contextlib
import sys
import time
import uuid
from pathlib import Path

import pytest
from google.protobuf.json_format import MessageToDict, ParseDict
from msgspec import Raw
from starlette.responses import JSONResponse, RedirectResponse, Response

from conduit import ConduitError
from conduit.api.requests import SendCall
from conduit.client.node_client import NodeClient
from conduit.frontends.cli.main import run
from conduit.home import Home
from tests.support.a2a import FrontEndProcess, OutsideAgent
from tests.support.nodes import TIMEOUT_SECONDS, Nodes, wait_until


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("team")) as nodes:
        laptop, lab = nodes("laptop"), nodes("lab")
        lab.join(laptop)
        yield laptop, lab


@pytest.fixture
def start_outside_agent():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            contextlib.closing(OutsideAgent(*args, **options))
        ).start()


@pytest.fixture
def vader(team):
    return team[0].agent("vader")


@pytest.fixture
def connect_agent(team, start_outside_agent):
    """An outside agent that the lab connects to, and its name."""
    laptop, lab = team
    name = f"sky-{uuid.uuid4().hex[:8]}"

    def connect(*args, configure=lambda agent: None, path="", settings=None, **options):
        configure(outside_agent := start_outside_agent(*args, **options))
        settings = {"url": outside_agent.url + path} | (settings or {})
        lab.call("connect.add", kind="a2a", name=name, settings=settings)
        laptop.wait_for_agent(f"{name}@{name}")
        return outside_agent, name

    yield connect
    with contextlib.suppress(ConduitError):
        lab.call("connect.remove", name=name)


def wait_for_outcome(agent, status):
    status = agent.wait(status.request_id, timeout=TIMEOUT_SECONDS)
    return status.state, status.error.code if status.error else status.result


@pytest.mark.parametrize(("binding", "streaming"), [("JSONRPC", True), ("HTTP+JSON", False)])
def test_skills_become_methods(connect_agent, vader, tmp_path, binding, streaming):
    outside_agent, sky = connect_agent(binding, streaming=streaming)
    card = vader.card(sky)
    assert (card.description, card.capabilities) == ("Knows the sky.", ["sky"])
    assert card.methods["forecast"].description == "Tells the weather."
    assert vader.ask(sky, "hello") == "hello"
    assert vader.ask(sky, "direct word") == "DIRECT WORD"
    assert vader.ask(sky, "chunks") == "sunny"
    params = {"text": "Oslo", "days": 3, "urls": [{"url": "https://example.invalid/map"}]}
    assert repr(sorted(vader.ask(sky, "forecast", params).items())) == repr(sorted(params.items()))
    assert outside_agent.received[-1].metadata["method"] == "forecast"
    assert outside_agent.texts[-1] == "Oslo"
    (tmp_path / "a.bin").write_bytes(b"\0\xff")
    [file] = vader.send(sky, "file", attach=[tmp_path / "a.bin"], until="answered").attachments
    assert (file.name, Path(file.path).read_bytes()) == ("a.bin", b"\0\xff")
    over_rpc = binding == "JSONRPC"
    for text, code, expected_text in [
        ("fail", "handler_failed", "No sky today"),
        ("reject", "not_allowed", "No sky today"),
        # Over HTTP+JSON the SDK turns an exception into a bare 500, which a proxy could also send.
        ("crash", "handler_failed", "coffee") if over_rpc else ("crash", "interrupted", "500"),
    ]:
        with pytest.raises(ConduitError, match=expected_text) as raised:
            vader.ask(sky, text)
        assert raised.value.code == code


@pytest.mark.parametrize("streaming", [True, False])
def test_questions_are_relayed_on_same_task(connect_agent, vader, team, streaming):
    outside_agent, sky = connect_agent(streaming=streaming)
    status = vader.send(sky, "ask", until="answered")
    for answer in ("ask once more", "Oslo"):
        assert (status.state, status.error.code) == ("read", "input_required")
        assert status.question.text == "Which city?"
        vader.reply(status.question.request_id, answer)
        status = vader.wait(status.request_id, timeout=TIMEOUT_SECONDS)
    assert status.result == "Oslo"
    assert team[0].agent("eve").ask(sky, "mine", reply_to=status.request_id) == "mine"
    assert vader.ask(sky, "and Rome", reply_to=status.request_id) == "and Rome"
    first, second, third, foreign, later = outside_agent.received
    assert first.task_id == second.task_id == third.task_id != later.task_id
    assert first.context_id == later.context_id != foreign.context_id
    assert list(later.reference_task_ids) == [first.task_id]

    cancelled, declined = (vader.send(sky, "ask", until="answered") for _ in range(2))
    assert vader.cancel(cancelled.request_id, timeout=TIMEOUT_SECONDS).ok
    vader.reply(declined.question.request_id, error="No.")
    assert wait_for_outcome(vader, declined) == ("failed", "handler_failed")


def test_question_that_cannot_be_relayed_is_an_input_required_answer(connect_agent, vader):
    outside_agent, sky = connect_agent()
    answer = vader.ask(sky, "choose")
    assert answer["input_required"]["text"] == "Which?"
    assert vader.ask(sky, "Oslo", reply_to=answer["reply_to"]) == "Oslo"
    first, second = outside_agent.received
    assert first.task_id == second.task_id


@pytest.mark.parametrize("streaming", [True, False])
async def test_artifact_chunks_become_streamed_output(connect_agent, team, streaming):
    outside_agent, sky = connect_agent(streaming=streaming)
    chunks = []

    def follow(name, event):
        if name == "output":
            chunks.append(event["text"])
            outside_agent.release.set()

    async with NodeClient(Home(team[0].home)) as client:
        request = SendCall(to=sky, text="chunks slowly", until="answered", stream=True)
        status = await client.call(request, follow=follow)
    assert (chunks, status.result) == (["sun", "ny"], "sunny")


@pytest.mark.parametrize("behind_proxy", [False, True])
def test_messages_wait_in_order_during_outage(connect_agent, vader, team, behind_proxy):
    outside_agent, sky = connect_agent()
    if behind_proxy:
        outside_agent.forced_status = 503
    else:
        outside_agent.stop()
    sent = [vader.send(sky, f"direct {n}", until="accepted") for n in range(4)]
    team[0].wait_for_agent(f"{sky}@{sky}", online=False)
    blocking_error = wait_until(lambda: vader.status(sent[0].request_id).error)
    assert outside_agent.url in blocking_error.message
    assert vader.cancel(sent[1].request_id, timeout=TIMEOUT_SECONDS).ok
    outside_agent.forced_status = None
    if not behind_proxy:
        outside_agent.start()
    assert wait_for_outcome(vader, sent[3]) == ("answered", "DIRECT 3")
    assert outside_agent.texts == ["direct 0", "direct 2", "direct 3"]


def test_states_track_task_and_cancel_is_forwarded(connect_agent, vader, team):
    _, sky = connect_agent()
    idle = vader.send(sky, "idle", timeout=TIMEOUT_SECONDS)
    slow = vader.send(sky, "slow", until="read", timeout=TIMEOUT_SECONDS)
    assert (vader.status(idle.request_id).state, slow.state) == ("delivered", "read")
    assert vader.cancel(slow.request_id, timeout=TIMEOUT_SECONDS).ok
    team[1].call("connect.remove", name=sky)
    assert wait_for_outcome(vader, idle) == ("failed", "interrupted")


async def test_progress_reaches_waiting_sender(connect_agent, team):
    outside_agent, sky = connect_agent()
    progress_texts = []

    def follow(kind, event):
        if kind == "progress":
            progress_texts.append(event["text"])
            outside_agent.release.set()

    async with NodeClient(Home(team[0].home)) as client:
        request = SendCall(
            to=sky, params=Raw(b'{"text":"slow"}'), until="answered", timeout=TIMEOUT_SECONDS
        )
        status = await client.call(request, follow=follow)
    assert (progress_texts[0], status.result) == ("Looking up.", "slow")


def test_unknown_outcome_is_reported_and_not_retried(connect_agent, vader):
    outside_agent, sky = connect_agent()
    asking = vader.send(sky, "ask", until="answered")
    known = vader.send(sky, "slow", until="read", timeout=TIMEOUT_SECONDS)
    unknown = vader.send(sky, "mute", until="queued")
    wait_until(lambda: len(outside_agent.received) == 3)
    outside_agent.stop()
    assert wait_for_outcome(vader, unknown) == ("failed", "interrupted")
    outside_agent.clear_tasks()
    outside_agent.start()
    assert wait_for_outcome(vader, known) == ("failed", "interrupted")
    vader.reply(asking.question.request_id, "Oslo")
    assert wait_for_outcome(vader, asking) == ("failed", "unknown_task")
    assert vader.ask(sky, "again", reply_to=asking.request_id) == "again"
    assert outside_agent.texts == ["ask", "slow", "mute", "again"]


def test_refused_reconnection_does_not_interrupt_a_running_call(connect_agent, vader, team):
    outside_agent, sky = connect_agent()
    pending = vader.send(sky, "mute", until="queued")
    wait_until(lambda: outside_agent.received)
    with pytest.raises(ConduitError, match="Cannot connect"):
        team[1].call("connect.add", kind="a2a", name=sky, settings={"url": "http://127.0.0.1:1"})
    assert team[0].agent("luke").ask(sky, "hello") == "hello"
    assert vader.status(pending.request_id).error is None


def test_restarted_node_resumes_tasks(nodes, start_outside_agent, tmp_path):
    lab, outside_agent = nodes("lab"), start_outside_agent(token="sesame")
    connect = "connect", "--a2a", outside_agent.url, "--name", "sky"
    assert "--token-file" in lab.run_expecting_error(*connect)["message"]
    (tmp_path / "token").write_text("sesame\n")
    assert (
        "conduit ask --to sky@sky" in lab.run(*connect, "--token-file", tmp_path / "token").stdout
    )
    agent = lab.agent()
    asking = agent.send("sky", "ask", until="answered")
    started = [agent.send("sky", text, timeout=TIMEOUT_SECONDS) for text in ("slow", "idle")]
    unknown, waiting = (agent.send("sky", text, until="queued") for text in ("mute", "last"))
    wait_until(lambda: len(outside_agent.received) == 4)
    lab.kill()
    outside_agent.release.set()
    assert [wait_for_outcome(agent, status) for status in (*started, unknown, waiting)] == [
        ("answered", "slow"),
        ("answered", "idle"),
        ("failed", "interrupted"),
        ("answered", "last"),
    ]
    agent.reply(asking.question.request_id, "Oslo")
    assert wait_for_outcome(agent, asking) == ("answered", "Oslo")
    assert outside_agent.texts == ["ask", "slow", "idle", "mute", "last", "Oslo"]
    assert "sesame" not in lab.log + lab.run("status", "--json").stdout


def test_answer_corrects_unconfirmed_cancel(connect_agent, team):
    outside_agent, sky = connect_agent()
    agent = team[1].agent("local")
    id = agent.send(sky, "mute", until="queued").request_id
    wait_until(lambda: outside_agent.received)
    assert agent.cancel(id, timeout=0).error.code == "unconfirmed"
    assert team[1].agent("other").ask(sky, "not blocking_error up") == "not blocking_error up"
    outside_agent.release.set()
    assert wait_until(lambda: agent.status(id).result) == "MUTE"


def test_only_configured_host_is_called(connect_agent, start_outside_agent, vader, team):
    _, sky = connect_agent(advertised_url="http://localhost:1/")
    assert vader.ask(sky, "through a tunnel") == "through a tunnel"
    foreign_agent = start_outside_agent(advertised_url="https://example.invalid/")
    closed = start_outside_agent()
    closed.stop()
    for url, code in [
        (foreign_agent.url, "not_allowed"),
        (f"{foreign_agent.url}/nothing/here", "agent_unreachable"),
        (closed.url, "tcp_failed"),
        (foreign_agent.url.replace("http", "https"), "tls_failed"),
        ("ftp://127.0.0.1", "invalid_url"),
        ("http://me:sesame@127.0.0.1:1", "invalid_url"),
    ]:
        with pytest.raises(ConduitError) as raised:
            team[1].call("connect.add", kind="a2a", name="bad", settings={"url": url})
        assert raised.value.code == code and "sesame" not in raised.value.message
    assert "bad" not in [link["name"] for link in team[1].call("node")["links"]]


def test_missing_extra_names_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "a2a", None)
    for argv in (["a2a"], ["connect", "--a2a", "http://127.0.0.1:1"]):
        assert run(argv) == 2
        assert "pip install '.[a2a]'" in capsys.readouterr().err


def test_bridge_calls_front_end(team, vader):
    laptop, lab = team
    laptop.serve("echo", "--method", "echo", "--", "cat")
    front_end = FrontEndProcess(laptop, "echo")

    def connect(token):
        lab.call(
            "connect.add", kind="a2a", name="far", settings={"url": front_end.url, "token": token}
        )

    with pytest.raises(ConduitError, match="HTTP 401"):
        connect("wrong")
    connect(front_end.token)
    laptop.wait_for_agent("far@far")
    assert vader.ask("far", "echo", {"id": 2**63 - 1, "n": 3}) == {"id": 2**63 - 1, "n": 3}
    traceparent = f"00-{'a' * 32}-{'b' * 16}-01"
    traced_front_end = FrontEndProcess(laptop, "vader", "--no-token")
    lab.call("connect.add", kind="a2a", name="traced", settings={"url": traced_front_end.url})
    request_id = lab.call("send", to="traced", text="hi", traceparent=traceparent)["request_id"]
    requests = wait_until(lambda: [m for m in vader.inbox() if m.kind == "request"])
    assert [message.traceparent for message in requests] == [traceparent]
    fields = {"request_id": requests[0].request_id, "text": "Which?", "choices": ["a", "b"]}
    laptop.call("request_input", agent_name="vader", timeout=0, **fields)
    question = lab.call("wait", request_id=request_id, timeout=TIMEOUT_SECONDS)["question"]
    assert (question["text"], question["choices"]) == ("Which?", ["a", "b"])
    traced_front_end.stop()
    front_end.stop()


@pytest.mark.parametrize(
    ("scheme", "header", "expected"),
    [
        ({"apiKeySecurityScheme": {"location": "header", "name": "X-Key"}}, "x-key", "a:b"),
        ({"apiKeySecurityScheme": {"location": "cookie", "name": "key"}}, "cookie", "key=a:b"),
        ({"httpAuthSecurityScheme": {"scheme": "Basic"}}, "authorization", "Basic YTpi"),
        ({"oauth2SecurityScheme": {}}, "authorization", "Bearer a:b"),
    ],
)
def test_token_follows_security_scheme(connect_agent, vader, scheme, header, expected):
    def declare_scheme(agent):
        requirements = [{"schemes": {"tls": {}}}, {"schemes": {"main": {}}}]
        schemes = {"tls": {"mtlsSecurityScheme": {}}, "main": scheme}
        ParseDict({"securitySchemes": schemes, "securityRequirements": requirements}, agent.card)

    outside_agent, sky = connect_agent(configure=declare_scheme, settings={"token": "a:b"})
    assert vader.ask(sky, "direct") == "DIRECT"
    assert outside_agent.http_requests[-1].headers[header] == expected


@pytest.mark.parametrize(
    ("card_path", "given_path"),
    [("/.well-known/agent.json", ""), ("/cards/sky.json",) * 2, ("/card",) * 2],
)
def test_card_is_found_at_other_locations(connect_agent, vader, card_path, given_path):
    def move_card(agent):
        def intercept(request):
            if request.headers.get("x-key") != "sesame":
                return Response(status_code=401)
            if request.url.path == card_path:
                return JSONResponse(MessageToDict(agent.card))
            return Response(status_code=404) if request.method == "GET" else None

        agent.intercept = intercept

    settings = {"token": "sesame", "token_header": "X-Key"}
    _, sky = connect_agent(configure=move_card, path=given_path, settings=settings)
    assert vader.ask(sky, "direct") == "DIRECT"


def test_only_same_origin_redirects_are_followed(connect_agent, start_outside_agent, vader):
    outside_agent, sky = connect_agent(advertised_url="/old")
    other_agent, location = start_outside_agent(), "/"
    outside_agent.intercept = lambda request: (
        request.url.path == "/old" and RedirectResponse(location)
    )
    assert vader.ask(sky, "direct") == "DIRECT"
    location = other_agent.url
    request_id = vader.send(sky, "direct", until="queued").request_id
    error = wait_until(lambda: vader.status(request_id).error)
    assert error.code == "not_allowed" and other_agent.url in error.message
    assert other_agent.http_requests == []


def test_retry_after_delays_every_call(connect_agent, vader):
    outside_agent, sky = connect_agent()
    call_times = []

    def limit_first_post(request):
        if call_times or request.method == "POST":
            call_times.append(time.monotonic())
        return len(call_times) == 1 and Response(status_code=429, headers={"Retry-After": "1"})

    outside_agent.intercept = limit_first_post
    assert vader.ask(sky, "direct") == "DIRECT"
    assert call_times[1] - call_times[0] >= 1
    assert outside_agent.texts == ["direct"]
