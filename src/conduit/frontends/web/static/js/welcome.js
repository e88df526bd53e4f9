// The first steps. They start on a node with no messages, and stay until the user dismisses them.

import { openAgentDialog } from "./agent-dialog.js";
import { renderCommand } from "./components.js";
import { directory } from "./directory.js";
import { h } from "./dom.js";
import { createEmitter } from "./events.js";
import { openInviteDialog } from "./invite-dialog.js";
import { openRoomDialog } from "./room-dialog.js";
import { navigate, view } from "./view-state.js";

export const welcome = {
  isActive: sessionStorage.getItem("welcome") === "true",
  hasMessages: false,
};
export const welcomeChanged = createEmitter();

function setActive(isActive) {
  welcome.isActive = isActive;
  sessionStorage.setItem("welcome", isActive);
}

export function updateWelcome({ hasMessages }) {
  if (welcome.hasMessages && hasMessages) return;
  welcome.hasMessages = hasMessages;
  document.body.toggleAttribute("data-empty", !hasMessages);
  if (!hasMessages) setActive(true);
  welcomeChanged.emit();
}

function getCompletedSteps() {
  const hasHandler = directory.agents.some((card) => card.served);
  return [hasHandler, welcome.hasMessages, directory.nodes.length > 1];
}

function dismissWelcome() {
  setActive(false);
  navigate({ pane: "threads", thread: "" });
}

/** Renders the row of the conversation list that leads back to the steps. */
export function renderWelcomeRow() {
  if (!welcome.isActive) return null;
  const onclick = () => navigate({ pane: "chat", thread: "", message: "", room: "" });
  const completedCount = getCompletedSteps().filter(Boolean).length;
  const attributes = { onclick, "aria-current": !view.thread && !view.room && "true" };
  const label = [h("b", "First steps"), h("span.hint", `${completedCount} of 3 done`)];
  return h("div.rows", h("button.row", attributes, h("span.line", label)));
}

export function renderWelcome() {
  const servedCard = directory.agents.find((card) => card.served);
  const completedSteps = getCompletedSteps();
  const steps = [
    [
      h("h3", "Make a command into an agent"),
      h("p", "It gets each message on stdin, and what it prints is the answer."),
      renderCommand("conduit serve shout --detach -- tr a-z A-Z"),
    ],
    [
      h("h3", "Ask it something"),
      renderCommand(servedCard?.example ?? "conduit ask --to shout hello"),
      servedCard &&
        h("button", { onclick: () => openAgentDialog(servedCard) }, `Try ${servedCard.name} here`),
    ],
    [
      h("h3", "Add another machine"),
      h("p", "One code pairs it, and its agents appear in the team."),
      h("button", { onclick: openInviteDialog }, "Get a code"),
    ],
  ];
  return h(
    "div.welcome",
    h("h2", "First steps"),
    h("p.lead", "Three steps. This page updates as you take them."),
    h(
      "ol",
      steps.map((content, index) => h("li", { "data-done": completedSteps[index] }, content)),
    ),
    welcome.hasMessages
      ? h("button.small", { onclick: dismissWelcome }, "Hide these steps")
      : h("button.small", { onclick: openRoomDialog }, "Or create a room"),
  );
}
