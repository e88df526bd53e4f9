"""`log --search` and the filters that the page uses, with and without the search index."""

import contextlib
import sqlite3

from tests.integration.web.helpers import send_text
from tests.support.nodes import wait_until


def read_store(node, query):
    with contextlib.closing(sqlite3.connect(f"file:{node.home}/store.db?mode=ro", uri=True)) as db:
        return db.execute(query).fetchall()


def count_indexed(node):
    return read_store(node, "SELECT count(*) FROM search_index")[0][0]


def find_ids(node, **filters):
    return [entry["request_id"] for entry in node.call("log", **filters)]


def test_search_finds_what_the_page_shows(pair, tmp_path):
    laptop = pair[0]
    for node in pair:
        node.call("register", name="shout")
    laptop.wait_for_agent("shout@lab")
    (attachment := tmp_path / "Q3 report.xlsx").write_text("contents")
    # This fills the first index batch, so the first search scans the other messages.
    large_text = " ".join(f"word{index}" for index in range(5000))
    send_text(laptop, "laptop", large_text, request_id="large")
    send_text(laptop, "laptop", 'See the "Budget\nfinal" sheet', request_id="quoted")
    send_text(laptop, "laptop", "final call on the budget", request_id="unordered")
    send_text(laptop, "shout@lab", "STRASSE café 東京", request_id="remote")
    send_text(laptop, "shout@laptop", "local", request_id="broken")
    laptop.call("send", to="laptop", method="open", params={"path": "C:\\Users"}, request_id="json")
    send_text(laptop, "laptop", "x", attach=[str(attachment)], request_id="file")
    assert count_indexed(laptop) == 0
    expected_ids = {
        '"budget final"': ["quoted"],
        "budget final": ["quoted", "unordered"],
        "udge shee": ["quoted"],
        "C:\\Users": ["json"],
        '"path": "C:\\\\Users"': ["json"],
        "shout@lab": ["remote"],
        "shout": ["remote", "broken"],
        "straße CAFE\u0301": ["remote"],
        "東京": ["remote"],
        "report.xlsx": ["file"],
        "word4999": ["large"],
        "text": [],
        'NEAR(a* OR "%': [],
    }
    for query, ids in expected_ids.items():
        assert find_ids(laptop, search=query, among=list(range(20))) == ids, query
    assert count_indexed(laptop) == 0
    assert [entry["request_id"] for entry in laptop.json("log", "--search", "C:\\Users")] == [
        "json"
    ]
    wait_until(lambda: count_indexed(laptop) == 7)
    for query, ids in expected_ids.items():
        assert find_ids(laptop, search=query) == ids, query

    error = {"code": "no_space", "message": "The disk is full."}
    laptop.call("reply", agent_name="shout", request_id="broken", error=error)
    laptop.call("reply", request_id="large", result="a late needle")
    assert (
        find_ids(laptop, search="disk is full") == find_ids(laptop, search="no_space") == ["broken"]
    )
    assert find_ids(laptop, search="needle word17") == ["large"]

    assert find_ids(laptop, agent="shout@lab") == ["remote"]
    assert find_ids(laptop, agent="Shout") == ["remote", "broken"]
    assert find_ids(laptop, recipient="shout@laptop") == ["broken"]
    assert find_ids(laptop, oldest_first=True, limit=2) == ["large", "quoted"]
    send_text(laptop, "laptop", "another sheet", request_id="second", reply_to="quoted")
    send_text(laptop, "laptop", "thanks", request_id="third", reply_to="second")
    assert find_ids(laptop, search="sheet", latest=True) == ["second"]


def test_pruning_erases_a_message_from_the_index(nodes):
    laptop = nodes("laptop")
    secret = "ǆǉǌǳȸȹ"
    send_text(laptop, "laptop", "kept, since it is unread", request_id="kept")
    send_text(laptop, "laptop", secret, request_id="secret", agent_name="bot")
    assert find_ids(laptop, search=secret) == ["secret"]
    laptop.call("reply", request_id="secret", result="done")
    laptop.agent("bot").inbox()
    assert find_ids(laptop, search=secret) == ["secret"]

    def has_secret_in_index():
        blocks = b"".join(
            block for (block,) in read_store(laptop, "SELECT block FROM search_index_data")
        )
        return secret[1:3].encode() in blocks  # The end of a trigram: FTS5 omits shared prefixes.

    assert has_secret_in_index()
    laptop.call("config", key="retention_days", value=0.000001)
    wait_until(lambda: not has_secret_in_index())
    assert count_indexed(laptop) == 1
    assert find_ids(laptop, search=secret) == []
    assert find_ids(laptop, search="unread") == ["kept"]
