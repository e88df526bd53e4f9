"""The handler's half of the socket protocol: `started`, `drain` and reconnecting."""

import asyncio
import queue
import threading

import pytest

from conduit import Agent, RetryLater
from tests.support.nodes import TIMEOUT_SECONDS
from tests.support.scripted_node import ScriptedNode


class ServedAgent:
    """An agent served to a scripted node. The text "block" runs until `release` is set."""

    def __init__(self, node):
        self.started_texts = queue.Queue()
        self.release = threading.Event()
        self.agent = Agent("b", home=node.home.path)
        self.agent.handle(self._handle)
        self.thread = threading.Thread(target=self.agent.serve, args=[2], daemon=True)
        self.thread.start()
        node.accept()
        registration = node.receive("serve")
        assert registration["acknowledges"]
        node.respond(registration, {})

    async def _handle(self, message):
        self.started_texts.put(message.text)
        if message.text == "temporary":
            raise RetryLater(0)
        if message.text == "block":
            await asyncio.to_thread(self.release.wait, TIMEOUT_SECONDS)
        return "x" * 4_000_000 if message.text == "large" else message.text

    def expect_exit(self, node):
        leave = node.receive("leave")
        node.respond(leave, {})
        self.thread.join(TIMEOUT_SECONDS)
        self.agent.close()
        assert not self.thread.is_alive()
        return leave.get("begun", [])


@pytest.fixture
def node(tmp_path):
    with ScriptedNode(tmp_path / "home") as scripted_node:
        yield scripted_node


def test_handler_starts_only_once_its_acknowledgement_has_left(node):
    served, processed = ServedAgent(node), threading.Event()
    served.agent._agent.client.listeners["marker"] = lambda _: processed.set()
    node.send_work(1, "large")
    assert node.receive("started")["numbers"] == [1]
    assert served.started_texts.get(timeout=TIMEOUT_SECONDS) == "large"
    node.send_work(2, "second")  # Its `started` waits behind the unread reply.
    node.send_event("marker")
    assert processed.wait(TIMEOUT_SECONDS)
    assert served.started_texts.empty()
    node.respond(node.receive("reply"), {})
    assert node.receive("started")["numbers"] == [2]
    node.respond(node.receive("reply"), {})
    node.send_event("stop")
    assert served.expect_exit(node) == []


def test_drain_finishes_running_requests_across_a_restart_and_takes_no_more(node):
    served, processed = ServedAgent(node), threading.Event()
    served.agent._agent.client.listeners["marker"] = lambda _: processed.set()
    node.send_work(1, "block")
    node.receive("started")
    node.send_event("drain")
    node.send_work(2, "too late")
    node.send_event("marker")
    assert processed.wait(TIMEOUT_SECONDS)
    node.disconnect()
    node.accept()
    served.release.set()
    reply = node.receive("reply")
    assert (reply["number"], reply["result"]) == (1, "block")
    node.respond(reply, {})
    assert served.expect_exit(node) == []
    assert list(served.started_texts.queue) == ["block"]


def test_stop_reports_the_interrupted_request_as_begun(node):
    served = ServedAgent(node)
    node.send_work(1, "block")
    node.receive("started")
    node.send_event("stop")
    assert served.expect_exit(node) == [1]
    served.release.set()


@pytest.mark.parametrize("is_response_lost", [False, True])
def test_an_attempt_that_begins_before_the_last_reply_is_confirmed_stays_tracked(
    node, is_response_lost
):
    served = ServedAgent(node)
    node.send_work(1, "temporary")
    node.receive("started")
    reply = node.receive("reply")
    assert reply["is_temporary"]
    node.send_work(1, "block")
    node.receive("started")
    if not is_response_lost:
        node.respond(reply, {})
    node.disconnect()
    node.accept()
    registration = node.receive("serve")
    assert registration["holding"] == [1]
    node.respond(registration, {})
    served.release.set()
    reply = node.receive("reply")
    assert reply["result"] == "block"
    node.respond(reply, {})
    node.send_event("drain")
    assert served.expect_exit(node) == []
