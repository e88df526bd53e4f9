// Streamed output, at the handler's end and at the caller's.

import type * as api from "./api.ts";
import { type Connection, waitBeforeRetry } from "./connection.ts";
import { isOutage } from "./errors.ts";

const MAX_CHUNK_LENGTH = 65_536;

/** Sends one request's output in order. The node keeps it in memory, so a restart loses it. */
export class OutputSender {
  text = "";
  readonly #connection: Connection;
  readonly #reference: Omit<api.OutputCall, "type" | "text" | "offset">;
  #sentLength = 0;
  #sentBytes = 0;
  #sending: Promise<void> | undefined;
  #needsResend = false;
  #isClosed = false;

  constructor(connection: Connection, reference: Omit<api.OutputCall, "type" | "text" | "offset">) {
    this.#connection = connection;
    this.#reference = reference;
  }

  append(text: string): void {
    this.text += text;
    this.#sending ??= Promise.resolve().then(() => this.#sendPending());
  }

  /** Call this after a reconnect. */
  resend(): void {
    this.#needsResend = true;
    this.append("");
  }

  /** Sends the rest if the node is up. */
  async close(): Promise<void> {
    this.#isClosed = true;
    await this.#sending;
  }

  async #sendPending(): Promise<void> {
    for (;;) {
      if (this.#needsResend) [this.#sentLength, this.#sentBytes, this.#needsResend] = [0, 0, false];
      // The first half of a surrogate pair is left for the next chunk.
      const text = this.text
        .slice(this.#sentLength, this.#sentLength + MAX_CHUNK_LENGTH)
        .replace(/[\ud800-\udbff]$/, "");
      if (!text) break;
      try {
        const { size } = await this.#connection.call<{ size: number }>(
          { type: "output", ...this.#reference, text, offset: this.#sentBytes },
          { retry: false },
        );
        this.#needsResend ||= size < this.#sentBytes;
        this.#sentLength += text.length;
        this.#sentBytes += Buffer.byteLength(text);
      } catch (error) {
        if (this.#isClosed || !isOutage(error)) break; // The result still has all the output.
        await waitBeforeRetry();
      }
    }
    this.#sending = undefined;
  }
}

/** Removes from `output` events what a repeated call or a rerun of the job sends again. */
export class OutputReceiver {
  #chunks: Buffer[] = [];
  #size = 0;

  /** Returns the new text, and whether it replaces all earlier text. */
  add(text: string, offset: number, isFinal = false): { text: string; replaces: boolean } {
    const data = Buffer.from(text);
    const received = Buffer.concat(offset < this.#size ? this.#chunks : []);
    const overlap = received.subarray(offset, isFinal ? undefined : offset + data.length);
    const replaces = !overlap.equals(data.subarray(0, overlap.length));
    if (replaces) [this.#chunks, this.#size] = [[], 0];
    const added = replaces
      ? Buffer.concat([received.subarray(0, offset), data])
      : data.subarray(overlap.length);
    this.#chunks.push(added);
    this.#size += added.length;
    return { text: added.toString(), replaces };
  }
}
