// Properties derived from the records that the `log` operation returns.

import { directory, findCard } from "./directory.js";
import { getAgentName, getNodeName } from "./format.js";

export const STATE_SEQUENCE = ["queued", "accepted", "delivered", "read", "answered"];

export const isPending = ({ state, no_reply }) =>
  STATE_SEQUENCE.slice(0, no_reply ? -2 : -1).includes(state);
export const getStartTime = (record) => record.history[0].ts;
export const isLocalAddress = (address) => getNodeName(address) === directory.self?.node;

/** Returns the fields that identify a sent message, for `wait`, `cancel` and `retry`. */
export function getSentMessageFields({ request_id, from }) {
  return { request_id, as: isLocalAddress(from) ? getAgentName(from) : "" };
}

/** Whether `record` is an open request to an agent of this node that has no handler. */
export function acceptsReply(record) {
  const hasArrived = record.state === "delivered" || record.state === "read";
  return (
    hasArrived && isPending(record) && isLocalAddress(record.to) && !findCard(record.to)?.served
  );
}
