"""Actions and locators that the page's tests share."""

import sys

from playwright.sync_api import expect

from tests.support.nodes import TIMEOUT_SECONDS
from tests.support.socket_client import SocketClient

MARKUP = "<img src=x onerror=document.title=1><b id=injected>bold</b>"
_CALCULATOR = """
from conduit import Agent

agent = Agent("calculator")

@agent.method
def double(value: int, **options):
    return f"{value * 2}{options.get('unit', '')}"

@agent.method
def negate(value: int):
    return -value

agent.serve()
"""


def start_calculator(node):
    node.start().spawn("-c", _CALCULATOR, program=sys.executable)
    node.wait_for_agent(f"calculator@{node.name}")


def send_text(node, to, text, **fields):
    return node.call("send", to=to, params={"text": text}, **fields)


def send_many(node, to, count, text, **fields):
    """Send `count` messages in a pipeline. The text of each is `text` and its index."""
    requests = [{"to": to, "text": f"{text} {index}", **fields} for index in range(count)]
    with SocketClient(node) as client:
        client.call_many("send", requests)


def wait_for_outcome(node, status, **fields):
    return node.call("wait", request_id=status["request_id"], timeout=TIMEOUT_SECONDS, **fields)


def get_thread_row(page, text):
    return page.locator(".thread", has_text=text)


def get_button(container, name):
    return container.get_by_role("button", name=name, exact=True)


def open_agent_dialog(page, address):
    page.locator(".agent", has_text=address).click()
    expect(dialog := page.locator("#agent-dialog")).to_be_visible()
    return dialog


def download_bytes(page, button):
    with page.expect_download() as download:
        button.click()
    return download.value.path().read_bytes()
