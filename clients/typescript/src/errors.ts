import type { ErrorCode, QuestionView } from "./api.ts";

/** An error that a user can act on. A handler or a foreign system may choose other codes. */
export class ConduitError extends Error {
  override name = "ConduitError";
  readonly code: ErrorCode | (string & {});

  constructor(code: ConduitError["code"], message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }
}

/** A message was sent and has no result. After `timeout` or `input_required`, one may come. */
export class Unanswered extends ConduitError {
  override name = "Unanswered";
  readonly requestId: string;
  readonly state: string;
  /** The open question, if the code is `input_required`. */
  question: QuestionView | null = null;

  constructor(code: ConduitError["code"], message: string, requestId: string, state: string) {
    super(code, message);
    this.requestId = requestId;
    this.state = state;
  }
}

/** Thrown by a handler for a temporary failure, so that `maxAttempts` runs it again. */
export class RetryLater extends Error {
  override name = "RetryLater";
  /** The seconds until the next attempt. By default they grow with each attempt. */
  readonly delay: number | undefined;

  constructor(delay?: number, message = "The handler failed temporarily.") {
    super(message);
    if (delay !== undefined && !(Number.isFinite(delay) && delay >= 0)) {
      throw new RangeError(`delay=${delay} is not a number of seconds.`);
    }
    this.delay = delay;
  }
}

/** The session closed before the response to a call that is not retried. */
export class SessionClosedError extends Error {}

/** Returns whether `error` means that the node is restarting, or cannot write at present. */
export function isOutage(error: unknown): boolean {
  return error instanceof SessionClosedError || hasCode(error, "store_unavailable");
}

export function hasCode(error: unknown, ...codes: ErrorCode[]): error is ConduitError {
  return error instanceof ConduitError && codes.some((code) => code === error.code);
}
