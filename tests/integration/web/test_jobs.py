"""Long jobs on the page: streamed output, questions, approvals, activity and retry."""

import pytest
from playwright.sync_api import expect

from tests.integration.web.helpers import get_button, open_agent_dialog
from tests.support.nodes import TIMEOUT_SECONDS, wait_until

pytestmark = pytest.mark.needs("chromium")


def test_stream_question_approval_and_retry(pair, open_page, tmp_path):
    laptop, lab = pair
    lab.call("register", name="deployer")
    (notifications := tmp_path / "notifications").touch()
    for name in ("alice", "laptop"):
        laptop.call("register", name=name, notify={"command": ["tee", "-a", str(notifications)]})
    laptop.wait_for_agent("deployer@lab")
    lab.wait_for_agent("alice@laptop")
    deployer, page = lab.agent("deployer"), open_page(laptop)
    dialog = open_agent_dialog(page, "deployer@lab")
    dialog.get_by_label("text").fill("Deploy it.")
    page.keyboard.press("Control+Enter")
    job = {
        "agent_name": "deployer",
        "request_id": deployer.inbox(wait=TIMEOUT_SECONDS)[0].request_id,
    }
    lab.call("activity", agent_name="deployer", activity="working")
    expect(page.locator(".agent", has_text="deployer")).to_contain_text("working")

    offset = 0
    for chunk, expected_output in ("Building… ", "Building…"), ("done.", "Building… done."):
        offset = lab.call("output", **job, text=chunk, offset=offset)["size"]
        expect(dialog.locator(".streaming")).to_have_text(expected_output)

    region = {"question_id": "region", "text": "Which region?", "choices": ["eu", "us"]}
    lab.call("request_input", **job, **region, timeout=0)
    wait_until(lambda: "question from deployer@lab to laptop@laptop" in notifications.read_text())
    get_button(dialog.locator(".question", has_text="Which region?"), "us").dblclick()
    assert lab.call("request_input", **job, **region)["result"] == "us"
    lab.call("output", **job, text=" Deploying.", offset=offset)
    expect(dialog.locator(".streaming")).to_have_text("Building… done. Deploying.")
    get_button(dialog, "Open thread").click()
    page.reload()
    expect(page.locator("#chat .streaming")).to_have_text("Building… done. Deploying.")

    approval = {
        "text": "Drop the old tables?",
        "choices": ["yes", "no"],
        "approver": "alice@laptop",
    }
    request = page.locator("#needs-you .request")
    lab.call("request_input", **job, **approval, question_id="first", timeout=0)
    expect(request).to_contain_text("approval")
    wait_until(lambda: "approval from deployer@lab to alice@laptop" in notifications.read_text())
    get_button(request, "no").click()
    assert lab.call("request_input", **job, **approval, question_id="first")["result"] == "no"
    lab.call("request_input", **job, **approval, question_id="second", timeout=0)
    expect(request).to_have_count(1)
    lab.call("reply", **job, error={"code": "aborted", "message": "Gave up."})
    expect(request).to_have_count(0)

    get_button(page.locator(".exchange", has_text="Gave up."), "Retry").dblclick()
    [retried] = wait_until(lambda: [m for m in deployer.inbox(wait=1) if m.kind == "request"])
    assert retried.text == "Deploy it." and retried.request_id != job["request_id"]
    deployer.reply(retried, "Deployed.")
    expect(page.locator("#chat .answer").last).to_have_text("Deployed.")
    assert len(laptop.call("log", search='"Deploy it."')) == 2
