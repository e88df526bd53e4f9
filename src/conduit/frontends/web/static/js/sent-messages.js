// Sending messages, and following the progress and output of those that are pending.

import { call } from "./connection.js";
import { directory } from "./directory.js";
import { createEmitter } from "./events.js";
import { getSentMessageFields, isPending } from "./records.js";

const MIN_WATCH_INTERVAL_MS = 1000;
const MAX_OUTPUT_LENGTH = 65536;
const watchesByNumber = new Map();

export const outputChanged = createEmitter();

/** Sends a message as the page's agent, and returns its status once it is stored. */
export async function sendMessage(fields) {
  const status = await call("send", fields);
  watchMessage({ ...status, from: directory.self.address });
  return status;
}

/** Returns `{progress, output}` for a pending message that this node sent, and keeps it current. */
export function getLiveOutput(record) {
  if (record.sent && isPending(record)) return watchMessage(record);
  watchesByNumber.delete(record.number);
  return { progress: "", output: "" };
}

/** Starts a `watch` call unless one is active. The call expires, and the next render renews it. */
function watchMessage(record) {
  const watch = watchesByNumber.get(record.number) ?? { progress: "", output: "", cursor: "" };
  watchesByNumber.set(record.number, watch);
  if (watch.isActive) return watch;
  watch.isActive = true;

  function handleEvent({ progress = watch.progress, output = "", cursor = watch.cursor, reset }) {
    Object.assign(watch, { progress, cursor });
    watch.output = ((reset ? "" : watch.output) + output).slice(-MAX_OUTPUT_LENGTH);
    outputChanged.emit();
  }

  const fields = { ...getSentMessageFields(record), cursor: watch.cursor };
  const minInterval = new Promise((resolve) => setTimeout(resolve, MIN_WATCH_INTERVAL_MS));
  Promise.allSettled([call("watch", fields, handleEvent), minInterval]).then(([{ value }]) => {
    watch.isActive = false;
    if (value && !isPending(value)) watchesByNumber.delete(record.number);
    else if (value) outputChanged.emit();
  });
  return watch;
}
