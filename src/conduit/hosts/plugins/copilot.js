
// Copilot CLI's extension: wakes an idle session. The hooks add the messages, and report
// all activity but the end of an interrupted turn.
const { joinSession } = await import("@github/copilot-sdk/extension");
const session = await joinSession();

session.on("session.idle", () => sendEvent("idle", session.sessionId));

runWakeLoop(({ notice }) => session.send({ prompt: notice, mode: "enqueue" }), undefined, [
  "--session",
  session.sessionId,
]);
