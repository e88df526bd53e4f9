// Standard Schema (https://standardschema.dev) is a structural interface, so it needs no import.

type JsonSchemaConverter = (options: {
  target: "draft-2020-12";
  libraryOptions?: Record<string, unknown>;
}) => Record<string, unknown>;

interface Issue {
  readonly message: string;
  readonly path?: ReadonlyArray<PropertyKey | { readonly key: PropertyKey }> | undefined;
}

type ValidationResult<T> =
  { readonly value: T; readonly issues?: undefined } | { readonly issues: ReadonlyArray<Issue> };

/** A Standard Schema validator, such as a zod schema, whose output is a `T`. */
export interface Validator<T = unknown> {
  readonly "~standard": {
    readonly validate: (value: unknown) => ValidationResult<T> | Promise<ValidationResult<T>>;
    readonly jsonSchema?: {
      readonly input: JsonSchemaConverter;
      readonly output: JsonSchemaConverter;
    };
  };
}

/** A validator, or a plain JSON Schema. */
export type Schema<T = unknown> =
  Validator<T> | { readonly "~standard"?: undefined; readonly [keyword: string]: unknown };

/** Returns the JSON Schema for the card, or null if `schema` cannot produce one. */
export function toJsonSchema(
  schema: Schema | undefined,
  side: "input" | "output",
): Record<string, unknown> | null {
  if (!schema) return null;
  const standard = schema["~standard"];
  if (!standard) return { ...schema };
  try {
    // With this option, zod describes a date or a transform as any value, and keeps the rest.
    const libraryOptions = { unrepresentable: "any" };
    return standard.jsonSchema?.[side]({ target: "draft-2020-12", libraryOptions }) ?? null;
  } catch {
    return null;
  }
}

/** Returns the validator's output for `value`, or throws `createError` of the first issue. */
export async function validate<T>(
  schema: Schema<T> | undefined,
  value: unknown,
  createError: (description: string) => Error,
): Promise<T> {
  const standard = schema?.["~standard"];
  if (!standard) return value as T;
  const result = await standard.validate(value);
  if (!result.issues) return result.value;
  const { path = [], message = "invalid value" } = result.issues[0] ?? {};
  const keys = path.map((segment) => String(typeof segment === "object" ? segment.key : segment));
  throw createError(keys.length ? `${keys.join(".")}: ${message}` : message);
}
