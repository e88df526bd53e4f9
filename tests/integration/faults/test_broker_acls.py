"""The access rules in docs/brokers.md, read from that page."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.support.brokers import broker

_PAGE = Path(__file__).parents[3] / "docs/brokers.md"


def read_documented_acl(heading):
    return re.search(rf"### {heading}\n.*?```\n(.*?)```", _PAGE.read_text(), re.S)[1]


def build_login_url(server, user):
    return server.url.replace("//", f"//{user}:secret@")


@pytest.mark.needs("mosquitto")
def test_the_acl_for_one_team_login_permits_delivery(nodes, tmp_path):
    laptop, lab = nodes("laptop"), nodes("lab")
    acl = read_documented_acl("One login for the team")
    with broker(tmp_path, users={"team": "secret"}, acl=acl, tls=True) as server:
        lab.join_via_broker(laptop, build_login_url(server, "team"))
        assert lab.call("send", to="laptop", params="x" * 500_000)["ok"]


@pytest.mark.needs("mosquitto_sub")
def test_a_login_for_each_node_reads_only_its_own_topic(nodes, tmp_path):
    laptop, lab = nodes("laptop"), nodes("lab")
    first, second = (node.call("node")["fingerprint"] for node in (laptop, lab))
    users = dict.fromkeys([first, second, "other"], "secret")
    with broker(tmp_path, users=users, acl=read_documented_acl("A login for each node")) as server:
        laptop.disable_direct_paths()
        code = laptop.call("invite", broker=build_login_url(server, first))["code"]
        assert (
            lab.run_expecting_error("join", code, "--broker", build_login_url(server, "nobody"))[
                "code"
            ]
            == "broker_refused"
        )
        lab.run("join", code, "--broker", build_login_url(server, second))

        account = ["-h", "127.0.0.1", "-p", str(server.port), "-u", "other", "-P", "secret"]
        publication = ["-t", "conduit/1/other", "-m", "marker"]
        subprocess.run(["mosquitto_pub", *account, *publication, "-r", "-q", "1"], check=True)
        subscription = ["-t", "#", "-F", "%t", "-C", "2", "-W", "60"]
        subscriber = lab.spawn(*account, *subscription, program="mosquitto_sub")
        assert subscriber.stdout.readline() == "conduit/1/other\n"
        assert lab.call("send", to="laptop")["ok"]
        assert laptop.call("send", to="lab")["ok"]
        subprocess.run(["mosquitto_pub", *account, *publication], check=True)
        assert subscriber.stdout.read() == "conduit/1/other\n"


def test_a_node_can_use_another_address_for_the_broker(nodes, tmp_path):
    laptop, lab = nodes("laptop"), nodes("lab")
    with broker(tmp_path) as server:
        laptop.disable_direct_paths()
        code = laptop.call("invite", broker=server.url)["code"]
        lab.call("join", code=code, broker=server.url.replace("127.0.0.1", "localhost"))
        assert lab.call("send", to="laptop")["ok"]
        assert laptop.call("send", to="lab")["ok"]
