/** Builds the socket calls of one agent, and interprets their statuses. */

import { randomBytes } from "node:crypto";
import { resolve } from "node:path";
import type * as api from "./api.ts";
import { TERMINAL_STATES } from "./api.ts";
import { Unanswered } from "./errors.ts";
import type { SendOptions, WaitOptions } from "./options.ts";
import { currentRequestId } from "./runtime.ts";
import { type Validator, validate } from "./validation.ts";

export function buildSendCall(
  agentName: string,
  to: string,
  method: string,
  params: unknown,
  options: SendOptions,
): api.SendCall {
  return {
    type: "send",
    to,
    ...(params === undefined ? { text: method } : { method, params }),
    ...getWaitFields(agentName, options),
    request_id: options.id || generateId(),
    pinned: Boolean(options.id),
    ttl: options.ttl,
    delay: options.delay,
    reply_to: options.replyTo,
    attach: options.attach?.map((path) => resolve(path)),
    no_reply: options.noReply,
    traceparent: options.traceparent ?? getInheritedTraceparent(),
  };
}

export function getWaitFields(agentName: string, { until, timeout }: WaitOptions) {
  const parent = currentRequestId.getStore() ?? process.env.CONDUIT_REQUEST_ID;
  return { as: agentName, until, timeout, collect: until === "answered", parent };
}

export function identifyMessage(agentName: string, message: api.Message | string) {
  return typeof message === "string"
    ? { as: agentName, request_id: message }
    : { as: agentName, request_id: message.request_id, number: message.number };
}

/** Returns a message id that sorts by age. The client chooses it, so that a retry sends once. */
export function generateId(): string {
  return Date.now().toString(16).padStart(12, "0") + randomBytes(10).toString("hex");
}

/** Returns TRACEPARENT, except in a handler, whose messages inherit that of its request. */
export function getInheritedTraceparent(): string | undefined {
  return currentRequestId.getStore() ? undefined : process.env.TRACEPARENT;
}

/** Returns the validated result in `status`, or throws `Unanswered`. */
export function getResult<T>(status: api.Status, resultType?: Validator<T>): Promise<T> {
  const { to, state, error, question } = status;
  const requestId = status.request_id ?? "";
  const createError = (code: string, text: string) => new Unanswered(code, text, requestId, state);
  if (error && TERMINAL_STATES.has(state)) throw createError(error.code, error.message);
  if (question && error?.code === "input_required") {
    const hint = "Pass onInput, or reply to question.request_id and wait again.";
    const text = `${to} asks: ${JSON.stringify(question.text)}. ${hint}`;
    throw Object.assign(createError("input_required", text), { question });
  }
  if (!status.ok) {
    const hint = `Continue with wait(${JSON.stringify(requestId)}).`;
    throw createError("timeout", `No answer yet from ${to}: the message is ${state}. ${hint}`);
  }
  return validate(resultType, status.result, (text) =>
    createError("invalid_result", `The result from ${to} does not match resultType: ${text}`),
  );
}
