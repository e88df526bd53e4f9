// Rooms: their rows in the conversation list, and the selected room as a chat.

import { renderAvatar, renderPreview } from "./components.js";
import { renderComposer } from "./composer.js";
import { call, statusChanged } from "./connection.js";
import { directory, directoryLoaded } from "./directory.js";
import { $, h, render } from "./dom.js";
import { capitalize, formatCount, getAgentName } from "./format.js";
import { LiveQuery } from "./live-query.js";
import { renderActionButton, renderCancelButton } from "./message-actions.js";
import { renderRequest, renderTurn } from "./message.js";
import { isPending } from "./records.js";
import { sendMessage } from "./sent-messages.js";
import { isScrolledToEnd, renderPaneHeader } from "./thread-pane.js";
import { throttle } from "./throttle.js";
import { openRoom, view, viewChanged } from "./view-state.js";

const PAGE_SIZE = 50;
const MAX_UNREAD_COUNT = 500;
const pane = $("#chat");
const ownPostsQuery = new LiveQuery(PAGE_SIZE, renderRoom);
const unreadQuery = new LiveQuery(MAX_UNREAD_COUNT, renderRoom);
/** The state of the selected room. `posts` is null until it is loaded. */
let selection = createSelection("");

function createSelection(address) {
  return { address, posts: null, lastSequence: 0, hasEarlier: false, replyTo: null };
}

/** Returns the shortest address that identifies `room`: two nodes can create the same name. */
function getRoomAddress({ name, address, node }) {
  const isUnique = directory.rooms.filter((room) => room.name === name).length === 1;
  return isUnique ? address : `${address}@${node}`;
}

const findRoom = (address) =>
  directory.rooms.find((room) => [room.address, `${room.address}@${room.node}`].includes(address));

export function renderRoomRows() {
  const rows = directory.rooms.map((room) => {
    const address = getRoomAddress(room);
    const attributes = {
      onclick: () => openRoom(address),
      "aria-current": room === findRoom(view.room) && "true",
    };
    const detail = room.closed ? "closed" : formatCount(room.last_sequence, "post");
    const lines = h(
      "span.lines",
      h("span.address", address),
      h("span.preview", `${formatCount(room.members.length, "member")} · ${detail}`),
    );
    return h(
      "li",
      { "data-key": address },
      h("button.row.room", attributes, renderAvatar(`#${room.name}`), lines),
    );
  });
  return rows.length > 0 && h("ul.room-list.rows", rows);
}

/** A node has a room's history only while one of its agents is a member, or if it is the host. */
const hasHistory = ({ closed, node, members }) =>
  closed ||
  node === directory.self.node ||
  members.some((address) => address.endsWith(`@${directory.self.node}`));

const loadNewPosts = throttle(async () => {
  const [current, room] = [selection, findRoom(selection.address)];
  if (!room || !hasHistory(room)) return;
  const newCount = room.last_sequence - current.lastSequence;
  if (current.posts && newCount === 0) return;
  const isAppend = current.posts && newCount > 0 && newCount <= PAGE_SIZE;
  const limit = isAppend ? newCount : PAGE_SIZE;
  const before = room.last_sequence + 1;
  const posts = await call("room.history", { name: current.address, before, limit });
  if (isAppend && posts.length === newCount) {
    current.posts.push(...posts);
  } else {
    Object.assign(current, { posts, hasEarlier: posts[0]?.sequence > 1 });
  }
  current.lastSequence = room.last_sequence;
  renderRoom();
});

async function loadEarlierPosts() {
  const current = selection;
  const fields = { name: current.address, before: current.posts[0].sequence, limit: PAGE_SIZE };
  const posts = await call("room.history", fields);
  current.posts.unshift(...posts);
  current.hasEarlier = posts[0]?.sequence > 1;
  renderRoom();
}

function updateSelection() {
  if (selection.address !== view.room) selection = createSelection(view.room);
  const room = findRoom(view.room);
  ownPostsQuery.setFilter(room ? { recipient: room.address, agent: directory.self.address } : null);
  unreadQuery.setFilter(
    room
      ? { thread: room.address, recipient: directory.self.address, stuck: true, most_bytes: 0 }
      : null,
  );
  loadNewPosts({ immediate: true });
  renderRoom();
}

function renderRoom() {
  if (!view.room || !directory.self) return;
  const room = findRoom(view.room);
  if (!room) {
    render(pane, renderPaneHeader(view.room), h("p.empty", "This team has no such room."));
    return;
  }
  const posts = selection.posts ?? [];
  const postsById = new Map(posts.map((post) => [post.request_id, post]));
  const undeliveredPosts = (ownPostsQuery.records ?? []).filter(
    ({ state }) => state !== "answered" && state !== "cancelled",
  );
  const shouldScroll = isScrolledToEnd() || !$(`[data-key="${CSS.escape(view.room)}"] .post`, pane);
  const members = h(
    "span.hint",
    { title: room.members.join(", ") },
    room.members.map(getAgentName).join(", "),
  );
  render(
    pane,
    renderPaneHeader(view.room, members),
    h(
      "div.messages.posts",
      { "data-key": view.room },
      selection.hasEarlier &&
        renderActionButton(
          "button.more",
          "Earlier posts",
          { request_id: view.room },
          loadEarlierPosts,
        ),
      posts.map((post) => renderPost(post, postsById.get(post.reply_to))),
      undeliveredPosts.map(renderUndeliveredPost),
      selection.posts?.length === 0 && h("p.empty", "No posts yet."),
      !hasHistory(room) && h("p.empty", "Join this room to read it."),
    ),
    renderFooter(room),
  );
  if (shouldScroll) pane.scrollTop = pane.scrollHeight;
}

function renderPost(post, parent) {
  const side = post.from === directory.self.address ? "right" : "left";
  const onclick = () => {
    setReplyTo(post);
    $(".continuation textarea", pane)?.focus();
  };
  const bubble = h(
    "div.bubble",
    parent && h("blockquote", renderPreview(parent)),
    renderRequest(post),
  );
  return h(
    "article.post",
    { "data-key": post.sequence },
    renderTurn(
      { address: post.from, side, timestamp: post.ts },
      h("button.link", { onclick }, "reply"),
      bubble,
    ),
  );
}

/** Renders a post, join or leave that the room's node has not accepted. */
function renderUndeliveredPost(record) {
  const author = { address: record.from, side: "right", timestamp: record.history[0].ts };
  return h(
    "article.undelivered.exchange",
    { "data-key": record.number },
    renderTurn(author, null, h("div.bubble", renderRequest(record))),
    h(
      "p.summary",
      h("span", capitalize(record.summary)),
      isPending(record) && renderCancelButton(record),
    ),
  );
}

function setReplyTo(post) {
  selection.replyTo = post;
  renderRoom();
}

function renderFooter(room) {
  if (room.closed) {
    return h("footer.continuation", h("p.hint", `Closed, because ${room.node} left the team.`));
  }
  const { address, replyTo } = selection;
  const renderButton = (selector, label, operation, fields) =>
    renderActionButton(selector, label, { request_id: address }, () => call(operation, fields));
  if (!room.members.includes(directory.self.address)) {
    const label = `Join as ${directory.self.address}`;
    return h(
      "footer.continuation",
      renderButton("button.primary", label, "room.join", { name: address }),
    );
  }
  const numbers = (unreadQuery.records ?? []).map(({ number }) => number);
  const unreadFields = { numbers, as: getAgentName(directory.self.address) };
  async function onSubmit({ text, uploads, requestId }) {
    const reply_to = replyTo?.request_id ?? "";
    await sendMessage({
      to: address,
      params: JSON.stringify({ text }),
      request_id: requestId,
      reply_to,
      uploads,
    });
    setReplyTo(null);
  }
  const label = `Post as ${directory.self.address}. @name wakes an agent.`;
  return h(
    "footer.continuation",
    h(
      "div.room-actions",
      replyTo &&
        h("button.link", { onclick: () => setReplyTo(null) }, `Replying to ${replyTo.from} ✕`),
      numbers.length > 0 &&
        renderButton("button.link", `Mark ${numbers.length} as read`, "mark_read", unreadFields),
      renderButton("button.link", "Leave", "room.leave", { name: address }),
    ),
    renderComposer({ draftKey: address, label, submitLabel: "Post", onSubmit }),
  );
}

for (const emitter of [viewChanged, directoryLoaded, statusChanged]) {
  emitter.subscribe(updateSelection);
}
