"""Rooms as chats on the page, and notifications of mentions."""

import pytest
from playwright.sync_api import expect

from tests.integration.web.helpers import get_button, send_many, send_text
from tests.support.nodes import wait_until

pytestmark = pytest.mark.needs("chromium")


def test_join_read_post_and_answer_a_mention(pair, open_page, tmp_path):
    laptop, lab = pair
    lab.call("room.create", name="release", agent_name="scout")

    def post(text, **fields):
        return send_text(lab, "room:release", text, agent_name="scout", **fields)

    send_many(lab, "room:release", 60, "build", agent_name="scout")
    (notifications := tmp_path / "notifications").touch()
    laptop.call("register", name="laptop", notify={"command": ["tee", "-a", str(notifications)]})
    page = open_page(laptop)
    pane, bodies = page.locator("#chat"), page.locator("#chat .post .body")
    page.locator(".room").click()
    get_button(pane, "Join as laptop@laptop").click()
    expect(bodies).to_have_count(50)
    expect(bodies.last).to_be_in_viewport()
    get_button(pane, "Earlier posts").click()
    expect(bodies).to_have_text([f"build {index}" for index in range(60)])

    (log_path := tmp_path / "build.log").write_text("All green.")
    post("for everyone", attach=[str(log_path)])
    post("@laptop shall we ship?", request_id="mention")
    request = page.locator("#needs-you .request")
    expect(request.locator(".body")).to_have_text(["@laptop shall we ship?"])
    expected_text = "mention from scout@lab to laptop@laptop in room:release, id mention\n"
    assert wait_until(notifications.read_text) == expected_text
    request.get_by_role("textbox").fill("Ship it.")
    get_button(request, "Reply").click()
    expect(bodies.last).to_have_text("Ship it.")
    expect(request).to_have_count(0)
    get_button(pane, "Mark 1 as read").click()
    wait_until(lambda: laptop.call("agents", name="laptop")["unread"] == 0)
    pane.locator(".file").click()
    expect(page.locator("#file-dialog pre")).to_have_text("All green.")
    page.keyboard.press("Escape")
    expect(page.locator(".thread")).to_have_count(0)

    lab.down()
    expect(page.locator(".endpoint .detail")).to_have_text("offline")
    get_button(pane.locator(".post", has_text="build 59"), "reply").click()
    page.keyboard.type("Which branch?")
    page.keyboard.press("Control+Enter")
    expect(pane.locator(".undelivered")).to_contain_text("lab is offline")
    lab.run("up")
    expect(bodies.last).to_have_text("Which branch?")
    expect(pane.locator(".post blockquote").last).to_have_text("build 59")
    expect(pane.locator(".undelivered")).to_have_count(0)

    page.goto(page.server.origin)
    page.get_by_label("Search messages").fill('"build 17"')
    page.locator(".thread", has_text="build 17").click()
    page.reload()
    expect(bodies.last).to_have_text("Which branch?")
    get_button(pane, "Leave").click()
    expect(get_button(pane, "Join as laptop@laptop")).to_be_visible()


def test_create_a_room(nodes, open_page):
    lab = nodes("lab").start()
    page = open_page(lab)
    dialog = page.locator("#room-dialog")
    get_button(page, "Or create a room").click()
    page.keyboard.type("two words\n")
    expect(dialog.get_by_role("alert")).to_contain_text("two words")
    expect(dialog.get_by_label("Name")).to_have_value("two words")
    dialog.get_by_label("Name").fill("Plan")
    get_button(dialog, "Create").dblclick()
    page.locator("#chat").get_by_role("textbox").fill("Hello.")
    get_button(page.locator("#chat"), "Post").click()
    expect(page.locator("#chat .post .body")).to_have_text(["Hello."])

    get_button(page, "New room").click()
    page.keyboard.type("ops\n")
    expect(page.locator(".room[aria-current] .address")).to_have_text("room:ops")
    rooms = [(room["address"], room["members"]) for room in lab.call("room.list")]
    assert rooms == [("room:ops", ["lab@lab"]), ("room:plan", ["lab@lab"])]
