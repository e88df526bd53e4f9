import { resolve } from "node:path";
import { Readable } from "node:stream";
import type * as api from "./api.ts";
import { TERMINAL_STATES } from "./api.ts";
import {
  buildSendCall,
  generateId,
  getInheritedTraceparent,
  getResult,
  getWaitFields,
  identifyMessage,
} from "./calls.ts";
import { Connection } from "./connection.ts";
import { hasCode, Unanswered } from "./errors.ts";
import { encodeLine } from "./json.ts";
import { Launcher } from "./launcher.ts";
import { LeaseTracker } from "./leases.ts";
import type {
  AgentOptions,
  AskOptions,
  BroadcastOptions,
  InboxOptions,
  SendOptions,
  StreamOptions,
  WaitOptions,
} from "./options.ts";
import { OutputReceiver } from "./output.ts";
import { createErrorInfo } from "./runtime.ts";

/** The part of `Agent` that sends, collects and replies. */
export class Caller implements AsyncDisposable {
  readonly name: string;
  protected readonly connection: Connection;
  readonly #leases: LeaseTracker;

  constructor(name?: string, { home, command }: AgentOptions = {}) {
    this.name = name || process.env.CONDUIT_AGENT || "";
    this.connection = new Connection(new Launcher(home, command));
    this.#leases = new LeaseTracker(this.connection);
  }

  /**
   * Calls `method` with `params`, and returns the result. Without `params`, `method` is plain text.
   * Throws `Unanswered` if the message was sent and has no valid result, and another
   * `ConduitError` if it was refused.
   */
  async ask<T = unknown>(
    to: string,
    method: string,
    params?: unknown,
    options: AskOptions<T> = {},
  ): Promise<T> {
    const status = await this.send(to, method, params, { ...options, until: "answered" });
    return getResult(status, options.resultType);
  }

  /** Sends a message, and waits for the state `until`. Throws only if it was refused. */
  async send(
    to: string,
    method: string,
    params?: unknown,
    options: SendOptions = {},
  ): Promise<api.Status> {
    return this.#callForStatus(buildSendCall(this.name, to, method, params, options), options);
  }

  /**
   * Like `ask`, but yields the output as it is produced. The chunks add up to the result. A result
   * that is not a string is yielded as JSON.
   */
  async *stream(
    to: string,
    method: string,
    params?: unknown,
    options: StreamOptions = {},
  ): AsyncGenerator<string, void> {
    const request = buildSendCall(this.name, to, method, params, { ...options, until: "answered" });
    const receiver = new OutputReceiver();
    const chunks = new Readable({ objectMode: true, read() {} });
    const controller = new AbortController();
    const signal = AbortSignal.any([
      controller.signal,
      ...(options.signal ? [options.signal] : []),
    ]);
    const onOutput = (event: api.OutputEvent) =>
      chunks.push(receiver.add(event.text, event.offset));
    const finished = this.#callForStatus(request, { ...options, signal }, onOutput).then(getResult);
    finished
      .then((result) => {
        if (typeof result === "string") chunks.push(receiver.add(result, 0, true));
        else if (result !== null) chunks.push({ text: encodeLine(result).trimEnd() });
      })
      .catch(() => {}) // The error is thrown after the last chunk.
      .finally(() => chunks.push(null));
    try {
      for await (const { text, replaces } of chunks) {
        if (replaces && !options.onRestart) {
          const message = `${to} ran the request again, with other output. Pass onRestart.`;
          throw new Unanswered("output_restarted", message, request.request_id ?? "", "read");
        }
        if (replaces) options.onRestart?.();
        if (text) yield text;
      }
      await finished;
    } finally {
      controller.abort();
    }
  }

  /** Sends to every agent, or to those with `capability`, and returns a status for each. */
  async broadcast(
    method: string,
    params?: unknown,
    { capability, excludeSelf, ...options }: BroadcastOptions = {},
  ): Promise<api.Status[]> {
    const { to: _, ...content } = buildSendCall(this.name, "", method, params, options);
    const { recipients, leased } = await this.connection.call<api.BroadcastResult>(
      { ...content, type: "broadcast", capability, exclude_self: excludeSelf },
      { signal: options.signal },
    );
    if (leased?.length) this.#leases.confirmAnswers(leased, recipients);
    return recipients;
  }

  /** Like `send`, with the content of the finished message `requestId` and a new id. */
  retry(requestId: string, options: WaitOptions = {}): Promise<api.Status> {
    const fields = {
      request_id: requestId,
      new_id: generateId(),
      ...getWaitFields(this.name, options),
    };
    const traceparent = getInheritedTraceparent();
    return this.#callForStatus({ type: "retry", ...fields, traceparent }, options);
  }

  /** Waits until a sent message reaches the state `until`, which is by default `answered`. */
  wait(requestId: string, options: WaitOptions = {}): Promise<api.Status> {
    const fields = getWaitFields(this.name, { ...options, until: options.until ?? "answered" });
    return this.#callForStatus({ type: "wait", request_id: requestId, ...fields }, options);
  }

  status(requestId: string): Promise<api.Status> {
    return this.connection.call({ type: "status", as: this.name, request_id: requestId });
  }

  /** Cancels a message. `ok` is true only if it never left, or the recipient confirmed. */
  cancel(requestId: string, { timeout }: { timeout?: number } = {}): Promise<api.Status> {
    return this.connection.call({ type: "cancel", as: this.name, request_id: requestId, timeout });
  }

  /** Collects unread requests and answers, which count as read once this returns. */
  async inbox({
    wait,
    limit,
    peek,
    unanswered,
    signal,
  }: InboxOptions = {}): Promise<api.Message[]> {
    for (;;) {
      const { messages, leased } = await this.connection.call<api.InboxPage>(
        { type: "inbox", as: this.name, timeout: wait, limit, peek, unanswered },
        { signal },
      );
      if (!leased.length) return messages;
      // A restart of the node can lose a confirmation, and the node then returns the message again.
      const fresh = messages.filter((item) => !this.#leases.isUnconfirmed(item));
      await this.#leases.confirm(leased, messages);
      if (fresh.length) return fresh;
    }
  }

  /** Answers a collected message, or fails it with `error`. */
  reply(
    message: api.Message | string,
    result?: unknown,
    { error, attach }: { error?: string; attach?: readonly string[] } = {},
  ): Promise<api.Status> {
    return this.connection.call({
      type: "reply",
      ...identifyMessage(this.name, message),
      result,
      error: error === undefined ? undefined : createErrorInfo("handler_failed", error),
      attach: attach?.map((path) => resolve(path)),
    });
  }

  /** Shows `text` to the waiting sender of `message`. It is not stored. */
  async progress(message: api.Message | string, text: string): Promise<void> {
    await this.connection.call({ type: "progress", ...identifyMessage(this.name, message), text });
  }

  /**
   * Asks the sender of `message`, and returns the reply. Throws `Unanswered` if there is none.
   * After `timeout` or an abort, the question is cancelled.
   */
  async requestInput(
    message: api.Message | string,
    text: string,
    {
      choices,
      timeout,
      signal,
    }: { choices?: string[]; timeout?: number; signal?: AbortSignal } = {},
  ): Promise<string> {
    const request = {
      ...identifyMessage(this.name, message),
      question_id: generateId(),
      text,
      choices,
    };
    const cancelQuestion = () =>
      this.connection
        .call(
          { type: "cancel", as: this.name, request_id: request.question_id, timeout: 1 },
          { retry: false },
        )
        .catch(() => {});
    const ask = (seconds: number | undefined) =>
      this.#leases.callAndConfirm(
        { type: "request_input", ...request, timeout: seconds },
        { signal },
      );
    try {
      const status = await ask(timeout);
      if (TERMINAL_STATES.has(status.state)) return await getResult(status);
      await cancelQuestion();
      return await getResult(await ask(0)); // The answer may have come first.
    } finally {
      if (signal?.aborted) await cancelQuestion();
    }
  }

  agents({ capability }: { capability?: string } = {}): Promise<api.CardView[]> {
    return this.connection.call({ type: "agents", capability });
  }

  card(address: string): Promise<api.CardView> {
    return this.connection.call({ type: "agents", name: address });
  }

  /** Creates a room, with this agent as its first member. To post, `send` to `room:NAME`. */
  createRoom(name: string): Promise<api.RoomView> {
    return this.connection.call({ type: "room.create", as: this.name, name });
  }

  /** `ok` is false, with a `reason`, while the request waits for the room's node. */
  joinRoom(name: string): Promise<api.RoomView> {
    return this.connection.call({ type: "room.join", as: this.name, name });
  }

  /** `ok` is false, with a `reason`, while the request waits for the room's node. */
  leaveRoom(name: string): Promise<api.RoomView> {
    return this.connection.call({ type: "room.leave", as: this.name, name });
  }

  rooms(): Promise<api.RoomView[]> {
    return this.connection.call({ type: "room.list" });
  }

  /** Returns the newest posts before the sequence number `before`, oldest first. */
  roomHistory(
    name: string,
    { limit, before }: Pick<api.RoomHistoryCall, "limit" | "before"> = {},
  ): Promise<api.Message[]> {
    return this.connection.call({ type: "room.history", as: this.name, name, limit, before });
  }

  /** Closes the connection. The node keeps running. */
  async close(): Promise<void> {
    await this.#leases.waitForConfirmations();
    await this.connection.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** Makes the call, and then answers each question with `onInput` and waits again. */
  async #callForStatus(
    request: api.SendCall | api.WaitCall | api.RetryCall,
    { signal, onInput }: WaitOptions,
    onOutput?: (event: api.OutputEvent) => void,
  ): Promise<api.Status> {
    let cursor: string | undefined;
    const onEvent = ({ id, data }: api.Event) => {
      if (id !== "output") return;
      cursor = (data as api.OutputEvent).cursor;
      onOutput?.(data as api.OutputEvent);
    };
    const stream = Boolean(onOutput);
    let status = await this.#leases.callAndConfirm({ ...request, stream }, { signal, onEvent });
    while (onInput && status.question && status.error?.code === "input_required") {
      const after_question = status.question.request_id;
      await this.reply(after_question, await onInput(status.question)).catch((error) => {
        if (!hasCode(error, "already_finished")) throw error; // Else the request ended meanwhile.
      });
      const fields = getWaitFields(this.name, { until: "answered", timeout: request.timeout });
      status = await this.#leases.callAndConfirm(
        {
          type: "wait",
          request_id: status.request_id ?? "",
          ...fields,
          after_question,
          stream,
          cursor,
        },
        { signal, onEvent },
      );
    }
    return status;
  }
}
