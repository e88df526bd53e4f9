"""The first steps, invitations, the map and stuck messages."""

import re

import pytest
from playwright.sync_api import expect

from tests.integration.web.helpers import get_button, send_text
from tests.support.brokers import broker

pytestmark = pytest.mark.needs("chromium")

DURATION = re.compile(r"\d m?s")


def test_first_steps_and_an_invitation_that_outlasts_another_join(nodes, open_page):
    laptop, lab, box = nodes("laptop"), nodes("lab"), nodes("box")
    page = open_page(laptop)
    dialog, completed_steps = page.locator("#invite-dialog"), page.locator(".welcome [data-done]")
    get_button(page, "Invite a node").click()
    expect(dialog.locator(".error")).to_contain_text("127.0.0.1:1")  # From CONDUIT_BROKER.
    page.keyboard.press("Escape")

    commands = page.locator(".welcome .command code")
    laptop.run(*commands.first.inner_text().split()[1:])
    expect(completed_steps).to_have_count(1)
    send_text(laptop, "shout", "hello")
    expect(completed_steps).to_have_count(2)

    other_code = laptop.call("invite", listen="127.0.0.1:0")["code"]
    get_button(page, "Get a code").click()
    code = dialog.locator(".command code").inner_text().split()[-1]
    expect(dialog.locator(".warning")).to_have_count(0)
    box.call("join", code=other_code)
    expect(completed_steps).to_have_count(3)
    expect(dialog).to_contain_text(code)
    lab.call("join", code=code)
    expect(dialog.get_by_role("status")).to_have_text("lab has joined the team.")
    page.keyboard.press("Escape")
    expect(page.locator(".endpoint[data-up=true] .detail")).to_have_text([DURATION] * 2)

    get_button(page, "Hide these steps").click()
    page.locator(".thread").click()
    expect(page.locator("#chat .body")).to_have_text(["hello", "HELLO"])
    expect(page.locator("#chat .step")).to_have_text(["queued", "delivered", "read", "answered"])
    expect(page.locator("#chat .interval")).to_have_text([DURATION] * 3)


def test_public_broker_warning_and_advice_when_the_broker_is_down(
    nodes, open_page, tmp_path, monkeypatch
):
    with broker(tmp_path) as server:
        # Make the loopback broker the built-in default, which is the one known to be public.
        (tmp_path / "sitecustomize.py").write_text(
            f"import conduit.links.broker_url as module\nmodule.DEFAULT_BROKER = {server.url!r}\n"
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setenv("CONDUIT_BROKER", server.url)
        laptop, lab = nodes("laptop"), nodes("lab")
        laptop.call("config", key="direct_paths", value=False)
        page = open_page(laptop)
        get_button(page, "Invite a node").click()
        expect(page.locator("#invite-dialog .warning")).to_contain_text("public broker")
        lab.call("join", code=page.inner_text("#invite-dialog .command code").split()[-1])
        page.keyboard.press("Escape")
        laptop.run("connect", "--open", "--broker", server.url)
        expect(page.locator(".route[data-up=true] .link text")).to_have_text(["broker", "open"])
        expect(page.locator(".endpoint .name")).to_have_text(["lab", "open"])
        page.get_by_text("Paths", exact=True).click()
        expect(page.locator(".paths li")).to_contain_text("lab broker, round trip")
        expect(page.locator(".paths li")).to_contain_text(laptop.call("nodes")[1]["path_reason"])

    expect(page.locator(".route[data-up=true]")).to_have_count(0)
    expect(page.locator("#team .error").first).to_contain_text("broker is down")
    send_text(laptop, "lab", "hello", until="queued")
    expect(page.locator(".backlog .fix").first).to_contain_text(f"127.0.0.1:{server.port}")
    expect(page.locator(".backlog")).not_to_contain_text("Wake")
    fixes = {check["name"]: check["fix"] for check in laptop.call("doctor", to="lab")["checks"]}
    assert "broker" in fixes["route"] and "broker" in fixes["probe"]


def test_stuck_messages_have_a_reason_a_fix_and_a_cancel_button(pair, open_page):
    laptop, lab = pair
    for node in pair:
        node.serve("shout", "--", "cat")
        node.run("serve", "shout", "--stop")
    laptop.wait_for_agent("shout@lab", online=False)
    send_text(laptop, "lab", "in a working mailbox, so not stuck")
    first = send_text(laptop, "shout@lab", "first", agent_name="vader")
    send_text(laptop, "shout@lab", "second")
    for text in ("third", "fourth"):
        send_text(laptop, "shout@laptop", text)
    page = open_page(laptop)
    backlog = page.locator(".backlog", has_text="shout@lab")
    expect(backlog.locator(".fix")).to_contain_text("conduit serve shout")
    get_button(backlog, "see all 2").click()
    expect(page.locator(".thread .preview")).to_have_text(["second", "first"])
    expect(page.locator(".thread .participants")).to_contain_text(["shout@lab"] * 2)

    get_button(backlog, "Cancel").click()
    expect(backlog.locator(".preview")).to_have_text("second")
    expect(page.locator("#stuck")).to_be_focused()
    expect(page.locator(".thread .preview")).to_have_text(["second"])
    assert laptop.call("status", request_id=first["request_id"])["state"] == "cancelled"
    get_button(backlog, "Cancel").click()
    expect(backlog).to_have_count(0)

    lab.down()
    expect(page.locator(".endpoint .detail")).to_have_text("offline")
    send_text(laptop, "lab", "fifth", until="queued")
    backlog = page.locator(".backlog", has_text="lab@lab")
    expect(backlog.locator(".reason")).to_contain_text("lab is offline")
    expect(backlog.locator(".fix")).to_contain_text("conduit up")
    lab.run("up")
    expect(backlog).to_have_count(0)
