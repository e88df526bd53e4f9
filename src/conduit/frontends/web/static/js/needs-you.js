// The "Needs you" list: requests that wait for the person who uses the page.

import {
  renderAddress,
  renderArrow,
  renderMoreButton,
  renderTime,
  renderUnverifiedBadge,
} from "./components.js";
import { directory, directoryLoaded } from "./directory.js";
import { $, h, render } from "./dom.js";
import { LiveQuery } from "./live-query.js";
import { renderReplyControls } from "./message-actions.js";
import { renderRequest } from "./message.js";
import { acceptsReply, getStartTime } from "./records.js";
import { openThread } from "./view-state.js";

const PAGE_SIZE = 20;
const query = new LiveQuery(PAGE_SIZE, renderList);

function renderList() {
  const records = (query.records ?? []).filter(acceptsReply);
  const count = `${records.length}${query.hasMore ? "+" : ""}`;
  document.title = `${records.length ? `(${count}) ` : ""}${directory.self.node} · conduit`;
  render(
    $("#needs-you"),
    records.length > 0 && [
      h("header", h("h2", "Needs you"), h("p.hint", { role: "status" }, `${count} waiting`)),
      h("ul", records.map(renderItem)),
      renderMoreButton(query, "More requests"),
    ],
  );
}

function renderItem(record) {
  const { number, from, to } = record;
  return h(
    "li.request",
    { "data-key": number },
    h(
      "div.subject",
      h(
        "span.line",
        renderAddress(from),
        to !== directory.self.address && [renderArrow(), renderAddress(to)],
        record.question?.is_approval && h("span.tag", "approval"),
        renderUnverifiedBadge(record),
        renderTime(getStartTime(record)),
        h("button.link", { onclick: () => openThread(record) }, `open ${record.room ?? "thread"}`),
      ),
      renderRequest(record),
    ),
    renderReplyControls(record, "needs-you"),
  );
}

directoryLoaded.subscribe(() => {
  // Oldest first, so that a new request never moves the buttons of an earlier one.
  query.setFilter({ needs_reply: directory.self.people, oldest_first: true });
  renderList();
});
