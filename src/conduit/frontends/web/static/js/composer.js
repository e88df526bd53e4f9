// A text box with attachments, for replies and for continuing a thread.

import { renderFilePicker, uploadFiles } from "./attachments.js";
import { renderError } from "./components.js";
import { generateRequestId } from "./connection.js";
import { $, h, render } from "./dom.js";

/** Unsent drafts, which outlive their elements when the user switches threads. */
const draftsByKey = new Map();

/**
 * `props.onSubmit({text, uploads, requestId})` returns a promise. `requestId` changes only when the
 * draft does, so submitting again after a lost response cannot create a second message.
 */
export const renderComposer = (props) =>
  h("message-composer", { "data-key": props.draftKey, props });

const createDraft = () => ({ text: "", files: [], requestId: generateRequestId(), error: null });

/** Submits `form` on Ctrl+Enter or ⌘+Enter, and on Enter in a single-line field. */
export function submitOnEnter(event) {
  if (event.key !== "Enter" || event.isComposing) return;
  const isSingleLine = event.target.matches("[data-single-line]") && !event.shiftKey;
  if (!event.ctrlKey && !event.metaKey && !isSingleLine) return;
  event.preventDefault();
  if (!event.repeat) event.currentTarget.requestSubmit();
}

class MessageComposer extends HTMLElement {
  #draft;
  #isSubmitting = false;

  connectedCallback() {
    this.#draft ??= draftsByKey.get(this.props.draftKey) ?? createDraft();
    this.update();
    $("textarea", this).value = this.#draft.text;
  }

  update() {
    const { label, submitLabel } = this.props;
    const { files, error } = this.#draft;
    const oninput = ({ target }) => this.#editDraft({ text: target.value });
    const onsubmit = (event) => {
      event.preventDefault();
      this.#submit();
    };
    render(
      this,
      h(
        "form.composer",
        { onsubmit, onkeydown: submitOnEnter },
        h("textarea", { rows: 1, placeholder: label, "aria-label": label, oninput }),
        renderFilePicker(files, (files) => this.#editDraft({ files })),
        h("button.primary", { "aria-disabled": this.#isSubmitting && "true" }, submitLabel),
        error && renderError(error),
      ),
    );
  }

  #editDraft(changes) {
    Object.assign(this.#draft, changes, { requestId: generateRequestId(), error: null });
    draftsByKey.set(this.props.draftKey, this.#draft);
    this.update();
  }

  async #submit() {
    const { text, files, requestId } = this.#draft;
    const textarea = $("textarea", this);
    if (this.#isSubmitting) return;
    if (!text.trim() && files.length === 0) return textarea.focus();
    this.#isSubmitting = true;
    this.update();
    try {
      await this.props.onSubmit({ text, requestId, uploads: await uploadFiles(files) });
      if (this.#draft.requestId === requestId) {
        draftsByKey.delete(this.props.draftKey);
        this.#draft = createDraft();
        textarea.value = "";
      }
    } catch (error) {
      this.#draft.error = error;
    }
    this.#isSubmitting = false;
    this.update();
  }
}

customElements.define("message-composer", MessageComposer);
