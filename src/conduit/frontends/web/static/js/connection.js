// The WebSocket to `conduit ui`: calls, their responses, and pushed updates.

import { createEmitter } from "./events.js";

const RECONNECT_DELAY_MS = 1000;
const pendingCalls = new Map();
let socket;
let lastCallId = 0;

/** `status` is connecting, live, stopped (the node), unreachable (the server) or unauthorized. */
export const connection = { status: "connecting", errorMessage: null };

export const statusChanged = createEmitter();
export const directoryChanged = createEmitter();
/** Emits the numbers of the changed messages, or null if any message may have changed. */
export const messagesChanged = createEmitter();

/** Calls `operation` on the server. `onEvent` receives the call's progress and output. */
export function call(operation, fields = {}, onEvent = null) {
  return new Promise((resolve, reject) => {
    if (socket?.readyState !== WebSocket.OPEN) throw createUnreachableError();
    pendingCalls.set(++lastCallId, { resolve, reject, onEvent });
    socket.send(JSON.stringify({ id: lastCallId, operation, fields }));
  });
}

/** Uploads `file` for use in one send or reply, and returns its upload id. */
export async function uploadFile(file) {
  const url = `/api/uploads?${new URLSearchParams({ name: file.name })}`;
  const response = await fetchWithToken(url, { method: "POST", body: file });
  if (!response) throw new Error(`Cannot upload ${file.name}. Attach it again.`);
  const { data, error } = await response.json();
  if (error) throw createError(error);
  return data.upload_id;
}

/** Returns a message id in the node's format: milliseconds, then random bytes, in hexadecimal. */
export function generateRequestId() {
  const toHex = (value, width) => value.toString(16).padStart(width, "0");
  const randomBytes = [...crypto.getRandomValues(new Uint8Array(10))];
  return toHex(Date.now(), 12) + randomBytes.map((byte) => toHex(byte, 2)).join("");
}

const createError = (fields) => Object.assign(new Error(fields.message), fields);
const createUnreachableError = () =>
  createError({ code: "node_unavailable", message: "`conduit ui` cannot be reached." });

const getToken = () => sessionStorage.getItem("token") ?? "";

function fetchWithToken(url, options = {}) {
  const headers = { Authorization: `Bearer ${getToken()}` };
  return fetch(url, { ...options, headers }).catch(() => null);
}

export function connect() {
  const token = getToken();
  if (!/^[\w-]+$/.test(token)) return setStatus("unauthorized");
  socket = new WebSocket(`ws://${location.host}/api/socket`, ["conduit", `token.${token}`]);
  socket.onmessage = (event) => handleFrame(JSON.parse(event.data));
  socket.onclose = async () => {
    for (const { reject } of pendingCalls.values()) reject(createUnreachableError());
    pendingCalls.clear();
    const response = await fetchWithToken("/api/token");
    if (response?.status === 401) return setStatus("unauthorized");
    setStatus("unreachable");
    setTimeout(connect, RECONNECT_DELAY_MS);
  };
}

function handleFrame({ id, data, error, updates }) {
  if (updates) return handleUpdates(updates);
  const { resolve, reject } = pendingCalls.get(id);
  pendingCalls.delete(id);
  if (error) reject(createError(error));
  else resolve(data);
}

function handleUpdates({ node, node_error, messages, directory, calls = {} }) {
  if (node) setStatus(node === "up" ? "live" : "stopped", node_error);
  // Changes made while disconnected were not announced.
  if (node === "up") [messages, directory] = [null, true];
  if (messages !== undefined) messagesChanged.emit(messages);
  if (directory) directoryChanged.emit();
  for (const [id, event] of Object.entries(calls)) pendingCalls.get(Number(id))?.onEvent?.(event);
}

function setStatus(status, errorMessage = null) {
  Object.assign(connection, { status, errorMessage });
  statusChanged.emit();
}
