"""The handler transcript in docs/socket.md, which clients in other languages are written from."""

import json
import re
import socket
from pathlib import Path

from tests.support.nodes import TIMEOUT_SECONDS

PAGE = Path(__file__).parents[3] / "docs" / "socket.md"


def test_work_event_transcript_matches_node(nodes):
    node = nodes("laptop")
    node.call("register", name="dusk")
    node.agent("vader").send("dusk", "ping", id="job-1")
    [transcript] = re.findall(r'```\n(> \{"type":"serve".*?)```', PAGE.read_text(), re.S)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(TIMEOUT_SECONDS)
        connection.connect(node.call("node")["socket"])
        stream, received = connection.makefile("rb"), {}
        for line in transcript.splitlines():
            if line.startswith(">"):
                connection.sendall(line[2:].encode() + b"\n")
                continue
            expected = json.loads(line[2:])
            while expected["id"] not in received:
                actual = json.loads(stream.readline())
                received[actual["id"]] = actual
            actual = received[expected["id"]]
            assert expected.pop("data").items() <= actual["data"].items()
            assert expected.items() <= actual.items()
