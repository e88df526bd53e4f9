// The selected thread: its messages, their delegation trees, and a composer that continues it.

import { openAgentDialog } from "./agent-dialog.js";
import { renderAddress, renderMoreButton } from "./components.js";
import { renderComposer } from "./composer.js";
import { connection, statusChanged } from "./connection.js";
import { renderDelegationTree, trackChains, treesChanged } from "./delegation-tree.js";
import { directory, directoryLoaded, findCard } from "./directory.js";
import { $, h, render } from "./dom.js";
import { LiveQuery } from "./live-query.js";
import { renderExchange } from "./message.js";
import { acceptsReply } from "./records.js";
import { outputChanged, sendMessage } from "./sent-messages.js";
import { getListedRecords } from "./thread-list.js";
import { navigate, view, viewChanged } from "./view-state.js";
import { renderWelcome, welcome, welcomeChanged } from "./welcome.js";

const PAGE_SIZE = 40;
const MAX_HEADER_PARTICIPANTS = 4;
const AUTOSCROLL_MARGIN_PX = 60;
const pane = $("#chat");
const query = new LiveQuery(PAGE_SIZE, handleRecords);
let scrollTargetNumber = null;

export function closeThread() {
  if (view.pane !== "threads") navigate({ pane: "threads" });
  $("#thread-list [aria-current]")?.focus();
}

export const isScrolledToEnd = () =>
  pane.scrollHeight - pane.scrollTop - pane.clientHeight < AUTOSCROLL_MARGIN_PX;

function applyView(changes) {
  if (!("thread" in changes)) return;
  scrollTargetNumber = Number(view.message) || null;
  query.setFilter(view.thread ? { thread: view.thread } : null);
  if (!view.thread) trackChains([]);
  if (query.records) handleRecords();
  else renderPane();
}

function handleRecords() {
  const { records, hasMore } = query;
  if (scrollTargetNumber && hasMore && scrollTargetNumber < records[0].number) {
    // The target precedes the newest page, so load the page that ends with it.
    query.setFilter({ thread: view.thread, before: scrollTargetNumber + 1 });
    return;
  }
  trackChains(records);
  renderPane();
}

function showLatestMessages() {
  navigate({ thread: view.thread, message: "" }, { replace: true });
}

export function renderPaneHeader(title, detail = null) {
  const attributes = { onclick: closeThread, "aria-label": "Back to conversations" };
  return h("header", h("button.quiet.back", attributes, "←"), h("h2", title), detail);
}

function renderPane() {
  if (view.room) return;
  if (!view.thread) {
    render(pane, welcome.isActive && directory.self && renderWelcome());
    return;
  }
  const isLoading = connection.status === "live" || connection.status === "connecting";
  if (!query.records && isLoading) return;
  const records = query.records ?? getListedRecords(view.thread);
  const participants = [...new Set(records.flatMap(({ from, to }) => [from, to]))];
  const ownAddress = participants.includes(directory.self?.address)
    ? directory.self.address
    : participants[0];
  const getSide = (address) => (address === ownAddress ? "right" : "left");
  const firstByChain = new Map(records.toReversed().map((record) => [record.chain, record]));
  const renderTree = (record) =>
    firstByChain.get(record.chain) === record && renderDelegationTree(record);
  const wasAtEnd = isScrolledToEnd();
  const isLatestPage = query.records && !query.filter.before;

  render(
    pane,
    renderPaneHeader(
      participants
        .slice(0, MAX_HEADER_PARTICIPANTS)
        .map((address, index) => [index > 0 && ", ", renderAddress(address)]),
      h("code.hint", { title: "The thread's id" }, view.thread),
    ),
    h(
      "div.messages",
      { "data-key": view.thread },
      renderMoreButton(query, "Earlier messages"),
      records.map((record) => renderExchange(record, getSide, renderTree(record))),
      !query.records && h("p.empty", "The full thread loads when the node is available again."),
      query.records?.length === 0 && h("p.empty", "This node has no message of this thread."),
      query.filter?.before && h("button.more", { onclick: showLatestMessages }, "Latest messages"),
    ),
    isLatestPage && records.length > 0 && directory.self && renderContinuation(records.at(-1)),
  );
  if (scrollTargetNumber) $(`.exchange[data-key="${scrollTargetNumber}"]`, pane)?.scrollIntoView();
  else if (wasAtEnd && records.length > 1) pane.scrollTop = pane.scrollHeight;
  if (query.records) scrollTargetNumber = null;
}

/** Renders the controls that send a new message in the thread of `lastRecord`. */
function renderContinuation(lastRecord) {
  const { from, to, request_id, thread } = lastRecord;
  const ownAddress = directory.self.address;
  if (acceptsReply(lastRecord) && from !== ownAddress) return null; // It has its own reply box.
  const recipient = to === ownAddress ? from : to;
  const card = findCard(recipient);
  const acceptsText = !card || card.any_method || "message" in card.methods;
  const onclick = () => openAgentDialog(card, { replyTo: request_id });
  const callButton =
    Object.keys(card?.methods ?? {}).some((name) => name !== "message") &&
    h("button.small", { type: "button", onclick }, `Call a method of ${recipient}…`);
  const composer =
    acceptsText &&
    renderComposer({
      draftKey: `thread ${thread}`,
      label: `Message ${recipient} as ${ownAddress}`,
      submitLabel: "Send",
      onSubmit: ({ text, uploads, requestId }) =>
        sendMessage({
          to: recipient,
          params: JSON.stringify({ text }),
          reply_to: request_id,
          request_id: requestId,
          uploads,
        }),
    });
  return h("footer.continuation", composer, callButton);
}

viewChanged.subscribe(applyView);
for (const emitter of [
  directoryLoaded,
  statusChanged,
  outputChanged,
  treesChanged,
  welcomeChanged,
]) {
  emitter.subscribe(renderPane);
}
