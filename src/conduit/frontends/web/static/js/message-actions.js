// The controls that act on a message: reply, choose, decline, dismiss, cancel and retry.

import { renderComposer } from "./composer.js";
import { call } from "./connection.js";
import { h } from "./dom.js";
import { getAgentName } from "./format.js";
import { showError } from "./notice.js";
import { getSentMessageFields, isLocalAddress } from "./records.js";
import { openThread } from "./view-state.js";

/** The keys of the messages with an action in flight. */
const busyKeys = new Set();

const getMessageKey = ({ number, request_id }) => number ?? request_id;

export function renderActionButton(selector, label, message, action, title = null) {
  const key = getMessageKey(message);
  async function onclick() {
    if (busyKeys.has(key)) return;
    busyKeys.add(key);
    await action().catch(showError);
    busyKeys.delete(key);
  }
  return h(selector, { onclick, title, "data-key": `${key} ${label}` }, label);
}

/** Renders the controls that answer `record`. Each `location` has its own draft. */
export function renderReplyControls(record, location) {
  const { number, request_id, from, to, question, awaited, state, no_reply } = record;
  const target = { number, request_id, as: getAgentName(to) };
  const choices = question?.request_id === request_id ? question.choices : [];
  const markRead = () => call("mark_read", { numbers: [number], as: target.as });
  const error = { code: "declined", message: `${to} declined this request.` };
  const decline = () => call("reply", { ...target, error });
  return h(
    "div.reply-controls",
    (!no_reply || record.room) &&
      renderAnswerInput(target, choices, `Reply to ${record.room ?? from} as ${to}`, location),
    state === "delivered" && !awaited
      ? renderActionButton("button.secondary", "Mark as read", target, markRead)
      : renderActionButton("button.secondary", "Decline", target, decline),
  );
}

/** Renders the question that the handler of `record` has asked its sender, if there is one. */
export function renderOpenQuestion({ question, request_id, from, to }) {
  if (!question || question.request_id === request_id || !isLocalAddress(from)) return null;
  const target = { request_id: question.request_id, as: getAgentName(from) };
  return h(
    "div.question",
    { "data-key": question.request_id },
    h("p.body", question.text),
    renderAnswerInput(target, question.choices, `Reply to ${to} as ${from}`, "question"),
  );
}

function renderAnswerInput(target, choices, label, location) {
  const sendReply = (fields) => call("reply", { ...target, ...fields });
  const renderChoice = ({ label, value }) =>
    renderActionButton("button.choice", label, target, () => sendReply({ result: value }));
  if (choices.length > 0) return h("div.choices", choices.map(renderChoice));
  return renderComposer({
    draftKey: `${location} reply ${getMessageKey(target)}`,
    label,
    submitLabel: "Reply",
    onSubmit: ({ text, uploads }) => sendReply({ result: text, uploads }),
  });
}

/** Only the sender can cancel a message, and only the recipient can confirm the cancellation. */
export function renderCancelButton(record, onCancelled = () => {}) {
  if (!record.sent) return null;
  if (record.withdrawn) return h("span.hint", "Cancel requested");
  const cancel = () => call("cancel", getSentMessageFields(record)).then(onCancelled);
  return renderActionButton("button.small.cancel", "Cancel", record, cancel);
}

export function renderRetryButton(record) {
  const retry = () => call("retry", getSentMessageFields(record)).then(openThread);
  const title = "Send the same content again, under a new id";
  return record.sent && renderActionButton("button.small", "Retry", record, retry, title);
}
