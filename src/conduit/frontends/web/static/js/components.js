// Small stateless components that several panes share.

import { h } from "./dom.js";
import { formatExactTime, formatShortTime, getAgentName, getNodeName } from "./format.js";

const TINT_COUNT = 6;
const MAX_PREVIEW_LENGTH = 300;
const COPIED_LABEL_MS = 1500;

export function renderAvatar(address, isOnline) {
  const characters = [...address];
  const hash = characters.reduce(
    (sum, character) => (sum * 31 + character.codePointAt(0)) % 9973,
    0,
  );
  const attributes = { "data-tint": hash % TINT_COUNT, "data-online": isOnline?.toString() };
  return h("span.avatar", { ...attributes, "aria-hidden": "true" }, characters[0]);
}

export function renderAddress(address) {
  const nodeName = getNodeName(address);
  return h("span.address", getAgentName(address), nodeName && h("span.node-name", `@${nodeName}`));
}

export const renderArrow = () => h("span.arrow", { role: "img", "aria-label": "to" }, "→");

export const renderTime = (timestamp, prefix = "") =>
  h("time", { title: formatExactTime(timestamp) }, prefix + formatShortTime(timestamp));

export const renderUnverifiedBadge = ({ verified }) =>
  !verified && h("span.unverified", "unverified");

export function renderStateBadge({ state, error }) {
  const suffix = error?.code === "unconfirmed" ? ", unconfirmed" : "";
  return h("span.state", { "data-state": state }, state + suffix);
}

export function renderPreview({ method, params }) {
  const text =
    params?.text.slice(0, MAX_PREVIEW_LENGTH).replace(/\s+/g, " ") ?? "(a large message)";
  return h("span.preview", method !== "message" && h("b", `${method} `), text);
}

/** Renders `text` with each span between backticks as code. */
export function renderInlineCode(text) {
  return text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
}

export const renderError = ({ message }) =>
  h("p.error", { role: "alert" }, renderInlineCode(message));

export function renderCommand(text) {
  async function copyCommand({ currentTarget: button }) {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
      setTimeout(() => (button.textContent = "Copy"), COPIED_LABEL_MS);
    } catch {
      getSelection().selectAllChildren(button.previousSibling);
    }
  }
  const copyButton = h("button.small", { type: "button", onclick: copyCommand }, "Copy");
  return h("div.command", h("code", text), copyButton);
}

export function renderDialogHeader(...title) {
  const onclick = (event) => event.target.closest("dialog").close();
  return h("header", title, h("button.quiet", { "aria-label": "Close", onclick }, "✕"));
}

export const renderMoreButton = (query, label) =>
  query.hasMore && h("button.more", { onclick: () => query.loadMore() }, label);
