// The agent directory: this node, its links, the other nodes, every agent's card and the rooms.

import { call, directoryChanged, messagesChanged } from "./connection.js";
import { createEmitter } from "./events.js";
import { throttle } from "./throttle.js";

// The node measures round-trip times at this interval, and does not announce new values.
const POLL_INTERVAL_MS = 10000;

/** `self` is null until the first response. `self.address` is the agent that the page sends as. */
export const directory = { self: null, links: [], nodes: [], agents: [], rooms: [] };
export const directoryLoaded = createEmitter();

export const findCard = (address) => directory.agents.find((card) => card.address === address);

const refreshDirectory = throttle(async () => {
  const [self, nodes, agents, rooms] = await Promise.all([
    call("node"),
    call("nodes"),
    call("agents", { examples: true }),
    call("room.list"),
  ]);
  Object.assign(directory, { self, links: self.links, nodes, agents, rooms });
  directoryLoaded.emit();
});

directoryChanged.subscribe(() => refreshDirectory({ immediate: true }));
messagesChanged.subscribe(() => refreshDirectory()); // Cards hold unread counts and activity.
setInterval(refreshDirectory, POLL_INTERVAL_MS);
