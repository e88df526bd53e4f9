import { createConnection, type Socket } from "node:net";
import type { Event, Response } from "./api.ts";
import { decodeLine } from "./json.ts";

type Greeting = { type: "connected"; data: { version: string } };

const GREETING_TIMEOUT_MS = 15_000;

/** One open socket to the node. Leases and handler registrations end with it. */
export class Session {
  /** Resolves to the node's version, or to undefined if no node responds. */
  readonly opened: Promise<string | undefined>;
  readonly closed: Promise<void>;
  onLine: (line: Response | Event) => void = () => {};
  readonly #socket: Socket;

  constructor(path: string) {
    const opened = Promise.withResolvers<string | undefined>();
    const socket = createConnection(path).setEncoding("utf8");
    this.#socket = socket;
    this.opened = opened.promise;
    this.closed = new Promise((resolve) => socket.on("close", () => resolve()));
    socket.on("close", () => opened.resolve(undefined));
    socket.on("error", () => {}); // `close` follows every error.
    socket.setTimeout(GREETING_TIMEOUT_MS, () => socket.destroy());
    let partialLine = "";
    socket.on("data", (data: string) => {
      const lines = data.split("\n");
      lines[0] = partialLine + lines[0];
      partialLine = lines.pop() ?? "";
      for (const text of lines) {
        const line = decodeLine(text) as Greeting | Response | Event;
        if (line.type === "connected") {
          socket.setTimeout(0);
          opened.resolve(line.data.version);
        } else {
          this.onLine(line);
        }
      }
    });
  }

  /** Writes `line`, and calls `onWritten` once the kernel has it, if it ever does. */
  write(line: string, onWritten?: () => void): void {
    if (!this.#socket.writableCorked) {
      this.#socket.cork(); // The lines of one tick share a system call.
      process.nextTick(() => this.#socket.uncork());
    }
    this.#socket.write(line, (error) => error || onWritten?.());
  }

  /** Sets whether this socket keeps the process running. */
  setKeepsProcessAlive(keepsAlive: boolean): void {
    if (keepsAlive) this.#socket.ref();
    else this.#socket.unref();
  }

  close(): Promise<void> {
    this.#socket.ref().destroySoon();
    return this.closed;
  }
}
