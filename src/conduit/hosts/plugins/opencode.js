
/** OpenCode's plugin: reports activity, adds messages to each turn, and wakes an idle session. */
export const ConduitPlugin = async ({ client }) => {
  const shutdown = new AbortController();
  const subagentSessionIds = new Set();
  let current = {}; // The session of the latest prompt, with its agent, model and variant.

  const collectMessages = async (sessionID) =>
    sessionID === current.sessionID ? (await sendEvent("collect", sessionID))?.context : undefined;

  /** Return the session that OpenCode was started on, or else a new one, which it then shows. */
  async function findInitialSession(hostArguments) {
    const index = hostArguments.findIndex((word) => word === "-s" || word === "--session");
    if (index >= 0) return hostArguments[index + 1];
    if (hostArguments.includes("-c") || hostArguments.includes("--continue")) {
      const sessions = (await client.session.list()).data.filter((session) => !session.parentID);
      if (sessions.length) return sessions.sort((a, b) => b.time.updated - a.time.updated)[0].id;
    }
    const sessionID = (await client.session.create()).data.id;
    await client.tui.publish({ body: { type: "tui.session.select", properties: { sessionID } } });
    return sessionID;
  }

  async function wake({ notice, host_arguments }) {
    const { sessionID, ...selection } = current; // Omitting the selection would reset it.
    await client.session.promptAsync({
      path: { id: sessionID ?? (await findInitialSession(host_arguments)) },
      body: { ...selection, parts: [{ type: "text", text: notice }] },
    });
  }

  runWakeLoop(wake, shutdown.signal);
  return {
    dispose: async () => shutdown.abort(),

    event: async ({ event: { type, properties } }) => {
      if (type === "session.created" || type === "session.updated") {
        if (properties.info.parentID) subagentSessionIds.add(properties.info.id);
      } else if (type === "session.deleted" && properties.info.id === current.sessionID) {
        current = {};
      } else if (type === "permission.asked" || type === "permission.replied") {
        sendEvent(type === "permission.asked" ? "blocked" : "working", current.sessionID);
      } else if (type === "session.idle" && properties.sessionID === current.sessionID) {
        sendEvent("idle", current.sessionID);
      }
    },

    "chat.message": async ({ sessionID, variant }, { message, parts }) => {
      if (subagentSessionIds.has(sessionID)) return;
      current = { sessionID, agent: message.agent, model: message.model, variant };
      const text = await collectMessages(sessionID);
      if (!text) return;
      const id = `${parts.at(-1)?.id ?? `prt_${message.id}`}c`; // Parts are ordered by id.
      parts.push({ id, sessionID, messageID: message.id, type: "text", text, synthetic: true });
    },

    "tool.execute.after": async ({ sessionID }, result) => {
      if (typeof result?.output !== "string") return; // An MCP tool's result has another shape.
      const text = await collectMessages(sessionID);
      if (text) result.output += `\n\n${text}`;
    },
  };
};
