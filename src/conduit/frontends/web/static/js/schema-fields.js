// Form fields generated from a JSON Schema. They check syntax and required values only: the node
// enforces the contract.
//
// A field is `{element, isBlank(), read(path, errors), write(value), findField(path)}`. `read`
// returns a JSON value, or undefined to omit it, and appends `{path, message}` to `errors`.

import { $, h } from "./dom.js";
import { isObject, parseExactJson, parseNumber, simplifySchema } from "./json-schema.js";

const MAX_NESTING_DEPTH = 4;
const MAX_PROPERTY_COUNT = 60;

const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const getProperties = (schema) => (isObject(schema.properties) ? schema.properties : {});

export const hasPropertyFields = (schema) =>
  (isObject(schema.properties) || isObject(schema.additionalProperties)) &&
  Object.keys(getProperties(schema)).length <= MAX_PROPERTY_COUNT;

/** `context` is `{root, depth}`. A field without a `name` is the top level, and has no caption. */
export function createField(name, rawSchema, isRequired, context) {
  const schema = simplifySchema(rawSchema, context.root);
  const childContext = { ...context, depth: context.depth + 1 };
  const canNest = context.depth < MAX_NESTING_DEPTH;
  let editor;
  if (canNest && hasPropertyFields(schema)) editor = createObjectEditor(schema, childContext);
  else if (canNest && isObject(schema.items)) editor = createArrayEditor(schema, childContext);
  else editor = createScalarEditor(schema);

  const note = !isRequired ? " optional" : schema.nullable && " null if blank";
  const caption = [name, note && h("span.hint", note)];
  const description = typeof schema.description === "string" && h("span.hint", schema.description);
  let content = editor.element;
  if (!editor.isGroup) {
    editor.element.ariaRequired = String(isRequired && !schema.nullable);
    content = h("label", h("span.caption", caption), editor.element, description);
  } else if (name !== null) {
    content = h("fieldset", h("legend", caption), description, editor.element);
  }

  function read(path, errors) {
    if (!editor.isBlank()) return editor.read(path, errors);
    if (!isRequired) return undefined;
    if (schema.nullable) return null;
    if (editor.isGroup) return editor.read(path, errors);
    if ("const" in schema) return schema.const;
    errors.push({ path, message: "is required" });
  }

  const field = {
    element: h("div.field", content),
    isBlank: editor.isBlank,
    read,
    write: (value) => editor.write(value === null && schema.nullable ? undefined : value),
    findField: ([key, ...rest]) => editor.getChild?.(key)?.findField(rest) ?? field,
  };
  return field;
}

function createObjectEditor(schema, context) {
  const requiredNames = Array.isArray(schema.required) ? schema.required : [];
  const fieldsByName = new Map(
    Object.entries(getProperties(schema)).map(([name, propertySchema]) => [
      name,
      createField(name, propertySchema, requiredNames.includes(name), context),
    ]),
  );
  const extras = createRowList("Add a property", () => {
    const nameInput = h("input", { spellcheck: "false" });
    const field = createField("value", schema.additionalProperties, true, context);
    const nameLabel = h("label", h("span.caption", "name"), nameInput);
    return { nameInput, field, content: [nameLabel, field.element] };
  });
  const listEntries = () => [
    ...fieldsByName,
    ...extras.rows.map(({ nameInput, field }) => [nameInput.value, field]),
  ];

  function read(path, errors) {
    const members = new Map();
    for (const [name, field] of listEntries()) {
      const value = field.read([...path, name], errors);
      if (members.has(name)) errors.push({ path: [...path, name], message: "is given twice" });
      if (value !== undefined) members.set(name, value);
    }
    return Object.fromEntries(members);
  }

  function write(value) {
    const members = new Map(isObject(value) ? Object.entries(value) : []);
    for (const [name, field] of fieldsByName) field.write(members.get(name));
    extras.clear();
    for (const [name, member] of members) {
      if (fieldsByName.has(name) || schema.additionalProperties === false) continue;
      const row = extras.addRow();
      row.nameInput.value = name;
      row.field.write(member);
    }
  }

  const fieldElements = [...fieldsByName.values()].map((field) => field.element);
  return {
    isGroup: true,
    element: h(
      "div.fields",
      fieldElements,
      schema.additionalProperties !== false && extras.element,
    ),
    isBlank: () =>
      !extras.rows.length && [...fieldsByName.values()].every((field) => field.isBlank()),
    getChild: (name) => new Map(listEntries()).get(name),
    read,
    write,
  };
}

function createArrayEditor(schema, context) {
  const items = createRowList("Add an item", () => {
    const field = createField("item", schema.items, true, context);
    return { field, content: field.element };
  });
  return {
    isGroup: true,
    element: items.element,
    isBlank: () => items.rows.length === 0,
    getChild: (index) => items.rows[index]?.field,
    read: (path, errors) =>
      items.rows.map(({ field }, index) => field.read([...path, index], errors)),
    write(value) {
      items.clear();
      for (const item of Array.isArray(value) ? value : []) items.addRow().field.write(item);
    },
  };
}

/** Returns a list with Add and Remove buttons. `createRow` returns an object with a `content`. */
function createRowList(addLabel, createRow) {
  const rows = [];
  const onclick = () => $("input, select, textarea, button", addRow().element).focus();
  const addButton = h("button.link", { type: "button", "data-repeatable": "", onclick }, addLabel);

  function addRow() {
    const row = createRow();
    function onclick() {
      rows.splice(rows.indexOf(row), 1);
      row.element.remove();
      addButton.focus();
      addButton.dispatchEvent(new Event("input", { bubbles: true }));
    }
    const removeButton = h(
      "button.quiet",
      { type: "button", "aria-label": "Remove", onclick },
      "✕",
    );
    row.element = h("div.list-row", row.content, removeButton);
    rows.push(row);
    addButton.before(row.element);
    addButton.dispatchEvent(new Event("input", { bubbles: true }));
    return row;
  }

  const clear = () => rows.splice(0).forEach((row) => row.element.remove());
  return { element: h("div.row-list", addButton), rows, addRow, clear };
}

function createScalarEditor(schema) {
  const placeholder = "default" in schema ? formatValue(schema.default) : "";
  if ("const" in schema) return createSelectEditor([schema.const], placeholder);
  if (Array.isArray(schema.enum)) return createSelectEditor(schema.enum, placeholder);
  if (schema.type === "boolean") return createSelectEditor([true, false], placeholder);
  if (schema.type === "integer" || schema.type === "number") {
    const parse = (text) => parseNumber(text.trim()) ?? undefined;
    return createTextEditor(h("input", { placeholder }), parse, "must be a number");
  }
  if (schema.type !== "string") return createJsonEditor(placeholder || "JSON");
  // A textarea preserves pasted line breaks, which an input would remove.
  const attributes = schema.multiline ? { rows: 3 } : { rows: 1, "data-single-line": "" };
  const element = h("textarea", { ...attributes, placeholder });
  return createTextEditor(element, (text) => text, "", formatValue);
}

export function createJsonEditor(placeholder, indent = 0) {
  function parse(text) {
    try {
      return parseExactJson(text);
    } catch {
      return undefined;
    }
  }
  const element = h("textarea.json", { rows: indent ? 3 : 1, placeholder, spellcheck: "false" });
  const format = (value) => JSON.stringify(value, null, indent);
  return createTextEditor(element, parse, 'must be JSON, with text in "double quotes"', format);
}

/** `parse(text)` returns undefined for invalid text, which `read` reports as `errorMessage`. */
function createTextEditor(element, parse, errorMessage, format = JSON.stringify) {
  return {
    element,
    isBlank: () => element.value === "",
    read(path, errors) {
      const value = parse(element.value);
      if (value === undefined) errors.push({ path, message: errorMessage });
      return value;
    },
    write: (value) => (element.value = value === undefined ? "" : format(value)),
  };
}

function createSelectEditor(values, defaultLabel) {
  const element = h(
    "select",
    h("option", { value: "" }, defaultLabel ? `default (${defaultLabel})` : "—"),
    values.map((value) => h("option", { value: JSON.stringify(value) }, formatValue(value))),
  );
  return {
    element,
    isBlank: () => element.value === "",
    read: () => parseExactJson(element.value),
    write: (value) => (element.value = JSON.stringify(value) ?? ""),
  };
}
