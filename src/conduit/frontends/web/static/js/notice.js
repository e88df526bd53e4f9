// The connection indicator, and the banner for errors that belong to no form.

import { renderInlineCode } from "./components.js";
import { connection, statusChanged } from "./connection.js";
import { $, h, render } from "./dom.js";

const STATUS_MESSAGES = {
  stopped: "The node is not running, so this is its last known state. To start it: `conduit up`",
  unreachable: "`conduit ui` has stopped, so this is the last known state. Run it again.",
  unauthorized: "This page needs its token. Open the whole address that `conduit ui` printed.",
};

export function showError({ message }) {
  const dismissButton = h("button.small", { onclick: renderStatus }, "Dismiss");
  render($("#notice"), h("p.notice", h("span", renderInlineCode(message)), dismissButton));
}

function renderStatus() {
  const { status, errorMessage } = connection;
  const message = errorMessage ?? STATUS_MESSAGES[status];
  document.body.dataset.status = status;
  render($("#connection"), status === "live" ? "Live" : "Not live");
  render($("#notice"), message && h("p.notice", h("span", renderInlineCode(message))));
}

statusChanged.subscribe(renderStatus);
