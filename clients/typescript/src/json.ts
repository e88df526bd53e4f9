// The socket's JSON. A value that plain JSON.stringify or JSON.parse would alter is kept or refused.

import { MAX_LINE_BYTES } from "./api.ts";
import { ConduitError } from "./errors.ts";

/** The source text access of Node.js 26, which TypeScript's library does not declare. */
const sourceJson = JSON as unknown as {
  rawJSON(text: string): unknown;
  parse(
    text: string,
    reviver: (key: string, value: unknown, context: { source?: string }) => unknown,
  ): unknown;
};

/** The built-in classes that JSON.stringify would write as `{}`, by their string tag. */
const OPAQUE_TAG =
  /^(?:Weak)?(?:Map|Set)$|^(?:Promise|Error|RegExp|ArrayBuffer|Blob|File|Response)$|Generator$|Iterator$/;

/** The replacer. `value` is the result of `toJSON`, so the original is read from the parent. */
function convertValue(this: Record<string, unknown>, key: string, value: unknown): unknown {
  if (typeof value === "bigint") return sourceJson.rawJSON(String(value));
  if (typeof value === "number" && !Number.isFinite(value)) {
    throw new TypeError(`${value} is not a JSON number`);
  }
  if (!key.isWellFormed() || (typeof value === "string" && !value.isWellFormed())) {
    throw new TypeError("a string has a lone surrogate");
  }
  if (typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER) {
    return sourceJson.rawJSON(value.toExponential()); // Plain digits would be read as a bigint.
  }
  if (typeof value !== "object") return value;
  const original = this[key];
  if (original instanceof Uint8Array) return original.toBase64();
  if (original instanceof Date && value === null) throw new TypeError("a Date is invalid");
  if (ArrayBuffer.isView(value) && Symbol.iterator in value) return [...(value as Float64Array)];
  const tag = Object.prototype.toString.call(value).slice("[object ".length, -1);
  if (OPAQUE_TAG.test(tag)) throw new TypeError(`the type ${tag} has no JSON form`);
  return value;
}

export function encodeLine(request: unknown): string {
  let line: string;
  try {
    line = `${JSON.stringify(request, convertValue)}\n`;
  } catch (cause) {
    const message = `The data cannot be encoded as JSON: ${(cause as Error).message}.`;
    throw new ConduitError("invalid_params", message, { cause });
  }
  const byteCount = Buffer.byteLength(line);
  if (byteCount > MAX_LINE_BYTES) {
    throw new ConduitError(
      "too_large",
      `The request is ${byteCount} bytes, over the limit. Send the data as a file, with attach.`,
    );
  }
  return line;
}

/** Parses `line`. An integer that a number cannot hold exactly becomes a bigint. */
export function decodeLine(line: string): unknown {
  if (!/[\s:,[]-?\d{16}/.test(line)) return JSON.parse(line);
  return sourceJson.parse(line, (_key, value, { source = "" }) =>
    !Number.isSafeInteger(value) && /^-?\d+$/.test(source) ? BigInt(source) : value,
  );
}
