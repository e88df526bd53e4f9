"""The page in Firefox: the WebSocket, an upload, a preview and exact numbers in a form."""

import pytest

from tests.integration.web.helpers import send_text, start_calculator, wait_for_outcome
from tests.support.browser import UiServer
from tests.support.firefox import ENTER_KEY, ESCAPE_KEY, launch_firefox


@pytest.mark.needs("firefox-esr")
def test_reply_with_a_file_and_call_an_agent(nodes, tmp_path):
    laptop = nodes("laptop")
    start_calculator(laptop)
    request = send_text(laptop, "laptop", "May I deploy?", agent_name="bot")
    (plan_path := tmp_path / "plan.txt").write_text("Step 1: back up.")
    with launch_firefox(tmp_path) as page:
        page.navigate(UiServer(laptop, "--no-browser").url)
        page.click("#needs-you textarea")
        page.type_text("Yes.")
        page.choose_file("#needs-you [type=file]", plan_path)
        page.click("#needs-you .primary")
        assert wait_for_outcome(laptop, request, agent_name="bot")["result"] == "Yes."
        page.click("#chat .answer .file")
        assert page.get_text("#file-dialog pre") == "Step 1: back up."
        page.type_text(ESCAPE_KEY)

        page.click("[data-key='calculator@laptop'] .agent")
        page.type_text(str(2**53 + 1) + ENTER_KEY)
        assert page.get_text("#agent-dialog .answer") == str(2**54 + 2)
        assert page.errors == []
