"""Metrics and traces."""

import json
import sys
from urllib.request import ProxyHandler, build_opener

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.nodes import TIMEOUT_SECONDS, wait_until
from tests.support.text_messages import queue_text, send_text

TRACEPARENT = f"00-{'a' * 32}-{'b' * 16}-01"
TRACED_PROGRAM = """
import sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from conduit import Agent, ConduitError

name, path = sys.argv[1:]
exporter = ConsoleSpanExporter(out=open(path, "a"), formatter=lambda s: s.to_json(None) + "\\n")
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(SimpleSpanProcessor(exporter))
agent = Agent(name)

def fail(message):
    raise ValueError(message.text)

if name == "caller":
    with trace.get_tracer("test").start_as_current_span("root"):
        try:
            agent.ask("front@lab", "private text")
        except ConduitError as error:
            print(error.code)
else:
    agent.handle(fail if name == "back" else lambda message: agent.ask("shell", message.text))
    agent.serve()
"""


def parse_samples(text):
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_metrics_report_load_and_outcomes_with_bounded_labels(pair):
    laptop, lab = pair
    lab.serve("echo", "--concurrency", "3", "--", "cat")
    lab.serve("slow", "--", "sleep", "60")
    laptop.wait_for_agent("slow@lab")
    for _ in range(2):
        send_text(laptop, "echo", "private text")
    send_text(laptop, "slow", "private text", until="read")
    send_text(laptop, "slow", "private text", until="delivered")
    request_id = queue_text(lab, "lab", "private text")
    lab.call("reply", request_id=request_id, error={"code": "private text", "message": "x"})
    with lab.agent() as agent:
        assert agent.metrics().agents["slow"].running == 1
    for index in range(110):
        lab.call("register", name=f"worker-{index}")
    queue_text(lab, "worker-99", "x")

    text = lab.run("metrics").stdout
    samples = parse_samples(text)
    expected = {
        ("conduit_up",): 1,
        ("conduit_queue_depth", "slow"): 1,
        ("conduit_queue_depth", "worker-99"): 1,
        ("conduit_handlers_running", "slow"): 1,
        ("conduit_handler_slots", "echo"): 3,
        ("conduit_unread_answers", "lab"): 1,
        ("conduit_outcomes_total", "", "received", "answered"): 2,
        ("conduit_outcomes_total", "other", "sent", "failed"): 1,
        ("conduit_message_duration_seconds_count", "received"): 3,
        ("conduit_handler_duration_seconds_bucket", "60.0"): 2,
        ("conduit_link_up", "direct", "direct"): 1,
        ("conduit_peers", "online"): 1,
    }
    assert {key: samples.get(key) for key in expected} == expected
    assert 0 < samples["conduit_queue_oldest_age_seconds", "slow"] < 2 * TIMEOUT_SECONDS
    assert samples["conduit_disk_used_bytes", "store"] > 0
    assert sum(key[0] == "conduit_queue_depth" for key in samples) == 100
    assert "private" not in text

    server = laptop.spawn("metrics", "--port", "0")
    url = server.stdout.readline().strip()
    (listener,) = psutil.Process(server.pid).net_connections()
    assert url == f"http://127.0.0.1:{listener.laddr.port}/metrics"

    def scrape():
        with build_opener(ProxyHandler({})).open(url) as response:
            return parse_samples(response.read().decode())

    assert scrape()["conduit_outcomes_total", "", "sent", "answered"] == 2
    laptop.down()
    assert scrape() == {("conduit_up",): 0}


def test_commands_receive_and_pass_on_traceparent(nodes):
    lab = nodes("lab")
    command = ("--", "sh", "-c", 'echo "${TRACEPARENT-unset}"')
    lab.spawn("serve", "printer", *command, env={"TRACEPARENT": TRACEPARENT.replace("a", "c")})
    lab.wait_for_agent("printer@lab")
    for value, expected in ((TRACEPARENT, TRACEPARENT), ("", "unset"), ("00-invalid", "unset")):
        output = lab.run("ask", "--to", "printer", "x", env={"TRACEPARENT": value}).stdout
        assert output == f"{expected}\n"
    script = "import sys, conduit\nprint(conduit.Agent().ask('printer', 'x'))\n"
    script += "print([m for m in sys.modules if m.startswith(('opentelemetry', 'prometheus'))])"
    process = lab.spawn("-c", script, program=sys.executable, env={"TRACEPARENT": TRACEPARENT})
    assert process.communicate() == (f"{TRACEPARENT}\n[]\n", "")


def test_one_trace_crosses_three_nodes(pair, nodes, tmp_path):
    laptop, lab = pair
    desk, path = nodes("desk"), tmp_path / "spans.jsonl"
    desk.join(laptop)
    lab.spawn("-c", TRACED_PROGRAM, "front", path, program=sys.executable)
    desk.spawn("-c", TRACED_PROGRAM, "back", path, program=sys.executable)
    lab.serve("shell", "--", "conduit", "ask", "--to", "back@desk", "-")
    laptop.wait_for_agent("front@lab")
    lab.wait_for_agent("back@desk")
    caller = laptop.spawn("-c", TRACED_PROGRAM, "caller", path, program=sys.executable)
    assert caller.communicate() == ("handler_failed\n", "")

    wait_until(lambda: path.read_text().count("\n") == 5)
    spans = {span["name"]: span for span in map(json.loads, path.read_text().splitlines())}
    names = ["root", "send front@lab", "process front@lab", "send shell", "process back@desk"]
    chain = [spans[name] for name in names]
    assert len({span["context"]["trace_id"] for span in chain}) == 1
    assert [s["parent_id"] for s in chain[1:]] == [s["context"]["span_id"] for s in chain[:-1]]
    assert [span["kind"] for span in chain[1:]] == ["SpanKind.PRODUCER", "SpanKind.CONSUMER"] * 2
    attributes = [span["attributes"] for span in chain[1:]]
    assert [a["messaging.operation.type"] for a in attributes] == ["send", "process"] * 2
    assert {(a["messaging.system"], a["error.type"]) for a in attributes} == {
        ("conduit", "handler_failed")
    }
    assert attributes[0]["messaging.message.id"] == attributes[1]["messaging.message.id"]
    assert "private text" not in path.read_text()
