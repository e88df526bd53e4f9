// Written by `conduit install`, which overwrites it. source: agent-conduit
import { spawn } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";

const HOOK_COMMAND = ["HOOK_COMMAND"];
const RESTART_DELAY_MS = 1000;

/** Run `conduit hook`. Resolves to its JSON output, `{}` if it has none, or null if it fails. */
function runHook(options, input, signal) {
  return new Promise((resolve) => {
    const [program, ...args] = [...HOOK_COMMAND, ...options];
    const child = spawn(program, args, { stdio: ["pipe", "pipe", "ignore"], signal });
    let output = "";
    child.stdout.setEncoding("utf8").on("data", (chunk) => (output += chunk));
    child.on("error", () => resolve(null));
    child.on("close", (status) => resolve(status === 0 ? JSON.parse(output || "{}") : null));
    child.stdin.on("error", () => {}).end(input);
  });
}

let lastEvent = Promise.resolve();

/** Pass one event to conduit, after all earlier events. */
function sendEvent(name, sessionId) {
  const event = JSON.stringify({ hook_event_name: `conduit.${name}`, session_id: sessionId });
  return (lastEvent = lastEvent.then(() => runHook([], event)));
}

/** Call `wake` whenever the idle session has unread messages, until `signal` aborts. */
async function runWakeLoop(wake, signal, options = []) {
  for (let result; (result = await runHook([...options, "--wake"], "", signal)); ) {
    // If `wake` fails, the node sees that no turn starts, and tells the sender.
    if (result.notice) await wake(result).catch(() => {});
    else await sleep(RESTART_DELAY_MS);
  }
}
