// Adaptive rate limiting of refreshes, which bounds the load that a page puts on its node.

import { connection } from "./connection.js";
import { showError } from "./notice.js";

const DELAY_TO_DURATION_RATIO = 8;
const MAX_DELAY_MS = 3000;
const runnersAwaitingVisibility = new Set();

/**
 * Returns a function that schedules `task`. The task starts at once when idle, never overlaps
 * itself, and is deferred while the tab is hidden. The delay between runs is proportional to the
 * duration of the last run. `{immediate: true}` skips the delay.
 */
export function throttle(task) {
  let isScheduled = false;
  let isRunning = false;
  let skipDelay = false;
  let endDelay = () => {};

  async function run() {
    if (isRunning) return;
    isRunning = true;
    while (isScheduled && !document.hidden && connection.status === "live") {
      isScheduled = skipDelay = false;
      const startTime = performance.now();
      await task().catch((error) => error.code === "node_unavailable" || showError(error));
      const delay = (performance.now() - startTime) * DELAY_TO_DURATION_RATIO;
      if (skipDelay) continue;
      await new Promise((resolve) => {
        endDelay = resolve;
        setTimeout(resolve, Math.min(delay, MAX_DELAY_MS));
      });
    }
    if (isScheduled && document.hidden) runnersAwaitingVisibility.add(run);
    isRunning = false;
  }

  return ({ immediate = false } = {}) => {
    isScheduled = true;
    skipDelay ||= immediate;
    if (skipDelay) endDelay();
    run();
  };
}

document.addEventListener("visibilitychange", () => {
  const runners = [...runnersAwaitingVisibility];
  runnersAwaitingVisibility.clear();
  for (const run of runners) run();
});
