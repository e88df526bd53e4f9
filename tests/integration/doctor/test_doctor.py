import contextlib
import os
import signal
import sys
import time

import pytest

from conduit.bridges.broker_checks import list_layer_checks
from conduit.errors import ConduitError
from tests.support.brokers import broker
from tests.support.machines import advance_time
from tests.support.nodes import wait_until
from tests.support.socket_client import SocketHandler


def run_doctor(node, *args):
    """Return the checks by name, and the names of those that failed."""
    started_at = time.monotonic()
    report = node.json("doctor", *args, expect=None)
    assert time.monotonic() - started_at < 10  # Documented as 5 s; doubled for load.
    failed = [check for check in report["checks"] if not check["ok"]]
    assert report["ok"] == (not failed)
    for check in failed:
        assert check["detail"] and check["fix"] and "\n" not in check["detail"] + check["fix"]
    return {check["name"]: check for check in report["checks"]}, [check["name"] for check in failed]


@contextlib.contextmanager
def suspend_process(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_new_home_is_healthy_and_a_damaged_store_is_named(nodes):
    laptop = nodes("laptop")
    assert "FAIL" not in laptop.run("doctor").stdout
    assert "conduit invite" in laptop.run("doctor", "--to", "dusk", expect=1).stdout
    with suspend_process(laptop.pid):
        assert run_doctor(laptop)[1] == ["node"]
    laptop.down()
    (laptop.home / "store.db").write_bytes(b"not a database" * 100)
    checks, failed = run_doctor(laptop)
    assert failed == ["store"]
    assert "damaged" in checks["store"]["detail"]


def test_a_paired_agent_is_probed_without_running_it(pair, tmp_path):
    laptop, lab = pair
    lab.serve("dusk", "--", "touch", tmp_path / "ran")
    laptop.wait_for_agent("dusk@lab")
    checks, failed = run_doctor(laptop, "--to", "dusk")
    assert failed == []
    assert {"link listen", "clock", "route", "card", "probe"} <= set(checks)
    assert not (tmp_path / "ran").exists()

    with suspend_process(lab.pid):
        assert run_doctor(laptop, "--to", "dusk")[1] == ["probe"]

    lab.run("serve", "dusk", "--stop")
    laptop.wait_for_agent("dusk@lab", online=False)
    laptop.run("send", "--to", "dusk", "hi", "--timeout", 30)
    assert run_doctor(laptop, "--to", "dusk")[1] == ["mail", "card"]
    assert "handler of dusk@lab is not running" in run_doctor(lab)[0]["mail"]["detail"]

    laptop.down()
    lab.call("send", to="laptop", timeout=0)
    assert run_doctor(lab, "--to", "laptop")[1] == ["link direct", "mail", "mail", "route", "probe"]


def test_clock_skew_is_measured(nodes, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import time\nreal = time.time\ntime.time = lambda: real() + 600\n"
    )
    laptop, lab = nodes("laptop"), nodes("lab")
    node = lab.spawn(
        "-m", "conduit.node", program=sys.executable, env={"PYTHONPATH": str(tmp_path)}
    )
    wait_until(lambda: node.poll() is not None or (lab.home / "node.sock").exists())
    lab.join(laptop)
    checks, failed = run_doctor(laptop)
    assert failed == ["clock"]
    assert checks["clock"]["detail"] == "The clock of lab is 600 s ahead."


@pytest.mark.needs("mosquitto")
def test_each_layer_of_a_broker_link_is_checked(nodes, tmp_path):
    laptop = nodes("laptop")
    options = {"tls": True, "users": {"me": "pw"}, "max_packet_size": 9000}
    with broker(tmp_path, acl="user me\ntopic readwrite #\n", **options) as server:
        directory = server.log.parent
        laptop.call("invite", broker=server.url.replace("//", "//me:pw@"))
        checks, failed = run_doctor(laptop)
        assert failed == []
        assert checks["link broker: packet limit"]["detail"] == "9,000 bytes (MQTT 5)"

        with suspend_process(server.pid):
            assert run_doctor(laptop)[1] == ["link broker: connection"]
        (directory / "acl").write_text("user me\ntopic read #\n")
        os.kill(server.pid, signal.SIGHUP)
        wait_until(lambda: run_doctor(laptop)[1] == ["link broker: ACL"])

        server.kill()
        assert run_doctor(laptop)[1] == ["link broker: TCP"]
        (directory / "passwords").write_text("")
        server.start()
        assert run_doctor(laptop)[1] == ["link broker: login"]
        server.ca_file.write_text("")
        checks, failed = run_doctor(laptop)
        assert failed == ["link broker: TLS"]
        assert "link broker: login" not in checks


def test_a_name_that_does_not_resolve_stops_at_dns():
    checks = list_layer_checks("link", ConduitError("dns_failed", "No such name."), uses_tls=True)
    assert [(check.name, check.ok) for check in checks] == [("link: DNS", False)]


def test_open_mode_with_no_broker_is_a_failed_check(nodes):
    checks, failed = run_doctor(nodes("laptop"), "--open", "--to", "dusk")
    assert failed == ["open mode"]
    assert "Connection refused" in checks["open mode"]["detail"]


def get_failed_details(node):
    checks = node.call("doctor")["checks"]
    return [check["detail"] for check in checks if check["name"] == "mail" and not check["ok"]]


def test_requests_on_a_dead_node_are_diagnosed(pair):
    laptop, lab = pair
    laptop.call("send", to="lab", request_id="read")
    lab.agent().inbox()
    assert laptop.call("wait", request_id="read", until="read")["ok"]
    laptop.call("send", to="lab", request_id="delivered")
    lab.down()
    laptop.wait_for_agent("lab@lab", online=False)
    for state in ("delivered", "read"):
        status = laptop.call("status", request_id=state)
        assert status["state"] == state
        assert "lab" in status["reason"] and "offline" in status["reason"]
    assert status["reason"] in laptop.run("status", "read").stdout
    [detail] = get_failed_details(laptop)
    assert "2 messages" in detail and "offline" in detail


def test_requests_behind_a_hung_handler_are_diagnosed(clocks, pair):
    laptop, lab = pair
    with SocketHandler(lab, "hung") as handler:
        laptop.wait_for_agent("hung@lab")
        lab.call("send", to="hung", request_id="running")
        running = handler.read_request()
        for node in pair:
            node.call("send", to="hung", request_id=f"from-{node.name}")
            advance_time(node, 120)

        def get_reason(node):
            return node.call("status", request_id=f"from-{node.name}").get("reason") or ""

        for node in pair:
            # After the clock's step, the peer counts as offline until its next frame.
            wait_until(lambda node=node: "handler" in get_reason(node))
            wait_until(lambda node=node: "handler" in " ".join(get_failed_details(node)))
        handler.reply(running)
        handler.answer_requests(2)
    for node in pair:
        assert node.call("wait", request_id=f"from-{node.name}").get("reason") is None
        assert get_failed_details(node) == []
