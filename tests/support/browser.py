"""Headless Chromium with no network access, and a running `conduit ui` for it to open."""

import contextlib
import json

from playwright.sync_api import sync_playwright

from tests.support.brokers import find_program

_CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def launch_chromium():
    options = {"executable_path": find_program("chromium"), "args": _CHROMIUM_ARGUMENTS}
    with sync_playwright() as playwright, playwright.chromium.launch(**options) as browser:
        yield browser


class UiServer:
    """A `conduit ui` process for `node`, which stops it after the test."""

    def __init__(self, node, *args, **options):
        self.process = node.spawn("ui", "--json", *args, **options)
        announcement = json.loads(self.process.stdout.readline())
        self.url, self.token = announcement["url"], announcement["token"]
        self.origin = self.url.partition("/#")[0]
        self.port = int(self.origin.rpartition(":")[2])
