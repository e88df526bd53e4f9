"""Acting on messages from the page: replies, files and continuing a thread."""

import base64
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.integration.web.helpers import (
    MARKUP,
    download_bytes,
    get_button,
    get_thread_row,
    send_text,
    wait_for_outcome,
)
from tests.support.nodes import wait_until

pytestmark = pytest.mark.needs("chromium")

ALL_BYTES = bytes(range(256))
ONE_PIXEL_GIF = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")


def test_needs_you_lists_requests_and_takes_replies(pair, open_page):
    laptop, lab = pair
    laptop.call("register", name="worker")
    lab.wait_for_agent("worker@laptop")
    send_text(lab, "worker", "for another agent")
    deploy = send_text(lab, "laptop", "May I deploy?", until="answered", timeout=0)
    drop = send_text(lab, "laptop", "May I drop it?", until="answered", timeout=0)
    wait_for_outcome(lab, drop, until="delivered")
    laptop.agent().inbox()  # A request that was read in a terminal still needs its reply.
    notice = send_text(lab, "laptop", MARKUP + "\u202e")
    page = open_page(laptop)
    requests = page.locator("#needs-you .request")
    expected_texts = ["May I deploy?", "May I drop it?", MARKUP + "\\u202e"]
    expect(requests.locator(".body")).to_have_text(expected_texts)
    expect(page).to_have_title("(3) laptop · conduit")

    reply_box = requests.first.get_by_role("textbox")
    reply_box.fill("Yes,\nafter the backup.")
    send_text(lab, "worker", "arrives during typing")
    expect(get_thread_row(page, "arrives during typing")).to_be_visible()
    expect(reply_box).to_be_focused()
    upload = {"name": "plan é.bin", "mimeType": "text/plain", "buffer": ALL_BYTES}
    requests.first.locator("[type=file]").set_input_files(upload)
    get_button(requests.first, "Reply").dblclick()
    answer = wait_for_outcome(lab, deploy)
    assert answer["result"] == "Yes,\nafter the backup."
    [file] = answer["attachments"]
    assert (file["name"], Path(file["path"]).read_bytes()) == ("plan é.bin", ALL_BYTES)
    wait_until(lambda: not list(laptop.home.glob("run/upload-*")))

    expect(requests).to_have_count(2)
    get_button(requests.first, "Decline").click()
    assert wait_for_outcome(lab, drop)["error"]["code"] == "declined"
    get_button(requests, "Mark as read").click()
    assert wait_for_outcome(lab, notice, until="read")["state"] == "read"
    expect(page.locator("#needs-you")).to_be_empty()
    expect(page.locator("#injected, main img")).to_have_count(0)

    get_button(page, "2 unread").click()
    expect(page.locator(".thread")).to_have_count(2)
    get_thread_row(page, "for another agent").click()
    page.get_by_label("Reply to lab@lab as worker@laptop").fill("Done.")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#chat .answer")).to_have_text("Done.")


def test_downloads_keep_their_bytes_and_threads_continue(nodes, open_page, tmp_path):
    laptop = nodes("laptop")
    laptop.serve("shout", "--", "tr", "a-z", "A-Z")
    laptop.call("register", name="clerk")
    files = {
        "page.html": f"{MARKUP}\r\n".encode(),
        "image.svg": b"<svg xmlns='http://www.w3.org/2000/svg' onload='document.title=1'/>",
        "data.bin": ALL_BYTES,
        "pixel.gif": ONE_PIXEL_GIF,
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    request_text, answer_text = "é\r\n" * 30_000, "\ufeffrow\x1b\r\n" * 20_000
    request = laptop.agent().send(
        "clerk", "message", {"text": request_text}, attach=[tmp_path / name for name in files]
    )
    laptop.call("reply", agent_name="clerk", request_id=request.request_id, result=answer_text)
    page = open_page(laptop)
    save_buttons = get_button(page, "Save as a file")
    assert download_bytes(page, save_buttons.first) == request_text.encode()
    assert download_bytes(page, save_buttons.last) == answer_text.encode()

    dialog = page.locator("#file-dialog")
    for name, content in files.items():
        page.locator("#chat .file", has_text=name).click()
        if name == "pixel.gif":
            expect(dialog.locator("img")).to_have_js_property("naturalWidth", 1)
        else:
            preview = "A binary file has no preview." if name == "data.bin" else content.decode()
            expect(dialog).to_contain_text(preview)
            expect(dialog.locator("img, svg")).to_have_count(0)
        assert download_bytes(page, get_button(dialog, "Download")) == content
        page.keyboard.press("Escape")
    expect(page).to_have_title("laptop · conduit")

    first = send_text(laptop, "shout", "hello")
    get_thread_row(page, "hello").click()
    page.get_by_label("Message shout@laptop as laptop@laptop").fill("and again")
    get_button(page.locator("#chat"), "Send").dblclick()
    expect(page.locator("#chat .body")).to_have_text(["hello", "HELLO", "and again", "AND AGAIN"])
    expect(page.locator(".continuation textarea")).to_have_value("")
    assert laptop.call("log")[-1]["reply_to"] == first["request_id"]
