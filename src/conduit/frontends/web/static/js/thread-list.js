// The list of conversations, with its search box and filters.

import {
  renderAddress,
  renderArrow,
  renderAvatar,
  renderMoreButton,
  renderPreview,
  renderStateBadge,
  renderTime,
  renderUnverifiedBadge,
} from "./components.js";
import { connection, statusChanged } from "./connection.js";
import { directory, directoryLoaded } from "./directory.js";
import { $, h, render } from "./dom.js";
import { getAgentName } from "./format.js";
import { LiveQuery } from "./live-query.js";
import { getStartTime, isLocalAddress } from "./records.js";
import { renderRoomRows } from "./rooms.js";
import { navigate, openThread, view, viewChanged } from "./view-state.js";
import { renderWelcomeRow, updateWelcome, welcome } from "./welcome.js";

const PAGE_SIZE = 60;
const SEARCH_DEBOUNCE_MS = 200;
const MAX_BODY_BYTES = 16384;
const STATE_FILTERS = { unread: { stuck: true }, unfinished: { unfinished: true } };
const form = $("#filters");
const query = new LiveQuery(PAGE_SIZE, handleRecords);
let searchTimer;

const hasFilters = () => Boolean(view.search.trim() || view.agent || view.recipient || view.state);

/** Returns the loaded records of `thread`, which remain available while the node is down. */
export const getListedRecords = (thread) =>
  query.records?.filter((record) => record.thread === thread) ?? [];

function applyView(changes) {
  if ("search" in changes && form.search.value !== view.search) form.search.value = view.search;
  renderFilters();
  query.setFilter({
    search: view.search.trim(),
    agent: view.agent,
    recipient: view.recipient,
    state: view.state in STATE_FILTERS ? "" : view.state,
    ...STATE_FILTERS[view.state],
    latest: !view.recipient, // A recipient's backlog lists every message, to match its count.
    rooms: hasFilters(), // Otherwise each room has one row of its own.
    most_bytes: MAX_BODY_BYTES,
  });
  renderList();
}

function updateEmptyState() {
  if (hasFilters() || !query.records || !directory.self) return;
  updateWelcome({ hasMessages: query.records.length > 0 || directory.rooms.length > 0 });
}

function handleRecords() {
  updateEmptyState();
  const newest = query.records.at(-1);
  // Only the first result selects itself: new messages must not replace what is being read.
  if (newest && !newest.room && !view.thread && !view.room && !welcome.isActive) {
    navigate({ thread: newest.thread, message: String(newest.number) }, { replace: true });
  }
  renderList();
}

function renderFilters() {
  const addresses = new Set([...directory.agents.map((card) => card.address), view.agent]);
  addresses.delete("");
  const options = [...addresses].map((address) => h("option", { "data-key": address }, address));
  render(form.agent, h("option", { value: "" }, "Any agent"), options);
  form.agent.value = view.agent;
  form.state.value = view.state;
  const onclick = () => navigate({ recipient: "", state: "" });
  render(
    $("#recipient-filter"),
    view.recipient &&
      h(
        "button.small",
        { type: "button", title: "Remove this filter", onclick },
        `To ${view.recipient} ✕`,
      ),
  );
}

function renderList() {
  const container = $("#thread-list");
  if (!query.records) {
    if (connection.status === "live" || connection.status === "connecting") return;
    render(container, h("p.empty", "The list loads when the node is available again."));
    return;
  }
  // A post is stored once for its room and once for each member, so list one match for a room.
  const groups = Map.groupBy(query.records.toReversed(), ({ room, number }) => room ?? number);
  const records = [...groups.values()].map(([record]) => record);
  const isSelected = ({ thread, number }) =>
    thread === view.thread && (query.filter.latest || String(number) === view.message);
  const tabStop = records.find(isSelected) ?? records[0];
  render(
    container,
    !hasFilters() && [renderWelcomeRow(), renderRoomRows()],
    h(
      "ul.rows",
      records.map((record) => renderRow(record, isSelected(record), record === tabStop)),
    ),
    records.length === 0 &&
      (hasFilters() || directory.rooms.length === 0) &&
      h("p.empty", hasFilters() ? "No message matches." : "No messages yet."),
    renderMoreButton(query, "Older conversations"),
  );
}

const renderShortAddress = (address) =>
  isLocalAddress(address) ? getAgentName(address) : renderAddress(address);

function renderRow(record, isSelected, isTabStop) {
  const { thread, number, from, to, hops } = record;
  const participants = record.room ?? [
    renderShortAddress(from),
    renderArrow(),
    renderShortAddress(to),
  ];
  return h(
    "li",
    { "data-key": query.filter.latest ? thread : number },
    h(
      "button.row.thread",
      {
        onclick: () => openThread(record),
        "aria-current": isSelected && "true",
        tabindex: isTabStop ? 0 : -1, // The arrow keys reach the other rows.
      },
      renderAvatar(to),
      h(
        "span.lines",
        h(
          "span.line",
          h("span.participants.address", { title: `${from} to ${to}` }, participants),
          hops > 0 &&
            h(
              "span.tag",
              record.question?.request_id === record.request_id ? "question" : "delegated",
            ),
          renderUnverifiedBadge(record),
          renderTime(getStartTime(record)),
        ),
        h("span.line", renderPreview(record), renderStateBadge(record)),
      ),
    ),
  );
}

function applySearch() {
  // Refining a search replaces its history entry, so Back skips the intermediate keystrokes.
  navigate({ search: form.search.value }, { replace: Boolean(view.search) });
}

form.onsubmit = (event) => event.preventDefault();
form.search.oninput = () => {
  clearTimeout(searchTimer);
  searchTimer = setTimeout(applySearch, SEARCH_DEBOUNCE_MS);
};
form.agent.onchange = () => navigate({ agent: form.agent.value });
form.state.onchange = () => navigate({ state: form.state.value });

directoryLoaded.subscribe(() => {
  render($("#scope"), `Only what ${directory.self.node} sent and received`);
  updateEmptyState();
  renderFilters();
  renderList();
});
viewChanged.subscribe(applyView);
statusChanged.subscribe(renderList);
