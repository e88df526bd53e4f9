import { execFile } from "node:child_process";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { promisify } from "node:util";
import { Agent, type ServeOptions } from "../src/index.ts";

/** A real node in a scratch home. The `conduit` command must be on PATH. */
export class ScratchNode {
  readonly directory = mkdtempSync(join(tmpdir(), "conduit-"));
  readonly home = join(this.directory, "home");
  readonly #agents: Agent[] = [];

  constructor() {
    const broker = "mqtt://127.0.0.1:1";
    Object.assign(process.env, {
      HOME: this.directory,
      CONDUIT_BROKER: broker,
      CONDUIT_NODE: "lab",
    });
  }

  createAgent(name: string): Agent {
    const agent = new Agent(name, { home: this.home });
    this.#agents.push(agent);
    return agent;
  }

  async run(...args: string[]): Promise<string> {
    const env = { ...process.env, CONDUIT_HOME: this.home };
    return (await promisify(execFile)("conduit", args, { env })).stdout;
  }

  async getPid(): Promise<number> {
    return JSON.parse(await this.run("status", "--json")).pid;
  }

  async destroy(): Promise<void> {
    await Promise.all(this.#agents.map((agent) => agent.close()));
    await this.run("down");
    rmSync(this.directory, { recursive: true });
  }
}

/** Starts `agent.serve`, and resolves once the agent is registered. */
export function startServing(agent: Agent, options: ServeOptions = {}): Promise<void> {
  return new Promise((ready, reject) => agent.serve({ ...options, ready }).catch(reject));
}
