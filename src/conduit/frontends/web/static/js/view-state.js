// The visible pane, filters and selection. The URL fragment stores them, so reload and Back work.

import { createEmitter } from "./events.js";

const DEFAULTS = {
  pane: "threads", // The pane that a narrow screen shows: threads, chat or team.
  search: "",
  agent: "",
  recipient: "",
  state: "",
  thread: "",
  message: "", // The number of the selected message in `thread`.
  room: "",
};

export const view = { ...DEFAULTS };
export const viewChanged = createEmitter();

/** Applies `changes` as a new history entry, or to the current entry if `replace` is set. */
export function navigate(changes, { replace = false } = {}) {
  Object.assign(view, changes);
  const url = formatUrl();
  if (url !== location.pathname + location.hash) {
    history[replace ? "replaceState" : "pushState"](null, "", url);
  }
  viewChanged.emit(changes);
}

export const openRoom = (room) => navigate({ pane: "chat", thread: "", message: "", room });

export function openThread({ thread, number, room }) {
  if (room) return openRoom(room);
  navigate({ pane: "chat", thread, message: String(number), room: "" });
}

/** Lists the messages to `recipient` whose `state` is "unread" or "unfinished". */
export function showBacklog(recipient, state) {
  navigate({ pane: "threads", search: "", agent: "", recipient, state });
}

function formatUrl() {
  const entries = Object.entries(view).filter(([name, value]) => value !== DEFAULTS[name]);
  return entries.length ? `/#${new URLSearchParams(entries)}` : "/";
}

/** Reads the view from the URL. Moves a token to session storage, and returns whether it did. */
function loadFromUrl() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  if (parameters.has("token")) sessionStorage.setItem("token", parameters.get("token"));
  for (const name in DEFAULTS) view[name] = parameters.get(name) ?? DEFAULTS[name];
  if (!["chat", "team"].includes(view.pane)) view.pane = DEFAULTS.pane;
  history.replaceState(null, "", formatUrl());
  return parameters.has("token");
}

addEventListener("popstate", () => {
  // A new address on the same port changes only the fragment, so the browser does not reload.
  if (loadFromUrl()) location.reload();
  else viewChanged.emit(view);
});

loadFromUrl();
