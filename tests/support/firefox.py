"""The system's Firefox, headless and with no network access, driven over WebDriver BiDi.

Playwright needs commands that Firefox ESR does not implement, so this speaks the protocol itself.
"""

import contextlib
import json
import os
import re
import signal
import subprocess

from websockets.sync.client import connect

from tests.support.brokers import find_program
from tests.support.nodes import TIMEOUT_SECONDS, wait_until

ENTER_KEY = "\ue007"
ESCAPE_KEY = "\ue00c"
_PREFERENCES = {
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,  # No DNS over HTTPS.
}


@contextlib.contextmanager
def launch_firefox(directory):
    """Yield a `FirefoxPage`. The profile and the log are created in `directory`."""
    (profile := directory / "firefox-profile").mkdir()
    (profile / "user.js").write_text(
        "".join(
            f'user_pref("{key}", {json.dumps(value)});\n' for key, value in _PREFERENCES.items()
        )
    )
    log_path = directory / "firefox.log"
    options = ["--headless", "--no-remote", "--remote-debugging-port=0", "--profile", profile]
    with log_path.open("w") as log:
        argv = [find_program("firefox-esr"), *options]
        process = subprocess.Popen(argv, stdout=log, stderr=log, process_group=0)
    try:
        match = wait_until(lambda: re.search(r"BiDi listening on (\S+)\n", log_path.read_text()))
        with connect(f"{match[1]}/session", proxy=None) as socket:
            yield FirefoxPage(socket)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class FirefoxPage:
    """One tab. Each method that takes a CSS selector waits for a matching element."""

    def __init__(self, socket):
        self.errors = []
        self._socket = socket
        self._call("session.new", capabilities={})
        self._call("session.subscribe", events=["log.entryAdded"])
        self._context = self._call("browsingContext.create", type="tab")["context"]
        self._call_in_tab("browsingContext.setViewport", viewport={"width": 1280, "height": 800})

    def navigate(self, url):
        self._call_in_tab("browsingContext.navigate", url=url, wait="complete")

    def click(self, selector):
        origin = {"type": "element", "element": self._find_element(selector)}
        actions = [{"type": "pointerMove", "x": 0, "y": 0, "origin": origin}]
        actions += [{"type": event, "button": 0} for event in ("pointerDown", "pointerUp")]
        self._perform_actions("pointer", actions)

    def type_text(self, text):
        events = ("keyDown", "keyUp")
        self._perform_actions(
            "key", [{"type": name, "value": key} for key in text for name in events]
        )

    def choose_file(self, selector, path):
        self._call_in_tab("input.setFiles", element=self._find_element(selector), files=[str(path)])

    def get_text(self, selector):
        self._find_element(selector)
        expression = f"document.querySelector({json.dumps(selector)}).textContent"
        target = {"context": self._context}
        response = self._call(
            "script.evaluate", expression=expression, target=target, awaitPromise=False
        )
        return response["result"]["value"]

    def _find_element(self, selector):
        locator = {"type": "css", "value": selector}
        nodes = wait_until(
            lambda: self._call_in_tab("browsingContext.locateNodes", locator=locator)["nodes"]
        )
        return {"sharedId": nodes[0]["sharedId"]}

    def _perform_actions(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        self._call_in_tab("input.performActions", actions=[source])

    def _call_in_tab(self, method, **params):
        return self._call(method, context=self._context, **params)

    def _call(self, method, **params):
        self._socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        while (response := json.loads(self._socket.recv(TIMEOUT_SECONDS)))["type"] == "event":
            if response["params"]["level"] == "error":
                self.errors.append(response["params"]["text"])
        assert response["type"] == "success", response
        return response["result"]
