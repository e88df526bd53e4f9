// The dialog that creates a room, with the page's agent as its first member.

import { renderDialogHeader, renderError } from "./components.js";
import { call } from "./connection.js";
import { directory } from "./directory.js";
import { $, h, render } from "./dom.js";
import { openRoom } from "./view-state.js";

const dialog = $("#room-dialog");

export function openRoomDialog() {
  if (!directory.self) return;
  renderContent();
  $("form", dialog).reset();
  dialog.showModal();
  $("input", dialog).focus();
}

function renderContent(error = null) {
  const attributes = {
    name: "room",
    required: true,
    autocomplete: "off",
    "aria-invalid": error && "true",
  };
  render(
    dialog,
    renderDialogHeader(h("h2", "New room")),
    h(
      "form",
      { onsubmit: createRoom },
      h("label", h("span.caption", "Name"), h("input", attributes)),
      h("div.outcome", error && renderError(error)),
      h(
        "footer",
        h("span.hint", `${directory.self.address} is its first member.`),
        h("button.primary", "Create"),
      ),
    ),
  );
}

/** Repeating the call changes nothing, so a second submission is harmless. */
async function createRoom(event) {
  event.preventDefault();
  try {
    const { address } = await call("room.create", { name: event.target.room.value });
    dialog.close();
    openRoom(address);
  } catch (error) {
    renderContent(error);
  }
}
