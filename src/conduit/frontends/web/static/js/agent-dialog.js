// An agent's card, a form for each of its methods, and the live outcome of a call.

import { renderFilePicker, uploadFiles } from "./attachments.js";
import { renderAddress, renderAvatar, renderDialogHeader, renderError } from "./components.js";
import { submitOnEnter } from "./composer.js";
import { generateRequestId } from "./connection.js";
import { $, h, render } from "./dom.js";
import { LiveQuery } from "./live-query.js";
import { renderOpenQuestion } from "./message-actions.js";
import { renderDeliveryStatus, renderOutcome } from "./message.js";
import { showError } from "./notice.js";
import { isPending } from "./records.js";
import { ParamsForm } from "./schema-form.js";
import { outputChanged, sendMessage } from "./sent-messages.js";
import { openThread, viewChanged } from "./view-state.js";

const dialog = $("#agent-dialog");
const formContainer = h("div.call");
let activeForm = null;

/** `replyTo` is the id of a message whose thread the call continues. */
export function openAgentDialog(card, { replyTo = "" } = {}) {
  const { address, online, description, methods, any_method } = card;
  const methodNames = [...new Set([...Object.keys(methods), ...(any_method ? ["message"] : [])])];
  const methodSelect = h(
    "select",
    methodNames.map((name) => h("option", { value: name }, name)),
  );
  const methodDescription = h("span.hint");

  function selectMethod() {
    methodDescription.textContent = methods[methodSelect.value]?.description ?? "";
    setActiveForm(new CallForm(card, methodSelect.value, replyTo));
  }

  methodSelect.onchange = selectMethod;
  dialog.replaceChildren(
    renderDialogHeader(
      renderAvatar(address, online),
      h("h2", renderAddress(address)),
      h("span.hint", online ? "online" : "offline"),
    ),
    h("div.card", description && h("p", description), renderCardDetails(card)),
    h("label.method-select", h("span.caption", "Method"), methodSelect, methodDescription),
    formContainer,
  );
  selectMethod();
  dialog.showModal();
  const controls = [...dialog.querySelectorAll(".params :is(input, textarea, select), .primary")];
  controls.find((control) => control.checkVisibility()).focus();
}

function setActiveForm(form) {
  activeForm?.dispose();
  activeForm = form;
  formContainer.replaceChildren(...(form?.elements ?? []));
}

function renderCardDetails({ agent_type, capabilities, metadata_json, verified }) {
  const details = [
    ["Type", agent_type],
    ["Capabilities", capabilities.join(", ")],
    ["Metadata", metadata_json && h("code", metadata_json)],
    ["Identity", !verified && "Unverified: anyone could be using this name."],
  ].filter(([, value]) => value);
  const items = details.map(([name, value]) => [h("dt", name), h("dd", value)]);
  return items.length > 0 && h("dl", items);
}

/** The form of one method. It owns its outcome, so no other form can show that outcome. */
class CallForm {
  elements;
  #messageFields;
  #params;
  #files = [];
  /** Changes only with the form's content, so the node drops a repeated submission. */
  #requestId = generateRequestId();
  #isSubmitting = false;
  #footer = h("footer");
  #outcome = h("div.outcome", { "aria-live": "polite" });
  #query = new LiveQuery(1, () => this.renderOutcome({ scroll: true }));

  constructor({ address, methods }, method, replyTo) {
    this.#messageFields = { to: address, method, reply_to: replyTo };
    this.#params = new ParamsForm(method, methods[method]?.params_json);
    const onsubmit = (event) => {
      event.preventDefault();
      this.#submit();
    };
    const oninput = () => (this.#requestId = generateRequestId());
    const attributes = { onsubmit, oninput, onkeydown: submitOnEnter };
    this.elements = [h("form", attributes, this.#params.element, this.#footer), this.#outcome];
    this.#renderFooter();
  }

  dispose() {
    this.#query.setFilter(null);
  }

  #renderFooter() {
    const setFiles = (files) => {
      this.#files = files;
      this.#requestId = generateRequestId();
      this.#renderFooter();
    };
    render(
      this.#footer,
      h("span.hint", "This sends a real message."),
      renderFilePicker(this.#files, setFiles),
      h("button.primary", { "aria-disabled": this.#isSubmitting && "true" }, "Send"),
    );
  }

  async #submit() {
    if (this.#isSubmitting) return;
    const params = this.#params.readJson();
    if (params === null) return this.#clearOutcome();
    const request_id = this.#requestId;
    if (this.#query.records?.[0]?.request_id === request_id)
      return this.renderOutcome({ scroll: true });
    this.#isSubmitting = true;
    this.#clearOutcome();
    this.#renderFooter();
    try {
      const uploads = await uploadFiles(this.#files);
      const { number } = await sendMessage({ ...this.#messageFields, params, request_id, uploads });
      if (activeForm === this) this.#query.setFilter({ numbers: [number] });
    } catch (error) {
      this.#showSendError(error);
    }
    this.#isSubmitting = false;
    this.#renderFooter();
  }

  #clearOutcome() {
    this.#query.setFilter(null);
    render(this.#outcome);
  }

  #showSendError(error) {
    if (activeForm !== this) return showError(error);
    if (error.field) return this.#params.showFieldError(error.field.path, error.field.message);
    render(this.#outcome, renderError(error));
    this.#outcome.scrollIntoView({ block: "nearest" });
  }

  renderOutcome({ scroll = false } = {}) {
    const record = this.#query.records?.[0];
    if (!record) return;
    const sendAgain = () => {
      this.#requestId = generateRequestId();
      this.#submit();
    };
    render(
      this.#outcome,
      renderDeliveryStatus(record),
      renderOutcome(record, "left"),
      renderOpenQuestion(record),
      h(
        "div.outcome-actions",
        h("button.link", { onclick: () => openThread(record) }, "Open thread"),
        !isPending(record) && h("button.link", { onclick: sendAgain }, "Send again"),
      ),
    );
    if (scroll) this.#outcome.scrollIntoView({ block: "nearest" });
  }
}

dialog.onclose = () => dialog.open || setActiveForm(null);
outputChanged.subscribe(() => activeForm?.renderOutcome());
viewChanged.subscribe(({ pane }) => pane && dialog.close());
