import { AsyncLocalStorage } from "node:async_hooks";
import { randomUUID } from "node:crypto";
import { resolve } from "node:path";
import { setImmediate, setTimeout as sleep } from "node:timers/promises";
import { inspect, types } from "node:util";
import type * as api from "./api.ts";
import { MAX_ERROR_LENGTH, MAX_LINE_BYTES } from "./api.ts";
import { type Connection, waitBeforeRetry } from "./connection.ts";
import { ConduitError, hasCode, isOutage, RetryLater } from "./errors.ts";
import { OutputSender } from "./output.ts";

const LEAVE_TIMEOUT_MS = 10_000;

/** The id of the request being handled, which is the `parent` of every message sent meanwhile. */
export const currentRequestId = new AsyncLocalStorage<string>();

/** A handler's return value that sends `files` along with its `result`. */
export class Reply<T = unknown> {
  readonly result: T;
  readonly files: readonly string[];

  constructor(result: T, files: readonly string[] = []) {
    this.result = result;
    this.files = files;
  }
}

export type RequestHandler = (message: api.Message, signal: AbortSignal) => Promise<unknown>;

/** A request, from its `work` event until the node has stored its reply. */
interface Job {
  controller: AbortController;
  /** Set once the handler has been called. */
  finished?: Promise<void>;
  isCancelled?: boolean;
  /** Set once the handler has returned or thrown. */
  hasReturned?: boolean;
  output?: OutputSender;
}

/** One registration with the node, and the requests that it is running. */
export class HandlerRuntime {
  readonly #connection: Connection;
  readonly #registration: api.ServeCall;
  readonly #handler: RequestHandler;
  readonly #jobs = new Map<number, Job>();
  readonly #stopped = Promise.withResolvers<void>();
  #state: "serving" | "draining" | "stopping" | "stopped" = "serving";

  constructor(
    connection: Connection,
    registration: Omit<api.ServeCall, "type" | "token">,
    handler: RequestHandler,
  ) {
    this.#connection = connection;
    this.#registration = {
      ...registration,
      type: "serve",
      token: randomUUID(),
      acknowledges: true,
      holds_slots: true,
    };
    this.#handler = handler;
  }

  /** Serves until `stop` is called, or the node sends `stop` or `drain`. */
  async run(onReady?: () => void): Promise<void> {
    this.#connection.onEvent = (event) => this.#handleEvent(event);
    try {
      await Promise.race([this.#maintainRegistration(onReady), this.#stopped.promise]);
    } finally {
      this.stop();
      await this.#leave();
    }
  }

  stop(): void {
    if (this.#isActive) this.#state = "stopping";
    this.#stopped.resolve();
  }

  get #isActive(): boolean {
    return this.#state === "serving" || this.#state === "draining";
  }

  async #maintainRegistration(onReady?: () => void): Promise<void> {
    let wasRegistered = false;
    while (this.#isActive) {
      const session = await this.#connection.connect(!wasRegistered);
      if (session && this.#isActive && (await this.#register(wasRegistered))) {
        if (!wasRegistered) onReady?.();
        wasRegistered = true;
        await session.closed;
      }
      await waitBeforeRetry();
    }
  }

  /** Sends `serve`, and returns false if the node is unavailable. */
  async #register(isRepeat: boolean): Promise<boolean> {
    // The node dispatches the unstarted requests again, since `holding` omits them.
    for (const [number, job] of this.#jobs) if (!job.finished) this.#removeJob(number, job);
    const holding = isRepeat ? [...this.#jobs.keys()] : null;
    const running = holding?.filter((number) => !this.#jobs.get(number)?.hasReturned) ?? [];
    try {
      await this.#connection.call({ ...this.#registration, holding, running }, { retry: false });
      for (const job of this.#jobs.values()) job.output?.resend();
      return true;
    } catch (error) {
      if (isOutage(error)) return false;
      throw error;
    }
  }

  #handleEvent({ id, data }: api.Event): void {
    if (id === "work" && this.#state === "serving") {
      this.#acceptWork(data as api.Message);
    } else if (id === "cancel") {
      const job = this.#jobs.get((data as api.CancelEvent).number);
      if (job) job.isCancelled = true;
      job?.controller.abort(new ConduitError("cancelled", "Cancelled by the sender."));
    } else if (id === "drain" && this.#state === "serving" && this.#jobs.size) {
      this.#state = "draining";
    } else if (id === "stop" || (id === "drain" && !this.#jobs.size)) {
      this.stop();
    }
  }

  /** Sends `started` first, so that a request that may have begun is never silently run again. */
  #acceptWork(message: api.Message): void {
    const job: Job = { controller: new AbortController() };
    this.#jobs.set(message.number, job);
    const start = () => {
      if (this.#isActive && this.#jobs.get(message.number) === job) {
        job.finished = currentRequestId.run(message.request_id, () => this.#runJob(message, job));
      }
    };
    // A `stop` event that arrived in the same read is handled first.
    queueMicrotask(() => {
      if (this.#isActive)
        this.#connection.notify({ type: "started", numbers: [message.number] }, start);
    });
  }

  async #runJob(message: api.Message, job: Job): Promise<void> {
    const { signal } = job.controller;
    let outcome: Pick<
      api.ReplyCall,
      "result" | "attach" | "error" | "is_temporary" | "retry_after"
    >;
    try {
      signal.throwIfAborted();
      let value = await this.#handler(message, signal);
      if (isChunkSource(value)) value = await this.#streamOutput(message, job, value);
      outcome =
        value instanceof Reply
          ? { result: value.result, attach: value.files.map((file) => resolve(file)) }
          : { result: value };
    } catch (error) {
      if (signal.aborted && !job.isCancelled) return; // `leave` reports it as interrupted.
      outcome = { error: convertError(job.isCancelled ? signal.reason : error, job.isCancelled) };
      if (error instanceof RetryLater) {
        outcome = { ...outcome, is_temporary: true, retry_after: error.delay };
      }
    }
    job.hasReturned = true;
    const { request_id, number } = message;
    let wasRefused = false; // A refused outcome is replaced once, by the reason for the refusal.
    // Once the request's next attempt has begun, this reply must not be repeated.
    while (this.#state !== "stopped" && this.#jobs.get(number) === job) {
      try {
        await this.#connection.call(
          { type: "reply", as: this.#registration.as, request_id, number, brief: true, ...outcome },
          { retry: false },
        );
        return this.#removeJob(number, job);
      } catch (error) {
        if (isOutage(error)) await waitBeforeRetry();
        else if (wasRefused || hasCode(error, "already_finished", "unknown_message")) {
          return this.#removeJob(number, job);
        } else [outcome, wasRefused] = [{ error: convertError(error) }, true];
      }
    }
  }

  /** Sends each chunk as it is produced, and returns the whole output. */
  async #streamOutput(message: api.Message, job: Job, chunks: ChunkSource): Promise<string> {
    const { request_id, number } = message;
    job.output = new OutputSender(this.#connection, {
      as: this.#registration.as,
      request_id,
      number,
    });
    try {
      for await (const chunk of chunks) {
        if (typeof chunk !== "string") throw new TypeError("a generator must yield strings");
        job.output.append(chunk);
        if (job.output.text.length > MAX_LINE_BYTES) {
          throw new ConduitError("too_large", "The output exceeds the limit on a result.");
        }
        await setImmediate(); // The generator may never wait for I/O itself.
        job.controller.signal.throwIfAborted();
      }
      return job.output.text;
    } finally {
      await job.output.close();
    }
  }

  #removeJob(number: number, job: Job): void {
    if (this.#jobs.get(number) === job) this.#jobs.delete(number); // A retry may have replaced it.
    if (this.#state === "draining" && !this.#jobs.size) this.stop();
  }

  /** Aborts the running handlers, and tells the node which requests had begun. */
  async #leave(): Promise<void> {
    const reason = new ConduitError("interrupted", "The handler is stopping.");
    for (const job of this.#jobs.values()) job.controller.abort(reason);
    const timer = new AbortController();
    await Promise.race([
      Promise.all(this.#jobs.values().map((job) => job.finished)),
      sleep(LEAVE_TIMEOUT_MS, undefined, { signal: timer.signal }),
    ]);
    timer.abort();
    this.#state = "stopped";
    this.#connection.onEvent = undefined;
    const begun = [...this.#jobs].filter(([, job]) => job.finished).map(([number]) => number);
    await this.#connection
      .call({ type: "leave", token: this.#registration.token, begun }, { retry: false })
      .catch(() => {}); // A node that is down counts the requests as interrupted when it starts.
  }
}

type ChunkSource = AsyncIterable<unknown> | Generator<unknown>;

/** Returns whether a handler's return value is output to stream. */
export function isChunkSource(value: unknown): value is ChunkSource {
  if (types.isGeneratorObject(value)) return true;
  return typeof value === "object" && value !== null && Symbol.asyncIterator in value;
}

export function createErrorInfo(code: string, text: string): api.ErrorInfo {
  return { code, message: text.slice(0, MAX_ERROR_LENGTH).toWellFormed() };
}

function convertError(error: unknown, isCancelled = false): api.ErrorInfo {
  if (!(error instanceof ConduitError)) {
    const isReadable = error instanceof Error || typeof error === "string";
    return createErrorInfo("handler_failed", isReadable ? String(error) : inspect(error));
  }
  const { code, message } = error;
  const keepsCode = isCancelled || hasCode(error, "invalid_params", "too_large", "hop_limit");
  return createErrorInfo(keepsCode ? code : "handler_failed", message);
}
