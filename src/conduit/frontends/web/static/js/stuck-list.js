// Messages that make no progress, by recipient: the reason, the fix and a Cancel button.

import { renderAddress, renderInlineCode, renderPreview, renderTime } from "./components.js";
import { call, directoryChanged, messagesChanged } from "./connection.js";
import { directory } from "./directory.js";
import { $, h, render } from "./dom.js";
import { capitalize, formatCount, getAgentName } from "./format.js";
import { renderCancelButton } from "./message-actions.js";
import { getStartTime, isLocalAddress } from "./records.js";
import { throttle } from "./throttle.js";
import { openThread, showBacklog } from "./view-state.js";

const REFRESH_DELAY_MS = 300;
const POLL_INTERVAL_MS = 10000; // A message can become stuck by a timeout, which has no event.
const COLLAPSED_ROW_COUNT = 2;
/** The failed doctor checks for each recipient, with the status summary that they explain. */
const diagnosesByRecipient = new Map();
let backlogs = [];
let isExpanded = false;
let refreshTimer = null;

const refreshBacklogs = throttle(async () => {
  backlogs = (await call("stuck")).filter((record) => !isListedInNeedsYou(record));
  renderList();
  diagnoseBacklogs();
});

/** Whether the backlog is one request, whose handler's question to a person is already shown. */
const isListedInNeedsYou = ({ question, waiting, from }) =>
  question &&
  waiting === 1 &&
  isLocalAddress(from) &&
  directory.self.people.includes(getAgentName(from));

const getVisibleBacklogs = () => (isExpanded ? backlogs : backlogs.slice(0, COLLAPSED_ROW_COUNT));

const diagnoseBacklogs = throttle(async () => {
  for (const { to, summary } of getVisibleBacklogs()) {
    if (diagnosesByRecipient.get(to)?.summary === summary) continue;
    const { checks } = await call("doctor", { to });
    diagnosesByRecipient.set(to, { summary, failedChecks: selectRootCauses(checks) });
    renderList();
  }
});

/**
 * Returns the failed link checks if there are any, since the recipient's checks then fail as a
 * consequence. Otherwise returns the last failed check. The `mail` check repeats this list.
 */
function selectRootCauses(checks) {
  const failedChecks = checks.filter(({ ok, name }) => !ok && name !== "mail");
  const hasRoute = checks.some(({ ok, name }) => ok && name === "route");
  const linkChecks = failedChecks.filter(({ name }) => name.startsWith("link "));
  return linkChecks.length > 0 && !hasRoute ? linkChecks : failedChecks.slice(-1);
}

function toggleExpanded() {
  isExpanded = !isExpanded;
  renderList();
  diagnoseBacklogs({ immediate: true });
}

function renderList() {
  const messageCount = backlogs.reduce((sum, { waiting }) => sum + waiting, 0);
  const hiddenCount = backlogs.length - COLLAPSED_ROW_COUNT;
  const toggleLabel = isExpanded ? "Fewer" : `${hiddenCount} more`;
  render(
    $("#stuck"),
    messageCount > 0 && [
      h(
        "header",
        h("h2", "Stuck messages"),
        h("p.hint", `${formatCount(messageCount, "message")} waiting, and safely stored`),
        hiddenCount > 0 && h("button.small", { onclick: toggleExpanded }, toggleLabel),
      ),
      h("ul", getVisibleBacklogs().map(renderBacklog)),
    ],
  );
}

function renderBacklog(oldestRecord) {
  const { to, waiting, summary } = oldestRecord;
  const failedChecks = diagnosesByRecipient.get(to)?.failedChecks ?? [];
  const onclick = () => showBacklog(to, "unfinished");
  return h(
    "li.backlog",
    { "data-key": to },
    h(
      "div.subject",
      h(
        "span.line",
        renderAddress(to),
        renderTime(getStartTime(oldestRecord), "since "),
        waiting > 1 && h("button.link", { onclick }, `see all ${waiting.toLocaleString()}`),
      ),
      h("button.plain", { onclick: () => openThread(oldestRecord) }, renderPreview(oldestRecord)),
    ),
    h(
      "div.diagnosis",
      h("p.reason", capitalize(summary)),
      failedChecks.map(({ detail, fix }) =>
        h("p.fix", renderInlineCode(detail), fix && [" ", h("b", "Fix: "), renderInlineCode(fix)]),
      ),
    ),
    renderCancelButton(oldestRecord, () => refreshBacklogs({ immediate: true })),
  );
}

// Counting a large backlog is slow, so the queries for new messages go first.
messagesChanged.subscribe(() => {
  refreshTimer ??= setTimeout(() => {
    refreshTimer = null;
    refreshBacklogs();
  }, REFRESH_DELAY_MS);
});
directoryChanged.subscribe(() => {
  for (const diagnosis of diagnosesByRecipient.values()) diagnosis.summary = null;
  refreshBacklogs({ immediate: true });
});
setInterval(refreshBacklogs, POLL_INTERVAL_MS);
