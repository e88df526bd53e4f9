// JSON with exact numbers, and the simplification of JSON Schemas for forms.

const MAX_INDIRECTION_DEPTH = 8;

/** Parses `text`, keeping each number as written. `JSON.stringify` writes the same digits back. */
export const parseExactJson = (text) =>
  JSON.parse(text, (_key, value, { source }) =>
    typeof value === "number" ? JSON.rawJSON(source) : value,
  );

export const isObject = (value) =>
  value != null && Object.getPrototypeOf(value) === Object.prototype;

/** Serializes `value` with sorted keys, for comparison. */
export const toCanonicalJson = (value) =>
  JSON.stringify(value, (_key, member) =>
    isObject(member)
      ? Object.fromEntries(Object.entries(member).sort(([a], [b]) => (a < b ? -1 : 1)))
      : member,
  );

/** Converts a typed number, such as ".5", "+5" or "007", to exact JSON. Returns null if invalid. */
export function parseNumber(text) {
  const match = /^([+-]?)(?=\.?\d)0*(\d*)(?:\.(\d*))?(e[+-]?\d+)?$/i.exec(text);
  if (!match) return null;
  const [, sign, integer, fraction, exponent = ""] = match;
  const digits = `${integer || "0"}${fraction ? `.${fraction}` : ""}`;
  return JSON.rawJSON(sign.replace("+", "") + digits + exponent);
}

/**
 * Resolves a local `$ref`, and reduces a union of one type and null to that type with
 * `nullable: true`. `schema` comes from a peer, so it can be any JSON value.
 */
export function simplifySchema(schema, root, depth = 0) {
  if (!isObject(schema) || depth > MAX_INDIRECTION_DEPTH) return {};
  const { $ref, anyOf, oneOf, allOf, nullable: _ignored, type, ...keywords } = schema;
  const union = anyOf ?? oneOf ?? (allOf?.length === 1 ? allOf : null);
  const branches = Array.isArray(union) ? union : [];
  const nonNullBranches = branches.filter((branch) => branch?.type !== "null");
  const types = [type ?? []].flat();
  const nonNullTypes = types.filter((name) => name !== "null");
  const inner =
    resolveReference($ref, root) ?? (nonNullBranches.length === 1 && nonNullBranches[0]);
  const isNullable = nonNullBranches.length < branches.length || types.includes("null");
  return {
    ...simplifySchema(inner, root, depth + 1),
    ...keywords,
    ...(nonNullTypes.length === 1 && { type: nonNullTypes[0] }),
    ...(type === "null" && { const: null }),
    ...(isNullable && { nullable: true }),
  };
}

function resolveReference(reference, root) {
  if (typeof reference !== "string" || !reference.startsWith("#/")) return null;
  const unescapeKey = (key) => key.replaceAll("~1", "/").replaceAll("~0", "~");
  const keys = reference.split("/").slice(1).map(unescapeKey);
  return keys.reduce((parent, key) => parent?.[key], root);
}
