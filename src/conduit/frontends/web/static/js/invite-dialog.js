// The dialog that creates an invitation code, and reports when that code has been used.

import { renderCommand, renderDialogHeader, renderError, renderInlineCode } from "./components.js";
import { call, directoryChanged } from "./connection.js";
import { $, h, render } from "./dom.js";
import { formatShortTime } from "./format.js";
import { throttle } from "./throttle.js";

const PUBLIC_BROKER_WARNING =
  "That is a public broker. It sees no names or text, but promises no uptime. " +
  "For your own, use `conduit invite --broker URL`.";

const dialog = $("#invite-dialog");
/** The state of the current opening of the dialog. A response to an earlier one is ignored. */
let current = null;

const renderContent = (...content) =>
  render(dialog, renderDialogHeader(h("h2", "Invite a node")), content);

export async function openInviteDialog() {
  const opening = (current = { invitationId: null });
  renderContent(h("p.hint", "Creating a code…"));
  dialog.showModal();
  try {
    const { id, code, expires, route, public_broker } = await call("invite");
    if (opening !== current) return;
    opening.invitationId = id;
    const terms = `It works once, until ${formatShortTime(expires)}, through ${route}.`;
    renderContent(
      h("p", "Run this on the other machine:"),
      renderCommand(`conduit join ${code}`),
      h("p.hint", `${terms} It grants full membership of your team.`),
      public_broker && h("p.warning", renderInlineCode(PUBLIC_BROKER_WARNING)),
    );
    $(".command button", dialog).focus();
  } catch (error) {
    if (opening === current) renderContent(renderError(error));
  }
}

const checkInvitation = throttle(async () => {
  const opening = current;
  if (!dialog.open || !opening.invitationId) return;
  const invitations = await call("invitations");
  const nodeName = invitations.find(({ id }) => id === opening.invitationId)?.used_by[0];
  if (!nodeName || opening !== current) return;
  renderContent(h("p.joined", { role: "status" }, `${nodeName} has joined the team.`));
});

directoryChanged.subscribe(() => checkInvitation({ immediate: true }));
