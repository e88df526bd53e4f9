// Usage: node run_calls.js VERSION BINDING URL, with the bearer token in TOKEN.
// Calls the agents `shout` and `idle` with an official client, and prints the results as JSON.
const [version, binding, url] = process.argv.slice(2);
const sdk = await import(`a2a-${version}/client`);
const isLegacy = version === "0.3";

function fetchImpl(input, init = {}) {
  const headers = new Headers(init.headers);
  headers.set("Authorization", `Bearer ${process.env.TOKEN}`);
  return fetch(input, { ...init, headers });
}

function createClient(agentName) {
  const Transport = binding === "JSONRPC" ? sdk.JsonRpcTransportFactory : sdk.RestTransportFactory;
  const factory = new sdk.ClientFactory({
    transports: [new Transport({ fetchImpl })],
    cardResolver: new sdk.DefaultAgentCardResolver({ fetchImpl }),
  });
  return factory.createFromUrl(`${url}/${agentName}/`);
}

function buildRequest(text, blocking = true) {
  const messageId = crypto.randomUUID();
  return isLegacy
    ? {
        message: { kind: "message", messageId, role: "user", parts: [{ kind: "text", text }] },
        configuration: { blocking },
      }
    : {
        message: { messageId, role: 1, parts: [{ content: { $case: "text", value: text } }] },
        configuration: { returnImmediately: !blocking },
      };
}

const getText = ({ parts: [part] }) => (isLegacy ? part.text : part.content.value);

const [shout, idle] = await Promise.all([createClient("shout"), createClient("idle")]);
const task = await shout.sendMessage(buildRequest("sent"));
const events = await Array.fromAsync(shout.sendMessageStream(buildRequest("streamed")));
const payloads = events.map((event) => (isLegacy ? event : event.payload.value));
const pending = await idle.sendMessage(buildRequest("later", false));
console.log(
  JSON.stringify({
    card: (await shout.getAgentCard()).name,
    sent: getText(task.artifacts[0]),
    streamed: getText(payloads.flatMap((payload) => payload.artifact ?? payload.artifacts ?? [])[0]),
    fetched: getText((await shout.getTask({ id: task.id })).artifacts[0]),
    cancelled: (await idle.cancelTask({ id: pending.id })).status.state,
    isMissing: await shout.getTask({ id: "missing" }).catch((error) => /no task|not found/i.test(error.message)),
  }),
);
