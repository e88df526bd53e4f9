"""Calling an agent from the page, through the form that its schema generates."""

import json

import pytest
from playwright.sync_api import expect

from tests.integration.web.helpers import MARKUP, get_button, open_agent_dialog, start_calculator
from tests.support.nodes import TIMEOUT_SECONDS, wait_until

pytestmark = pytest.mark.needs("chromium")

LARGE_INTEGER = 2**53 + 1
STRING = {"type": "string"}
ADDRESS = {
    "type": "object",
    "properties": {"city": STRING, "zip": {"type": "string", "pattern": "^[0-9]{5}$"}},
    "required": ["city", "zip"],
    "additionalProperties": False,
}
ORDER_SCHEMA = {
    "type": "object",
    "properties": {
        "topic": {"type": "string", "minLength": 3, "description": MARKUP},
        "account": {"enum": [1, LARGE_INTEGER]},
        "ratio": {"type": "number"},
        "urgent": {"type": "boolean"},
        "coupon": {"anyOf": [STRING, {"type": "null"}]},
        "bill": {"anyOf": [{"$ref": "#/$defs/Address"}, {"type": "null"}], "default": None},
        "lines": {
            "type": "array",
            "items": {
                "type": "object",
                "properties": {"count": {"type": "integer", "minimum": 1}},
                "additionalProperties": False,
            },
        },
    },
    "required": ["topic", "coupon"],
    "$defs": {"Address": ADDRESS},
}


def test_form_marks_invalid_fields_and_expresses_every_valid_call(nodes, open_page, tmp_path):
    laptop = nodes("laptop")
    (schema_path := tmp_path / "schema.json").write_text(json.dumps(ORDER_SCHEMA))
    laptop.serve(
        "shop", "--method", MARKUP, "--schema", schema_path, "--description", MARKUP, "--", "cat"
    )
    page = open_page(laptop)
    dialog = open_agent_dialog(page, "shop@laptop")
    send_button = get_button(dialog, "Send")
    expect(dialog.get_by_label("topic")).to_be_focused()

    def assert_field_error(label, text):
        send_button.click()
        expect(dialog.locator(".field-error")).to_contain_text(text)
        expect(dialog.locator(".field-error")).to_be_in_viewport(ratio=0.9)
        expect(field := dialog.get_by_label(label).last).to_have_attribute("aria-invalid", "true")
        expect(field).to_be_focused()

    dialog.get_by_label("topic").fill("x")
    assert_field_error("topic", "shorter than 3")
    dialog.get_by_label("topic").fill(MARKUP)
    dialog.get_by_label("ratio").fill("1,5")
    assert_field_error("ratio", "ratio must be a number.")
    dialog.get_by_label("ratio").fill(".5")
    dialog.get_by_label("city").fill("Truro")
    expect(dialog.locator("label", has_text="zip")).not_to_contain_text("optional")
    assert_field_error("zip", "bill.zip is required")
    dialog.get_by_label("zip").fill("abc")
    assert_field_error("zip", "does not match")
    dialog.get_by_label("zip").fill("02666")
    for count in ("2", "0"):
        get_button(dialog, "Add an item").click()
        dialog.get_by_label("count").last.fill(count)
    assert_field_error("count", "lines.1.count")
    assert laptop.call("log") == []

    dialog.get_by_label("count").last.fill(str(LARGE_INTEGER))
    dialog.get_by_label("account").select_option(str(LARGE_INTEGER))
    dialog.get_by_label("urgent").select_option("false")
    get_button(dialog, "Add a property").click()
    dialog.get_by_label("name").fill("__proto__")
    dialog.get_by_label("value").fill('["a",\n"b"]')
    dialog.get_by_label("topic").press("Enter")
    expected_params = {
        "topic": MARKUP,
        "account": LARGE_INTEGER,
        "ratio": 0.5,
        "urgent": False,
        "coupon": None,
        "bill": {"city": "Truro", "zip": "02666"},
        "lines": [{"count": 2}, {"count": LARGE_INTEGER}],
        "__proto__": ["a", "b"],
    }
    assert json.loads(dialog.locator(".answer").inner_text()) == expected_params
    wait_until(lambda: not laptop.call("inbox", peek=True)["messages"])

    get_button(dialog, "Edit as JSON").click()
    json_view = dialog.get_by_label("params")
    assert json.loads(json_view.input_value()) == expected_params
    json_view.fill('{"topic": "tides", "coupon": null, "ratio": 1.10}')
    get_button(dialog, "Edit as fields").click()
    expect(dialog.get_by_label("ratio")).to_have_value("1.10")
    get_button(dialog, "Edit as JSON").click()
    json_view.fill('{"topic": "tides", "coupon": ""}')
    get_button(dialog, "Edit as fields").click()
    expect(dialog.locator(".field-error")).to_contain_text("cannot represent")
    send_button.click()
    expect(dialog.locator(".answer")).to_contain_text('"tides"')
    assert laptop.call("log")[-1]["params"] == {"topic": "tides", "coupon": ""}
    expect(page.locator("#injected, main img, dialog img")).to_have_count(0)


def test_one_message_for_each_call_and_each_form_shows_its_own_outcome(nodes, open_page):
    laptop = nodes("laptop")
    laptop.call("register", name="human")
    start_calculator(laptop)
    page = open_page(laptop)
    dialog = open_agent_dialog(page, "calculator@laptop")
    dialog.get_by_label("value").fill("21")
    get_button(dialog, "Add a property").click()
    dialog.get_by_label("name").fill("unit")
    dialog.get_by_label("value").last.fill('"m"')
    get_button(dialog, "Send").dblclick(delay=80)
    expect(dialog.locator(".answer")).to_have_text("42m")
    get_button(dialog, "Send").click()
    dialog.get_by_label("Method").select_option("negate")
    expect(dialog.locator(".outcome")).to_be_empty()
    dialog.get_by_label("value").fill("1")
    page.keyboard.press("Enter")
    expect(dialog.locator(".answer")).to_have_text("-1")
    assert [entry["method"] for entry in laptop.call("log")] == ["double", "negate"]
    get_button(dialog, "Send again").click()
    wait_until(lambda: len(laptop.call("log")) == 3)

    page.keyboard.press("Escape")
    open_agent_dialog(page, "human@laptop").get_by_label("text").fill("how far?")
    page.keyboard.press("Control+Enter")
    request = laptop.agent("human").inbox(wait=TIMEOUT_SECONDS)[0]
    target = {"agent_name": "human", "request_id": request.request_id}
    expect(dialog.locator(".summary")).to_contain_text("Read by human@laptop")
    laptop.call("progress", **target, text="halfway")
    expect(dialog.locator(".progress")).to_have_text("halfway")

    page.keyboard.press("Escape")
    open_agent_dialog(page, "calculator@laptop")
    laptop.call("reply", **target, error={"code": "lost", "message": "No idea."})
    expect(page.locator(".thread .state").first).to_have_text("failed")
    expect(dialog.locator(".outcome")).to_be_empty()
