// The Team pane: the map, failed links and the agents.

import { openAgentDialog } from "./agent-dialog.js";
import { renderAddress, renderAvatar, renderInlineCode } from "./components.js";
import { directory, directoryLoaded } from "./directory.js";
import { $, h, render } from "./dom.js";
import { formatCount, formatDuration } from "./format.js";
import { renderTeamMap } from "./team-map.js";
import { showBacklog } from "./view-state.js";

const MAX_LISTED_METHODS = 4;

const isDescribed = (card) => Boolean(card.served || card.description);

function renderPane() {
  const { links, nodes, agents } = directory;
  const onlineCount = nodes.filter((node) => node.online).length;
  const failedLinks = links.filter((link) => !link.up);
  const sortedCards = agents.toSorted((a, b) => isDescribed(b) - isDescribed(a));
  render(
    $("#team"),
    h(
      "header",
      h("h2", "Team"),
      h("p.hint", `${onlineCount} of ${formatCount(nodes.length, "node")} online`),
    ),
    h("div.chart", renderTeamMap(directory)),
    nodes.length > 1 &&
      h("details.paths", h("summary", "Paths"), h("ul", nodes.slice(1).map(renderPath))),
    failedLinks.map(({ name, error }) =>
      h("p.error", h("b", `${name} is down. `), renderInlineCode(error?.message ?? "")),
    ),
    h(
      "div.heading",
      h("h2", "Agents ", h("span.count", agents.length)),
      h("p.hint", "Select one to call it"),
    ),
    h("ul.rows", sortedCards.map(renderAgentRow)),
  );
}

function renderPath({ name, path, path_reason, rtt_ms }) {
  const summary = path ? `${path}, round trip ${formatDuration(rtt_ms / 1000)}` : "offline";
  const reason = path && path_reason && h("p.hint", `Not direct: ${path_reason}`);
  return h("li", { "data-key": name }, h("b", name), ` ${summary}`, reason);
}

function renderActivity({ online, activity, queue_depth }) {
  if (!online) return h("span.hint", "offline");
  if (activity !== "working" && activity !== "blocked") return h("span.visually-hidden", "online");
  const queued = queue_depth > 0 ? `, ${queue_depth.toLocaleString()} queued` : "";
  return h("span.activity", { "data-activity": activity }, activity + queued);
}

function renderAgentRow(card) {
  const { address, online, description, unread } = card;
  const methodNames = Object.keys(card.methods).slice(0, MAX_LISTED_METHODS);
  const methodChips = methodNames.map((name) => h("code", name));
  return h(
    "li.agent-item",
    { "data-key": address },
    h(
      "button.row.agent",
      { onclick: () => openAgentDialog(card), title: `See the card of ${address}, and call it` },
      renderAvatar(address, online),
      h(
        "span.lines",
        h("span.line", renderAddress(address), renderActivity(card)),
        description && h("span.preview", description),
        methodChips.length > 0 && h("span.chips", methodChips),
      ),
    ),
    unread > 0 &&
      h(
        "button.unread",
        {
          onclick: () => showBacklog(address, "unread"),
          title: `List what ${address} has not read`,
        },
        `${unread.toLocaleString()} unread`,
      ),
  );
}

directoryLoaded.subscribe(renderPane);
