// The entry point, and page-wide behavior: theme, tabs, keyboard shortcuts and double clicks.

import { connect } from "./connection.js";
import { $ } from "./dom.js";
import { openInviteDialog } from "./invite-dialog.js";
import "./needs-you.js";
import { openRoomDialog } from "./room-dialog.js";
import "./stuck-list.js";
import "./team-pane.js";
import "./thread-list.js";
import { closeThread } from "./thread-pane.js";
import { navigate, view, viewChanged } from "./view-state.js";

const FOCUS_STEP_BY_KEY = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1 };
const root = document.documentElement;

function toggleTheme() {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = localStorage.theme =
    (root.dataset.theme || systemTheme) === "dark" ? "light" : "dark";
}

function renderActivePane() {
  const previousPane = document.body.dataset.pane;
  document.body.dataset.pane = view.pane;
  for (const tab of $("#tabs").children) {
    tab.setAttribute("aria-pressed", (tab.value === "team") === (view.pane === "team"));
  }
  // A narrow screen has just hidden the focused element.
  if (previousPane !== view.pane && !$(`#${previousPane}`).checkVisibility()) {
    $(`#${view.pane}`).focus();
  }
}

function handleShortcut(event) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || $("dialog[open]")) return;
  const leavesSearch = key === "ArrowDown" && target === $("#filters").search;
  if (target.matches("input, select, textarea") && !leavesSearch) return;
  const movesFocus = leavesSearch || key.length === 1 || target.matches(".row");
  if (key === "/") {
    if (!$("#threads").checkVisibility()) navigate({ pane: "threads" });
    $("#filters").search.focus();
  } else if (key === "Escape") {
    closeThread();
  } else if (key in FOCUS_STEP_BY_KEY && movesFocus) {
    moveFocus(target, FOCUS_STEP_BY_KEY[key]);
  } else {
    return;
  }
  event.preventDefault();
}

function moveFocus(currentElement, step) {
  const rows = [...(currentElement.closest("#team") ?? $("#thread-list")).querySelectorAll(".row")];
  rows[Math.max(rows.indexOf(currentElement) + step, 0)]?.focus();
}

/**
 * Drops the second click of a double click, and a held Enter, on buttons. The first can finish
 * before the second, which would repeat the action or hit the button that replaced the first.
 */
function dropRepeatedActivation(event) {
  const isRepeat =
    event.type === "click" ? event.detail > 1 : event.repeat && event.key === "Enter";
  if (isRepeat && event.target.closest("button:not([data-repeatable])")) {
    event.preventDefault();
    event.stopPropagation();
  }
}

root.dataset.theme = localStorage.theme ?? "";
$("#theme").onclick = toggleTheme;
$("#invite").onclick = openInviteDialog;
$("#new-room").onclick = openRoomDialog;
$("#tabs").onclick = ({ target }) => target.value && navigate({ pane: target.value });
document.addEventListener("keydown", handleShortcut);
for (const type of ["click", "keydown"]) addEventListener(type, dropRepeatedActivation, true);
viewChanged.subscribe(renderActivePane);
viewChanged.emit(view);
connect();
