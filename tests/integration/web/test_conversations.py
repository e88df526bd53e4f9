"""Finding and reading conversations: filters, paging, URLs, trees and small screens."""

import pytest
from playwright.sync_api import expect

from tests.integration.web.helpers import get_button, get_thread_row, send_many, send_text
from tests.support.browser import UiServer

pytestmark = pytest.mark.needs("chromium")

HAS_NO_OVERFLOW = """() => [...document.querySelectorAll('html, .pane, #attention')]
    .every((element) => element.scrollWidth <= innerWidth)"""
HEADER_HAS_NO_OVERLAP = """() => {
    const status = document.querySelector('#connection');
    const statusEnd = status.getBoundingClientRect().left + status.scrollWidth;
    return statusEnd <= document.querySelector('#theme').getBoundingClientRect().left;
}"""
# WCAG contrast ratios, with the backgrounds of each element and its ancestors composited.
GET_CONTRAST_RATIOS = """(elements) => {
    const canvas = new OffscreenCanvas(1, 1).getContext('2d', {willReadFrequently: true});
    function paintAndGetLuminance(color) {
        canvas.fillStyle = color;
        canvas.fillRect(0, 0, 1, 1);
        const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) =>
            byte <= 10 ? byte / 3294.6 : ((byte / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
    }
    function paintBackground(element) {
        if (element.parentElement) paintBackground(element.parentElement);
        return paintAndGetLuminance(getComputedStyle(element).backgroundColor);
    }
    return elements.map((element) => {
        const background = paintBackground(element);
        const ratio = background / paintAndGetLuminance(getComputedStyle(element).color);
        return Math.max(ratio, 1 / ratio);
    });
}"""


def test_keyboard_urls_and_a_narrow_screen(nodes, open_page):
    laptop = nodes("laptop")
    for name in ("critic", "clerk"):
        laptop.call("register", name=name)
    root_id = send_text(laptop, "critic", 'review the "budget final" draft')["request_id"]
    laptop.call("reply", agent_name="critic", request_id=root_id, result="Fine.")
    send_text(laptop, "laptop", "Approve it?", agent_name="clerk")
    page = open_page(laptop)
    previews, bodies = page.locator(".thread .preview"), page.locator("#chat .body")
    expect(previews).to_have_count(2)

    page.keyboard.press("/")
    page.keyboard.type('"BUDGET final"')
    expect(previews).to_have_text(['review the "budget final" draft'])
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(bodies).to_have_text(['review the "budget final" draft', "Fine."])
    send_text(laptop, "critic", "unrelated")
    send_text(laptop, "critic", "budget final, again", reply_to=root_id)
    expect(previews).to_have_text(["budget final, again"])
    expect(page.locator(".thread")).to_be_focused()

    page.get_by_label("Agent", exact=True).select_option("critic@laptop")
    page.get_by_label("State").select_option("answered")
    page.reload()
    assert page.server.token not in page.url
    expect(previews).to_have_text(['review the "budget final" draft'])
    expect(page.get_by_label("Search messages")).to_have_value('"BUDGET final"')
    expect(page.get_by_label("Agent", exact=True)).to_have_value("critic@laptop")
    expect(bodies).to_have_count(3)

    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        page.wait_for_function("() => document.getAnimations().length === 0")
        labels = page.locator(".state, .unread, .hint, time, .preview")
        assert min(labels.evaluate_all(GET_CONTRAST_RATIOS)) >= 4.5

    page.set_viewport_size({"width": 320, "height": 700})
    assert page.evaluate(HEADER_HAS_NO_OVERLAP)
    visible_pane = page.locator(".pane:visible")
    for selector, pane_id in (".back", "threads"), (".thread", "chat"), ("[value=team]", "team"):
        page.locator(selector).first.click()
        expect(visible_pane).to_have_id(pane_id)
        assert page.evaluate(HAS_NO_OVERFLOW)
    for pane_id in ("chat", "threads"):
        page.go_back()
        expect(visible_pane).to_have_id(pane_id)
    expect(page.get_by_label("State")).to_have_value("answered")

    get_background = "() => getComputedStyle(document.body).backgroundColor"
    dark_background = page.evaluate(get_background)
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    assert page.evaluate(get_background) != dark_background


def test_filters_and_trees_are_paged(nodes, open_page):
    laptop = nodes("laptop")
    for name in ("critic", "clerk"):
        laptop.call("register", name=name)
    send_many(laptop, "critic", 29, "topic")
    cancelled_id = send_text(laptop, "critic", "withdrawn")["request_id"]
    laptop.call("cancel", request_id=cancelled_id)
    root_id = send_text(laptop, "critic", "the root")["request_id"]
    send_many(laptop, "critic", 70, "follow-up", reply_to=root_id)
    page = open_page(laptop)
    rows, bodies = page.locator(".thread"), page.locator("#chat .body")
    page.get_by_label("Agent", exact=True).select_option("critic@laptop")
    page.get_by_label("State").select_option("unread")
    expect(rows).to_have_count(30)
    expect(get_thread_row(page, "withdrawn")).to_have_count(0)
    page.get_by_label("State").select_option("failed")
    expect(page.locator("#thread-list")).to_have_text("No message matches.")
    page.get_by_label("State").select_option("")
    expect(rows).to_have_count(31)

    page.get_by_label("Search messages").fill("the root")
    get_thread_row(page, "the root").click()
    expect(bodies).to_have_text(["the root"])
    get_button(page, "Latest messages").click()
    expect(bodies.last).to_have_text("follow-up 69")

    parent_id = send_text(laptop, "critic", "fan out")["request_id"]
    send_many(laptop, "clerk", 600, "part", agent_name="critic", parent=parent_id)
    page.get_by_label("Search messages").clear()
    expect(rows).to_have_count(60)
    get_button(page, "Older conversations").click()
    expect(rows).to_have_count(120)
    get_thread_row(page, "part 599").click()
    hops = page.locator(".tree .hop .preview")
    for expected_count in range(100, 601, 100):
        expect(hops).to_have_count(expected_count)
        get_button(page, "More delegations").click()
    expect(hops).to_have_text(["fan out", *(f"part {index}" for index in range(600))])
    expect(page.locator(".tree > ul > li")).to_have_count(1)
    expect(page.locator(".tree p")).to_have_count(0)


def test_page_follows_node_and_server_restarts(nodes, open_page):
    laptop = nodes("laptop")
    laptop.call("register", name="clerk")
    send_text(laptop, "clerk", "first")
    page = open_page(laptop)
    notice = page.locator("#notice")
    expect(page.locator("#chat .body")).to_have_text(["first"])
    laptop.kill()
    send_text(laptop, "clerk", "after a crash")
    expect(get_thread_row(page, "after a crash")).to_be_visible()

    laptop.down()
    expect(notice).to_contain_text("conduit up")
    get_thread_row(page, "after a crash").click()
    expect(page.locator("#chat .body")).to_have_text(["after a crash"])
    page.get_by_label("Search messages").fill("after")
    expect(page.locator("#thread-list")).to_contain_text("loads when the node is available")
    assert not (laptop.home / "node.sock").exists()
    send_text(laptop, "clerk", "after a stop")
    expect(page.locator(".thread .preview")).to_have_text(["after a stop", "after a crash"])
    expect(notice).to_be_empty()

    page.server.process.terminate()
    page.server.process.wait()
    expect(notice).to_contain_text("has stopped")
    new_server = UiServer(laptop, "--no-browser", "--port", page.server.port)
    expect(notice).to_contain_text("needs its token")
    expect(page.locator("main")).to_be_hidden()
    page.goto(new_server.url)
    expect(get_thread_row(page, "after a stop")).to_be_visible()
