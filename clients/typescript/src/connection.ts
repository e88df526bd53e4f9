import { setTimeout as sleep } from "node:timers/promises";
import {
  ANSWER_TIMEOUT_SECONDS,
  type Event,
  RETRY_DELAY_SECONDS,
  RETRY_TIMEOUT_SECONDS,
  type Response,
  type SocketCall,
} from "./api.ts";
import { ConduitError, hasCode, SessionClosedError } from "./errors.ts";
import { encodeLine } from "./json.ts";
import type { Launcher } from "./launcher.ts";
import type { Session } from "./session.ts";

export interface CallOptions {
  /** If false, the call belongs to the current session, and fails with `SessionClosedError`. */
  retry?: boolean;
  /** Ends the wait for the response. It does not undo the request. */
  signal?: AbortSignal | undefined;
  /** Receives the events of a request with `follow`. */
  onEvent?: (event: Event) => void;
}

/** A call that has no response yet. Times are in seconds on the monotonic clock. */
interface PendingCall extends PromiseWithResolvers<unknown>, CallOptions {
  line: string;
  requestId: string | undefined;
  hasTimeout: boolean;
  deadline: number;
  /** Set once a session has closed after the request was written. */
  retryDeadline?: number;
  isWritten: boolean;
}

const getTime = () => performance.now() / 1000;

export const waitBeforeRetry = () => sleep(RETRY_DELAY_SECONDS * 1000);

/** Concurrent calls to the node. After it restarts, they are repeated in their original order. */
export class Connection {
  /** Receives the events that belong to no call. */
  onEvent: ((event: Event) => void) | undefined;
  readonly #launcher: Launcher;
  readonly #calls = new Map<string, PendingCall>();
  #session: Session | undefined;
  #opening: Promise<Session | undefined> | undefined;
  #isRecovering = false;
  #nextCallId = 0;

  constructor(launcher: Launcher) {
    this.#launcher = launcher;
  }

  /** Sends `request`, and returns the `data` of its response or throws its error. */
  async call<T>(request: SocketCall, options: CallOptions = {}): Promise<T> {
    const { retry = true, signal } = options;
    signal?.throwIfAborted();
    if (!retry && !this.#session) throw new SessionClosedError();
    const id = String(this.#nextCallId++);
    const timeout = getTimeout(request);
    const call: PendingCall = {
      ...Promise.withResolvers(),
      ...options,
      retry,
      line: encodeLine({ ...request, id, timeout }),
      requestId: "request_id" in request ? request.request_id : undefined,
      hasTimeout: Boolean(timeout),
      deadline: getTime() + (timeout ?? 0),
      isWritten: false,
    };
    this.#calls.set(id, call);
    if (this.#session && !(retry && this.#isRecovering)) this.#write(this.#session, call);
    else void this.#recover(); // It must not overtake the calls that await a retry.
    const abort = () => call.reject(signal?.reason);
    signal?.addEventListener("abort", abort);
    try {
      return (await call.promise) as T;
    } finally {
      signal?.removeEventListener("abort", abort);
      this.#calls.delete(id);
      this.#updateKeepAlive();
    }
  }

  /** Sends a request that has no response, if a session is open. */
  notify(request: SocketCall, onWritten?: () => void): void {
    this.#session?.write(encodeLine({ ...request, quiet: true }), onWritten);
  }

  /** Returns the open session, or undefined if the node is stopped. */
  async connect(mayStartStoppedNode: boolean): Promise<Session | undefined> {
    if (this.#session) return this.#session;
    this.#opening ??= this.#openSession(mayStartStoppedNode).finally(() => {
      this.#opening = undefined;
    });
    return this.#opening;
  }

  /** Closes the session and fails the pending calls. A later call connects again. */
  async close(): Promise<void> {
    for (const call of this.#calls.values()) {
      call.reject(createUnknownOutcomeError(call, "The agent was closed during the call."));
    }
    this.#calls.clear();
    await this.#opening?.catch(() => {});
    await this.#session?.close();
  }

  async #openSession(mayStartStoppedNode: boolean): Promise<Session | undefined> {
    const session = await this.#launcher.openSession(mayStartStoppedNode);
    if (session) {
      this.#session = session;
      session.onLine = (line) =>
        line.type === "event" ? this.#handleEvent(line) : this.#handleResponse(line);
      void session.closed.then(() => this.#handleClose());
    }
    return session;
  }

  #write(session: Session, call: PendingCall): void {
    call.isWritten = true;
    // The last of two equal keys wins, so the line need not be encoded again.
    const isShortened = call.retryDeadline !== undefined && call.hasTimeout;
    const timeout = Math.max(call.deadline - getTime(), 0);
    session.write(isShortened ? `${call.line.slice(0, -2)},"timeout":${timeout}}\n` : call.line);
    this.#updateKeepAlive();
  }

  #updateKeepAlive(): void {
    this.#session?.setKeepsProcessAlive(this.#calls.size > 0 || this.onEvent !== undefined);
  }

  #handleEvent(event: Event): void {
    const callId = event.id === "work" ? undefined : (event.data as { call?: string })?.call;
    (callId === undefined ? this.onEvent : this.#calls.get(callId)?.onEvent)?.(event);
  }

  #handleResponse({ id, data, error }: Response): void {
    const call = this.#calls.get(id);
    if (!call) {
      const numbers = (data as { leased?: number[] } | undefined)?.leased;
      if (numbers?.length) this.notify({ type: "release", numbers, unseen: true });
      return;
    }
    const failure = error && new ConduitError(String(error.code), String(error.message));
    // `store_unavailable` says that nothing was stored, which an earlier attempt may make untrue.
    if (call.retryDeadline !== undefined && hasCode(failure, "store_unavailable")) {
      call.isWritten = false;
      void this.#recover(true);
      return;
    }
    this.#calls.delete(id);
    if (failure) call.reject(failure);
    else call.resolve(data);
  }

  #handleClose(): void {
    this.#session = undefined;
    for (const [id, call] of this.#calls) {
      if (!call.retry) {
        this.#calls.delete(id);
        call.reject(new SessionClosedError());
      } else if (call.isWritten) {
        call.isWritten = false;
        call.retryDeadline ??= Math.max(call.deadline, getTime()) + RETRY_TIMEOUT_SECONDS;
      }
    }
    if (this.#calls.size) void this.#recover(true);
  }

  /** Connects, and writes every call that awaits a session. */
  async #recover(afterDelay = false): Promise<void> {
    if (this.#isRecovering) return;
    this.#isRecovering = true;
    try {
      if (afterDelay) await waitBeforeRetry();
      for (let calls = this.#listUnwritten(); calls.length; calls = this.#listUnwritten()) {
        // A call that was waiting undoes `conduit down` only at its own timeout.
        await this.connect(
          calls.some((call) => call.retryDeadline === undefined || getTime() >= call.deadline),
        );
        if (!this.#session) await waitBeforeRetry();
        else for (const call of this.#listUnwritten()) this.#write(this.#session, call);
      }
    } catch (error) {
      for (const call of this.#listUnwritten()) {
        const isFirstAttempt = call.retryDeadline === undefined;
        call.reject(isFirstAttempt ? error : createUnknownOutcomeError(call, String(error)));
      }
    } finally {
      this.#isRecovering = false;
      this.#updateKeepAlive();
    }
  }

  /** Returns the calls to write, after failing those that are past their retry deadline. */
  #listUnwritten(): PendingCall[] {
    const calls = [];
    for (const [id, call] of this.#calls) {
      if (call.isWritten) continue;
      if (getTime() < (call.retryDeadline ?? call.deadline + 2 * RETRY_TIMEOUT_SECONDS)) {
        calls.push(call);
      } else {
        this.#calls.delete(id);
        call.reject(createUnknownOutcomeError(call, "The node stopped before it responded."));
      }
    }
    return calls;
  }
}

/** Returns how long the node may wait before it responds to `request`, if that is known. */
function getTimeout(request: SocketCall): number | undefined {
  if ("timeout" in request && typeof request.timeout === "number") return request.timeout;
  const until = "until" in request ? request.until : undefined;
  const awaitsAnswer = until === "answered" || (request.type === "wait" && !until);
  return awaitsAnswer ? ANSWER_TIMEOUT_SECONDS : undefined;
}

function createUnknownOutcomeError(call: PendingCall, cause: string): ConduitError {
  const hint = call.requestId ? ` The message ${call.requestId} may have been stored.` : "";
  return new ConduitError("node_unavailable", cause + hint);
}
