"""Hermes connections that the protocol 1 release stored continue their work."""

import json
import shutil
import sqlite3
from contextlib import closing

from tests.integration.upgrade.make_hermes_fixture import FIXTURE_DIRECTORY, TOKEN
from tests.support.fake_gateway import FakeGateway
from tests.support.text_messages import send_text, wait_for_status

MANIFEST = json.loads((FIXTURE_DIRECTORY / "manifest.json").read_text())


def restore_store(node, gateways):
    """Copy the fixture's store, and point each connection at the gateway of its name."""
    node.home.mkdir()
    shutil.copy(FIXTURE_DIRECTORY / "store.db", node.home)
    with closing(sqlite3.connect(node.home / "store.db")) as database, database:
        for name, gateway in gateways.items():
            gateway.token = TOKEN
            database.execute(
                "UPDATE records SET value = CAST(replace(value, ?, ?) AS BLOB) "
                "WHERE kind = 'connection' AND key = ?",
                (MANIFEST["urls"][name], gateway.url, name),
            )


def test_turns_chats_and_pending_replies_survive_the_upgrade(nodes):
    hub, envelope_id = nodes("hub"), MANIFEST["envelope_id"]
    with FakeGateway("scout") as relay, FakeGateway("ops", dialect="chat") as chat:
        chat.add_stored_chat(MANIFEST["chat_id"])
        restore_store(hub, {"relay": relay, "chat": chat})
        assert wait_for_status(hub, "running")["error"]["code"] == "interrupted"
        assert wait_for_status(hub, "waiting")["result"] == "second"
        assert send_text(hub, "ops@chat", "SAY again")["result"] == "again"
        assert chat.get_calls("session.create") == []

        assert "hub@hub has not replied yet" in relay.wait_for_reply(envelope_id)["reply"]
        hub.call("reply", request_id=envelope_id, result="All green")
        relay.wait_until(lambda: len(relay.turns) == 2)
        assert [profile for profile, _ in relay.turns] == ["scout", "default"]
        assert relay.turns[1][1].endswith(f"{envelope_id}: All green")
