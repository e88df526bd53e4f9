// One message in a thread: the request, its timeline and its outcome.

import { renderAttachments, renderDownloadButton } from "./attachments.js";
import {
  renderAddress,
  renderArrow,
  renderAvatar,
  renderTime,
  renderUnverifiedBadge,
} from "./components.js";
import { h } from "./dom.js";
import { capitalize, formatDuration, formatExactTime } from "./format.js";
import { renderCancelButton, renderReplyControls, renderRetryButton } from "./message-actions.js";
import { acceptsReply, getStartTime, isPending, STATE_SEQUENCE } from "./records.js";
import { getLiveOutput } from "./sent-messages.js";

/** `getSide(address)` returns "left" or "right". `tree` goes before the outcome. */
export function renderExchange(record, getSide, tree = null) {
  const { from, to, number } = record;
  return h(
    "article.exchange",
    { "data-key": number, tabindex: -1 },
    renderTurn(
      { address: from, side: getSide(from), timestamp: getStartTime(record) },
      [renderArrow(), renderAddress(to), renderUnverifiedBadge(record)],
      h("div.bubble", renderRequest(record)),
    ),
    renderDeliveryStatus(record, tree),
    renderOutcome(record, getSide(from) === "left" ? "right" : "left"),
    acceptsReply(record) && renderReplyControls(record, "thread"),
  );
}

export function renderRequest(record) {
  return [
    record.method !== "message" && h("code.method", record.method),
    renderBody(record, "params"),
    renderAttachments(record, "request_attachments"),
  ];
}

export function renderDeliveryStatus(record, tree = null) {
  const { progress } = getLiveOutput(record);
  return h(
    "div.delivery",
    renderTimeline(record),
    isPending(record) &&
      h("p.summary", h("span", capitalize(record.summary)), renderCancelButton(record)),
    record.state === "read" && progress && h("p.progress", progress),
    tree,
  );
}

/** Renders the answer, the error, or the output that a pending request has streamed so far. */
export function renderOutcome(record, side) {
  const { to, state, error, history } = record;
  const author = { address: to, side, timestamp: history.at(-1).ts };
  if (isPending(record)) {
    const { output } = getLiveOutput(record);
    const bubble = h("div.bubble.streaming", h("div.tail", h("p.body", output)));
    return output && renderTurn(author, h("span.tag", "streaming"), bubble);
  }
  if (state === "read") return null; // A notification, which is finished once it is read.
  if (state === "answered" && !error) {
    const content = [renderBody(record, "result"), renderAttachments(record, "attachments")];
    return renderTurn(author, null, h("div.bubble.answer", content));
  }
  return h(
    "div.failure",
    error &&
      h("p.failure-reason", { "data-state": state }, h("code", error.code), " ", error.message),
    state !== "answered" && renderRetryButton(record),
  );
}

export function renderTurn({ address, side, timestamp }, details, bubble) {
  const byline = h("div.byline", renderAddress(address), details, renderTime(timestamp));
  return h(
    "div.turn",
    { "data-side": side },
    renderAvatar(address),
    h("div.content", byline, bubble),
  );
}

/** `part` is "params" or "result". */
function renderBody(record, part) {
  const body = record[part];
  if (body) return h(body.is_json ? "pre.body" : "p.body", body.text);
  const saveButton = renderDownloadButton({ number: record.number, part }, "Save as a file");
  return h("p.body", "Too large to show here. ", saveButton);
}

/** Draws only the states in the history as reached. A direct link skips `accepted`. */
function renderTimeline(record) {
  const { state, queued_at, sent } = record;
  // The history of a received message starts at its arrival.
  const queuedStep = { state: "queued", ts: Math.min(queued_at, getStartTime(record)) };
  const steps = sent ? record.history : [queuedStep, ...record.history];
  const futureStates = isPending(record)
    ? STATE_SEQUENCE.slice(
        STATE_SEQUENCE.indexOf(state) + 1,
        record.no_reply ? -1 : undefined,
      ).filter((name) => name !== "accepted")
    : [];
  return h(
    "ol.timeline",
    { "aria-label": "Timeline" },
    steps.map((step, index) =>
      h(
        "li",
        { "data-state": step.state, title: formatExactTime(step.ts) },
        index > 0 && h("span.interval", formatDuration(step.ts - steps[index - 1].ts)),
        h("span.step", step.state),
      ),
    ),
    futureStates.map((name) =>
      h(
        "li.future",
        h("span.interval", h("span.visually-hidden", "not yet")),
        h("span.step", name),
      ),
    ),
  );
}
