"""`conduit ui` in headless Chromium: first paint, and from a send to its row on the screen."""

import statistics
import time

from benchmarks.testbed import Testbed, store_finished_messages
from tests.support.browser import UiServer, launch_chromium

LOAD_COUNT = 3
SEND_COUNT = 7
SEND_INTERVAL_SECONDS = 0.5  # The page throttles updates, so each message is timed in isolation.

# Runs first, and records the Unix time of the frame that first shows each element.
OBSERVER_SCRIPT = """
window.paintedAt = {};
const recordPaint = (name) => name in paintedAt || requestAnimationFrame(() => setTimeout(() => {
  paintedAt[name] ??= performance.timeOrigin + performance.now();
}));
new MutationObserver(() => {
  const hasMessages = document.querySelector(".thread, .welcome");
  if (hasMessages && document.querySelector(".agent")) recordPaint("data");
  const newest = document.querySelector(".thread .preview");
  if (newest) recordPaint(newest.textContent);
}).observe(document, { subtree: true, childList: true, characterData: true });
"""
FIRST_PAINT = "() => performance.getEntriesByName('first-contentful-paint')[0]?.startTime"


def measure_page(stored_messages):
    """Return medians in ms. `data` is when agents and messages are drawn. Caches start cold."""
    metrics = {}
    with launch_chromium() as browser:
        for name, count in (("empty", 0), ("large", stored_messages)):
            with Testbed() as testbed:
                node, peer = testbed.create_node("node"), testbed.create_node("peer")
                store_finished_messages(node, count)
                peer.join(node)
                url = UiServer(node, "--no-browser").url
                for event, durations in _time_events(browser, url, peer.agent(), "node"):
                    metrics[f"{name}_{event}_ms"] = statistics.median(durations)
    return metrics


def _time_events(browser, url, sender, to):
    paints, loads, sends = [], [], []
    for _ in range(LOAD_COUNT):
        with _open_page(browser, url) as page:
            loads.append(_wait_for_paint(page, "data") - page.evaluate("performance.timeOrigin"))
            paints.append(page.wait_for_function(FIRST_PAINT).json_value())
    with _open_page(browser, url) as page:
        _wait_for_paint(page, "data")
        for n in range(SEND_COUNT):
            time.sleep(SEND_INTERVAL_SECONDS)
            sent_at = time.time() * 1000
            sender.send(to, "message", {"text": f"ping {n}"})
            sends.append(_wait_for_paint(page, f"ping {n}") - sent_at)
    return [("first_paint", paints), ("data", loads), ("message", sends)]


def _open_page(browser, url):
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.add_init_script(OBSERVER_SCRIPT)
    page.goto(url)
    return page


def _wait_for_paint(page, name):
    return page.wait_for_function("name => paintedAt[name]", arg=name, polling=100).json_value()
