"""Writes the store of a node that was killed while it had work with two Hermes gateways.

Usage: python -m tests.integration.upgrade.make_hermes_fixture CONDUIT, as for `make_fixture`.
"""

import json
import os
import signal
import sqlite3
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from conduit.bridges.hermes.outbox import REPLY_TIMEOUT_SECONDS
from tests.integration.upgrade.make_fixture import ReleasedNode
from tests.support.fake_gateway import FakeGateway
from tests.support.nodes import has_exited, wait_until

FIXTURE_DIRECTORY = Path(__file__).with_name("protocol-1-hermes")
TOKEN = "fixture-token"


def store_work(hub, relay):
    """Return the id of an envelope whose reply timeout ends a few seconds later."""
    hub.send("ops@chat", "answered", "answered", params={"text": "SAY first"})
    hub.send("scout@relay", "running", "read", params={"text": "HOLD x"})
    hub.send("scout@relay", "waiting", "queued", params={"text": "SAY second"})
    relay.wait_until(lambda: relay.turns)
    created_at = time.time() - REPLY_TIMEOUT_SECONDS + 5
    envelope_id = relay.message_agent("default", "hub@hub", "Is it green?", created_at=created_at)
    wait_until(lambda: envelope_id in [entry["request_id"] for entry in hub.call("log")])
    return envelope_id


def main():
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        relay = stack.enter_context(FakeGateway("scout"))
        chat = stack.enter_context(FakeGateway("ops", dialect="chat"))
        hub = ReleasedNode("hub", directory, sys.argv[1])
        stack.callback(hub.destroy)
        (token_path := directory / "token").write_text(TOKEN)
        for name, gateway in (("relay", relay), ("chat", chat)):
            gateway.token = TOKEN
            hub.run("connect", "--hermes", gateway.url, "--name", name, "--token-file", token_path)
        envelope_id = store_work(hub, relay)
        os.kill(pid := hub.pid, signal.SIGKILL)
        wait_until(lambda: has_exited(pid))
        assert not relay.replies

        FIXTURE_DIRECTORY.mkdir(exist_ok=True)
        (store_path := FIXTURE_DIRECTORY / "store.db").unlink(missing_ok=True)
        with closing(sqlite3.connect(hub.home / "store.db")) as database:
            database.execute("VACUUM INTO ?", (str(store_path),))
        manifest = {
            "urls": {"relay": relay.url, "chat": chat.url},
            "envelope_id": envelope_id,
            "chat_id": chat.get_calls("prompt.submit")[0]["session_id"],
        }
    (FIXTURE_DIRECTORY / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


if __name__ == "__main__":
    main()
