import { $, h } from "./dom.js";
import { parseExactJson, simplifySchema, toCanonicalJson } from "./json-schema.js";
import { createField, createJsonEditor, hasPropertyFields } from "./schema-fields.js";

const TEXT_SCHEMA = {
  properties: { text: { type: "string", multiline: true } },
  required: ["text"],
  additionalProperties: false,
};
const FIELD_ERROR_ID = "field-error";

/** The params of one method, as generated fields or as raw JSON. Any value fits the JSON view. */
export class ParamsForm {
  element;
  #rootField = null;
  #jsonEditor = createJsonEditor("{}", 2);
  #jsonView = h("div.field", h("label", h("span.caption", "params"), this.#jsonEditor.element));
  #toggleButton = h("button.link", { type: "button", onclick: () => this.#toggleView() });
  /** The JSON that the fields last produced, while it is unedited. */
  #generatedJson = null;

  /** `schemaJson` is the method's schema as JSON text, or null if it has none. */
  constructor(method, schemaJson) {
    const defaultSchema = method === "message" ? TEXT_SCHEMA : null;
    const schema = schemaJson ? parseExactJson(schemaJson) : defaultSchema;
    if (hasPropertyFields(simplifySchema(schema, schema))) {
      this.#rootField = createField(null, schema, true, { root: schema, depth: 0 });
    }
    const fieldsView = this.#rootField && [this.#toggleButton, this.#rootField.element];
    this.element = h("div.params", fieldsView, this.#jsonView);
    this.element.addEventListener("input", () => this.#clearError());
    this.#setJsonView(!this.#rootField);
  }

  /** Returns the params as JSON text. If a field is invalid, marks it and returns null. */
  readJson() {
    this.#clearError();
    const errors = [];
    const value = this.#jsonView.hidden
      ? this.#rootField.read([], errors)
      : this.#readJsonView(errors);
    if (errors.length === 0) return JSON.stringify(value);
    const [{ path, message }] = errors;
    this.showFieldError(path, `${path.join(".") || "params"} ${message}.`);
    return null;
  }

  /** Marks the field at `path`, or its nearest ancestor, and scrolls to `message` below it. */
  showFieldError(path, message) {
    this.#clearError();
    const container = this.#jsonView.hidden
      ? this.#rootField.findField(path).element
      : this.#jsonView;
    const errorElement = h("p.field-error", { id: FIELD_ERROR_ID, role: "alert" }, message);
    const control = $(":scope > label > :is(input, select, textarea)", container);
    container.append(errorElement);
    control?.setAttribute("aria-invalid", "true");
    control?.setAttribute("aria-describedby", FIELD_ERROR_ID);
    control?.focus();
    errorElement.scrollIntoView({ block: "nearest" });
  }

  #readJsonView(errors) {
    return this.#jsonEditor.element.value.trim() ? this.#jsonEditor.read([], errors) : {};
  }

  #clearError() {
    $(".field-error", this.element)?.remove();
    const control = $("[aria-invalid]", this.element);
    control?.removeAttribute("aria-invalid");
    control?.removeAttribute("aria-describedby");
  }

  #toggleView() {
    this.#clearError();
    if (this.#jsonView.hidden) {
      this.#jsonEditor.write(this.#rootField.read([], []));
      this.#generatedJson = this.#jsonEditor.element.value;
      this.#setJsonView(true);
      this.#jsonEditor.element.focus();
    } else if (this.#jsonEditor.element.value === this.#generatedJson || this.#copyJsonToFields()) {
      this.#setJsonView(false);
    }
  }

  /** Returns whether the fields can represent the JSON view's value exactly. */
  #copyJsonToFields() {
    const json = this.readJson();
    if (json === null) return false;
    const value = parseExactJson(json);
    this.#generatedJson = null;
    this.#rootField.write(value);
    if (toCanonicalJson(this.#rootField.read([], [])) === toCanonicalJson(value)) return true;
    this.showFieldError([], "The fields cannot represent this value. Send it as JSON, or edit it.");
    return false;
  }

  #setJsonView(isJsonView) {
    this.#jsonView.hidden = !isJsonView;
    if (this.#rootField) this.#rootField.element.hidden = isJsonView;
    this.#toggleButton.textContent = isJsonView ? "Edit as fields" : "Edit as JSON";
  }
}
