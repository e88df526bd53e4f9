// The map: this node on the left, its links in the middle, and their endpoints on the right.

import { h } from "./dom.js";
import { formatCount, formatDuration } from "./format.js";

const ROW_HEIGHT = 48;
const MAP_WIDTH = 308;
const [SELF_X, LINK_X, ENDPOINT_X] = [28, 116, 198];
const LINK_WIDTH = 72;
// Any other kind of connection is a bridge.
const LINK_LABELS = { mqtt: "broker", listen: "listener", direct: "direct", command: "pipe" };

const truncate = (text, maxLength) =>
  text.length > maxLength ? `${text.slice(0, maxLength - 1)}…` : text;

export function renderTeamMap({ links, nodes: [self, ...peers], agents }) {
  const routes = buildRoutes(links, peers, agents);
  let rowCount = 0;
  for (const route of routes) {
    const rowSpan = Math.max(route.endpoints.length, 1);
    route.top = (rowCount + 0.5) * ROW_HEIGHT + 8;
    route.y = route.top + ((rowSpan - 1) * ROW_HEIGHT) / 2;
    rowCount += rowSpan;
  }
  const height = Math.max(rowCount * ROW_HEIGHT + 16, 104);
  const offsetY = (height - rowCount * ROW_HEIGHT - 16) / 2;
  const selfY = rowCount ? Math.min(height / 2, 4 * ROW_HEIGHT) : 38;
  return h(
    "svg.map",
    { viewBox: `0 0 ${MAP_WIDTH} ${height}`, role: "group", "aria-label": "Map of the team" },
    h(
      "g",
      { transform: `translate(0 ${offsetY})` },
      routes.map((route) => renderRoute(route, selfY - offsetY)),
    ),
    rowCount === 0 && renderPlaceholder(selfY),
    h(
      "g.self",
      h("title", `${self.name} (this node), key ${self.fingerprint}`),
      h("circle.halo", { cx: SELF_X, cy: selfY, r: 14 }),
      h("circle", { cx: SELF_X, cy: selfY, r: 8 }),
      h("text.name", { x: SELF_X, y: selfY + 30 }, truncate(self.name, 9)),
      h("text.detail", { x: SELF_X, y: selfY + 44 }, "this node"),
    ),
  );
}

/** Returns one route for each link, bridge or relay, with the endpoints that it reaches. */
function buildRoutes(links, peers, agents) {
  const routes = links.map((link) => ({
    address: link.address,
    label: LINK_LABELS[link.kind] ?? link.kind,
    isBridge: !(link.kind in LINK_LABELS),
    isUp: link.up,
    endpoints: link.kind in LINK_LABELS ? [] : [buildBridgeEndpoint(link, agents)],
  }));
  for (const peer of peers) {
    const address = peer.links[0] ?? "no link";
    let route = routes.find((route) => !route.isBridge && route.address === address);
    if (!route) {
      const label = peer.path === "direct" ? "direct" : address;
      route = { address, label, isUnconfigured: true, endpoints: [] };
      routes.push(route);
    }
    if (route.isUnconfigured) route.isUp ||= peer.online;
    route.endpoints.push(buildPeerEndpoint(peer));
  }
  return routes;
}

function buildPeerEndpoint({ name, online, rtt_ms, role, fingerprint }) {
  const latency = online ? formatDuration(rtt_ms / 1000) : "offline";
  const title = `${name}, key ${fingerprint}${online ? `, round trip ${latency}` : ""}`;
  const detail = role === "member" ? latency : `${latency} · ${role}`;
  return { name, isUp: online, title, detail };
}

function buildBridgeEndpoint({ name, up, address }, agents) {
  const agentCount = formatCount(agents.filter((card) => card.node === name).length, "agent");
  const detail = `bridge · ${up ? agentCount : "down"}`;
  return { name, isUp: up, title: `A bridge to ${address}`, detail };
}

function renderRoute({ address, label, isUp, endpoints, top, y }, selfY) {
  const [left, right] = [LINK_X - LINK_WIDTH / 2, LINK_X + LINK_WIDTH / 2];
  return h(
    "g.route",
    { "data-up": String(Boolean(isUp)) },
    renderCurve(SELF_X + 14, selfY, left, y),
    endpoints.map((endpoint, index) => {
      const endpointY = top + index * ROW_HEIGHT;
      return h(
        "g.endpoint",
        { "data-up": String(endpoint.isUp), "data-key": endpoint.name },
        h("title", endpoint.title),
        renderCurve(right, y, ENDPOINT_X - 6, endpointY),
        h("circle", { cx: ENDPOINT_X, cy: endpointY, r: 6 }),
        h("text.name", { x: ENDPOINT_X + 14, y: endpointY - 1 }, truncate(endpoint.name, 13)),
        h("text.detail", { x: ENDPOINT_X + 14, y: endpointY + 13 }, endpoint.detail),
      );
    }),
    h(
      "g.link",
      h("title", `${address}: ${isUp ? "up" : "down"}`),
      h("rect", { x: left, y: y - 11, width: LINK_WIDTH, height: 22, rx: 11 }),
      h("text", { x: LINK_X, y: y + 4 }, truncate(label, 12)),
    ),
  );
}

function renderPlaceholder(y) {
  return h(
    "g.placeholder",
    renderCurve(SELF_X + 14, y, LINK_X, y),
    h("circle", { cx: LINK_X + 6, cy: y, r: 6 }),
    h("text", { x: LINK_X + 20, y: y + 4 }, "A node you invite appears here"),
  );
}

function renderCurve(x1, y1, x2, y2) {
  const middleX = (x1 + x2) / 2;
  return h("path", { d: `M${x1} ${y1}C${middleX} ${y1} ${middleX} ${y2} ${x2} ${y2}` });
}
