"""Values pass through unchanged, and a repeated call with other content is refused."""

import json
import uuid

import pytest

from conduit import ConduitError
from tests.support.deskbrid import DeskbridClient
from tests.support.nodes import wait_until
from tests.support.socket_client import SocketClient

NUMBERS = b"[12345678901234567.89,123456789012345678901234567890,1.10,1e2,-0.0]"


def test_numbers_keep_their_text_through_the_socket(shared_pair):
    laptop, lab = shared_pair
    lab.call("register", name="accounts")
    laptop.wait_for_agent("accounts@lab")
    with SocketClient(laptop) as sender:
        sender.exchange_line(
            b'{"type":"send","to":"accounts","request_id":"sum","params":%b}' % NUMBERS
        )
    lab.kill()
    with SocketClient(laptop) as sender, SocketClient(lab) as recipient:
        assert NUMBERS in recipient.exchange_line(b'{"type":"inbox","as":"accounts","peek":true}')
        recipient.exchange_line(b'{"type":"reply","request_id":"sum","result":%b}' % NUMBERS)
        assert NUMBERS in sender.exchange_line(b'{"type":"wait","request_id":"sum"}')
        assert sender.exchange_line(b'{"type":"log"}').count(NUMBERS) == 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("true", "1"),
        ("0", "false"),
        ("[true]", "[1.0]"),
        ("12345678901234567.89", "12345678901234567.88"),
    ],
)
def test_an_id_conflicts_when_params_differ_only_in_json(shared_pair, first, second):
    laptop, _ = shared_pair
    template = b'{"type":"send","to":"lab","request_id":"%b","params":{"n":%b},"timeout":0}'
    request_id = uuid.uuid4().hex.encode()
    with SocketClient(laptop) as client:
        responses = [
            json.loads(client.exchange_line(template % (request_id, value.encode())))
            for value in (first, first, second)
        ]
    assert [response["status"] for response in responses] == ["ok", "ok", "error"]
    assert responses[2]["error"]["code"] == "id_conflict"


def test_a_repeated_send_or_reply_with_other_files_is_refused(shared_pair, tmp_path):
    _, lab = shared_pair
    paths = [tmp_path / "a" / "notes", tmp_path / "b" / "notes"]
    for path in paths:
        path.parent.mkdir()
        path.write_text(path.parent.name)
    agent = lab.agent("author")
    agent.register()
    agent.send("author", "see the file", id="files", attach=paths[:1])
    agent.reply("files", "seen", attach=paths[:1])
    for other_files in (paths[1:], paths, []):
        with pytest.raises(ConduitError) as send_refusal:
            agent.send("author", "see the file", id="files", attach=other_files)
        with pytest.raises(ConduitError) as reply_refusal:
            agent.reply("files", "seen", attach=other_files)
        codes = (send_refusal.value.code, reply_refusal.value.code)
        assert codes == ("id_conflict", "already_finished")


def test_a_message_over_the_deskbrid_line_limit_stays_unread_and_says_why(shared_pair):
    laptop, lab = shared_pair
    client = DeskbridClient(lab, "desktop")
    laptop.wait_for_agent("desktop@lab")
    laptop.call("send", to="desktop", request_id="large", params="x" * 70_000)
    laptop.call("send", to="desktop", agent_name="other", params="small")

    assert client.collect_bodies() == ["small"]
    assert len(client.last_line) < 64 * 1024
    client.close()
    error = wait_until(lambda: laptop.call("status", request_id="large")["error"])
    assert error["code"] == "too_large"
    assert laptop.call("status", request_id="large")["state"] == "delivered"
    assert [message.request_id for message in lab.agent("desktop").inbox()] == ["large"]
