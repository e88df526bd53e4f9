// The messages of a chain, as a tree of the requests that handlers sent.

import {
  renderAddress,
  renderArrow,
  renderMoreButton,
  renderPreview,
  renderStateBadge,
} from "./components.js";
import { h } from "./dom.js";
import { createEmitter } from "./events.js";
import { formatDuration } from "./format.js";
import { LiveQuery } from "./live-query.js";
import { getStartTime } from "./records.js";
import { openThread } from "./view-state.js";

const PAGE_SIZE = 100;
const MAX_BODY_BYTES = 1024;
const queriesByChain = new Map();
// Most chains hold one message. They share this query until it finds a delegation.
const untrackedChainsQuery = new LiveQuery(PAGE_SIZE, updateQueries);
let visibleChains = new Set();

export const treesChanged = createEmitter();

/** Keeps the trees of the chains in `records` current, and stops following any other. */
export function trackChains(records) {
  visibleChains = new Set(records.map((record) => record.chain));
  updateQueries();
}

function updateQueries() {
  for (const [chain, query] of queriesByChain) {
    if (visibleChains.has(chain)) continue;
    query.setFilter(null);
    queriesByChain.delete(chain);
  }
  for (const { chain, hops } of untrackedChainsQuery.records ?? []) {
    if (hops === 0 || queriesByChain.has(chain) || !visibleChains.has(chain)) continue;
    const query = new LiveQuery(PAGE_SIZE, treesChanged.emit);
    // Oldest first, so that every page includes the ancestors of its messages.
    query.setFilter({ chain, oldest_first: true, most_bytes: MAX_BODY_BYTES });
    queriesByChain.set(chain, query);
  }
  const chains = [...visibleChains.difference(queriesByChain)];
  untrackedChainsQuery.setFilter(chains.length ? { chain: chains, most_bytes: 0 } : null);
}

/** Returns each record's children. The key null holds the roots. */
function groupByParent(records) {
  const childrenByParent = new Map([[null, []]]);
  const recordsById = new Map();
  for (const record of records) {
    // A parent is always an earlier record, so there is no cycle.
    childrenByParent.get(recordsById.get(record.parent) ?? null).push(record);
    childrenByParent.set(record, []);
    recordsById.set(record.request_id, record);
  }
  return childrenByParent;
}

export function renderDelegationTree(selectedRecord) {
  const query = queriesByChain.get(selectedRecord.chain);
  if (!query?.records) return null;
  const childrenByParent = groupByParent(query.records);

  function renderChildren(parent) {
    const items = childrenByParent.get(parent).map((record) => renderItem(record, !parent));
    return items.length > 0 && h("ul", items);
  }

  function renderItem(record, isRoot) {
    const duration = record.history.at(-1).ts - getStartTime(record);
    const isSelected = record.number === selectedRecord.number;
    return h(
      "li",
      { "data-key": record.number },
      isRoot && record.hops > 0 && h("p.hint", "Through messages that this node does not have:"),
      h(
        "button.hop",
        { onclick: () => openThread(record), "aria-current": isSelected && "true" },
        h(
          "span.line",
          isRoot && [renderAddress(record.from), renderArrow()],
          renderAddress(record.to),
        ),
        renderPreview(record),
        record.state === "answered" && h("span.hint", formatDuration(duration)),
        renderStateBadge(record),
      ),
      renderChildren(record),
    );
  }

  return h(
    "section.tree",
    h("h3", "Delegations"),
    renderChildren(null),
    renderMoreButton(query, "More delegations"),
  );
}
