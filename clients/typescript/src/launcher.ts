import { execFile } from "node:child_process";
import { existsSync, statSync } from "node:fs";
import { homedir } from "node:os";
import { join, resolve } from "node:path";
import { type NodeStatus, VERSION } from "./api.ts";
import { ConduitError } from "./errors.ts";
import { decodeLine } from "./json.ts";
import { Session } from "./session.ts";

/** Opens sessions to a home's node. `conduit up` starts or upgrades the node when necessary. */
export class Launcher {
  readonly #home: string;
  readonly #command: string;
  #socketPath: string;

  constructor(home?: string, command = "conduit") {
    const path = home || process.env.CONDUIT_HOME || "~/.conduit";
    this.#home = resolve(path.replace(/^~(?=\/|$)/, homedir));
    this.#command = command;
    this.#socketPath = join(this.#home, "node.sock");
  }

  /** Returns undefined if the node stopped again, or `conduit down` stopped it and it must stay so. */
  async openSession(mayStartStoppedNode: boolean): Promise<Session | undefined> {
    const session = await this.#connect(false);
    if (session) return session;
    if (!mayStartStoppedNode) {
      if (!existsSync(this.#home)) throw new ConduitError("bad_home", `${this.#home} was deleted.`);
      if (existsSync(join(this.#home, "run", "stopped"))) return undefined;
    }
    this.#socketPath = (await this.#startNode()).socket;
    return this.#connect(true);
  }

  async #connect(requiresCurrentVersion: boolean): Promise<Session | undefined> {
    if (!this.#isOwnSocket()) return undefined;
    const session = new Session(this.#socketPath);
    const version = await session.opened;
    if (version === undefined) return undefined;
    if (version.localeCompare(VERSION, "en", { numeric: true }) >= 0) return session;
    await session.close();
    if (!requiresCurrentVersion) return undefined;
    throw new ConduitError(
      "upgrade_required",
      `The node runs conduit ${version}, and this client needs ${VERSION}. Upgrade conduit.`,
    );
  }

  /** Any program could be listening on another user's socket. */
  #isOwnSocket(): boolean {
    try {
      return statSync(this.#socketPath).uid === process.getuid?.();
    } catch {
      return false; // `conduit up` reports the cause.
    }
  }

  #startNode(): Promise<NodeStatus> {
    const env = { ...process.env, CONDUIT_HOME: this.#home };
    return new Promise((resolve, reject) => {
      execFile(this.#command, ["up", "--json"], { env }, (cause, stdout, stderr) => {
        const output = stdout.startsWith("{") ? (decodeLine(stdout) as NodeStatus) : undefined;
        if (output?.socket) return resolve(output);
        if (output?.error) {
          return reject(new ConduitError(String(output.error.code), String(output.error.message)));
        }
        const message =
          cause?.code === "ENOENT"
            ? `The command ${this.#command} was not found. Install conduit and put it on PATH, ` +
              "or give its path as the option `command`."
            : `${this.#command} up failed: ${stderr.trim() || cause?.message || stdout}`;
        reject(new ConduitError("node_failed", message, { cause }));
      });
    });
  }
}
