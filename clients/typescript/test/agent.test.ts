import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { z } from "zod";
import { Agent, Reply, RetryLater, Unanswered } from "../src/index.ts";
import { ScratchNode, startServing } from "./scratch-node.ts";

const node = new ScratchNode();
const caller = node.createAgent("caller");
after(() => node.destroy());

test("validators become the contract, and type both ends", async () => {
  const params = z.object({ a: z.number(), b: z.number().default(1) });
  const odd = z.object({ n: z.number().refine((n) => n % 2 === 1, "must be odd") });
  await startServing(
    node
      .createAgent("adder")
      .method("add", { params, result: z.number(), description: "Adds." }, ({ a, b }) => a + b)
      .method("odd", { params: odd, result: z.string() }, ({ n }) => n)
      .method("year", { params: z.object({ date: z.coerce.date() }) }, ({ date }) =>
        date.getFullYear(),
      )
      .method("plain", { params: { type: "array" } }, (items) => items),
  );
  const sum: number = await caller.ask("adder", "add", { a: 2 }, { resultType: z.number() });
  assert.equal(sum, 3);
  const { add } = (await caller.card("adder")).methods;
  assert.deepEqual(
    [add?.description, add?.params?.required, add?.result?.type],
    ["Adds.", ["a"], "number"],
  );
  assert.equal(await node.run("ask", "--to=adder", "--method=add", '--params={"a":4}'), "5\n");

  const refusal = { name: "ConduitError", code: "invalid_params" };
  await assert.rejects(caller.ask("adder", "add", { a: "x" }), refusal);
  await assert.rejects(caller.ask("adder", "plain", {}), refusal);
  await assert.rejects(caller.ask("adder", "odd", { n: 2 }), {
    code: "invalid_params",
    message: /n: must be odd/,
  });
  await assert.rejects(caller.ask("adder", "odd", { n: 1 }), {
    code: "handler_failed",
    message: /Invalid result/,
  });
  await assert.rejects(caller.ask("adder", "add", { a: 1 }, { resultType: z.string() }), {
    name: "Unanswered",
    code: "invalid_result",
  });
  assert.equal(await caller.ask("adder", "year", { date: "2020-06-01" }), 2020);
  await assert.rejects(caller.ask("adder", "year", []), refusal);
  assert.equal(await caller.ask("adder", "add", { a: 2 ** 60, b: 0 }), 2 ** 60);
  assert.deepEqual(await caller.inbox(), []);
});

test("values pass unchanged or are refused", async () => {
  await startServing(
    node.createAgent("echo").handle(({ method, params }) => {
      if (method === "throw") throw new RangeError("out of range");
      if (method === "reject") throw Object.assign(Object.create(null), { status: 500 });
      if (method === "later") throw new RetryLater(params === "far" ? 1e300 : Number.NaN);
      if (method === "generate")
        return (function* () {
          yield* "abc";
        })();
      return method === "nan" ? Number.NaN : params;
    }),
  );
  const value = { id: 2n ** 63n + 1n, ratio: 0.1, text: "é\n\u2028😀".repeat(50_000), none: null };
  assert.deepEqual(await caller.ask("echo", "any", value), value);
  assert.deepEqual(await caller.ask("echo", "plain text"), { text: "plain text" });
  const binary = [Buffer.from("hi"), new Uint8Array([255]), new Float32Array([0.5])];
  assert.deepEqual(await caller.ask("echo", "any", binary), ["aGk=", "/w==", [0.5]]);
  assert.equal(await caller.ask("echo", "generate", {}), "abc");
  await assert.rejects(caller.ask("echo", "reject", {}), { message: /status: 500/ });
  await assert.rejects(caller.ask("echo", "later", "nan"), { message: /delay=NaN/ });
  await assert.rejects(caller.ask("echo", "later", "far"), { state: "failed" });
  const opaque = [new Map(), new Error("x"), /x/, new Date(Number.NaN), new ArrayBuffer(1)];
  for (const invalid of [Number.NaN, "\ud800", ...opaque]) {
    await assert.rejects(caller.ask("echo", "any", [invalid]), { code: "invalid_params" });
  }
  await assert.rejects(caller.ask("echo", "x".repeat(11 * 2 ** 20)), { code: "too_large" });
  await assert.rejects(caller.ask("echo", "nan", {}), { name: "Unanswered", message: /NaN/ });
  await assert.rejects(caller.ask("echo", "throw", {}), {
    code: "handler_failed",
    message: "RangeError: out of range",
  });
  await assert.rejects(caller.ask("ecko", "hi"), { code: "unknown_agent" });
});

test("rooms are created, joined, read and left", async () => {
  const [ann, bob] = [node.createAgent("ann"), node.createAgent("bob")];
  await ann.createRoom("release");
  assert.deepEqual((await bob.joinRoom("release")).members, ["ann@lab", "bob@lab"]);
  for (const text of ["one", "two"]) await ann.send("room:release", text);
  const posts = await bob.roomHistory("release", { limit: 1 });
  assert.deepEqual(
    posts.map((post) => post.params),
    [{ text: "two" }],
  );
  assert.equal((await bob.inbox()).length, 2);
  assert.ok((await bob.leaveRoom("room:release")).ok);
  assert.deepEqual(
    (await bob.rooms()).map((room) => room.members),
    [["ann@lab"]],
  );
  await assert.rejects(bob.joinRoom("missing"), { code: "unknown_room" });
});

test("broadcast and retry collect their answers", async () => {
  let runCount = 0;
  const sender = node.createAgent("announcer");
  const counter = node.createAgent("counter").handle(() => ++runCount);
  await startServing(counter, { capabilities: ["count"] });
  const [status, ...others] = await sender.broadcast(
    "next",
    {},
    { capability: "count", until: "answered" },
  );
  assert.deepEqual([status?.result, others], [1, []]);
  assert.equal((await sender.retry(status?.request_id ?? "", { until: "answered" })).result, 2);
  assert.deepEqual(await sender.inbox(), []);
});

test("attachments travel in both directions", async () => {
  const path = join(node.directory, "data.bin");
  writeFileSync(path, "\0abc");
  await startServing(
    node.createAgent("mirror").handle(
      ({ attachments }) =>
        new Reply(
          "ok",
          attachments.map((file) => file.path),
        ),
    ),
  );
  const status = await caller.send("mirror", "see", undefined, {
    attach: [path],
    until: "answered",
  });
  assert.deepEqual(
    status.attachments.map((file) => readFileSync(file.path, "utf8")),
    ["\0abc"],
  );
});

test("a timed-out ask can be collected, answered and awaited", async () => {
  const desk = node.createAgent("desk");
  await desk.register();
  await assert.rejects(desk.inbox({ wait: 60, signal: AbortSignal.timeout(1) }), {
    name: "TimeoutError",
  });
  const error = await caller.ask("desk", "hello", undefined, { timeout: 0 }).catch((e) => e);
  assert.ok(error instanceof Unanswered && error.code === "timeout");
  const [message] = await desk.inbox({ wait: 60 });
  assert.ok(message);
  assert.deepEqual([message.from, message.params], ["caller@lab", { text: "hello" }]);
  assert.deepEqual(await desk.inbox(), []);
  await desk.reply(message, { seen: true });
  assert.deepEqual((await caller.wait(error.requestId)).result, { seen: true });
});

test("cancel aborts the handler, and close interrupts it", async () => {
  const started = new EventTarget();
  const sleeper = node.createAgent("sleeper").handle(async (_message, { signal }) => {
    started.dispatchEvent(new Event("start"));
    await once(signal, "abort");
    signal.throwIfAborted();
  });
  await startServing(sleeper);
  const startRequest = (id: string) =>
    Promise.all([once(started, "start"), caller.send("sleeper", "wait", {}, { id })]);
  await startRequest("first");
  assert.equal((await caller.cancel("first", { timeout: 60 })).state, "cancelled");
  await startRequest("second");
  await sleeper.close();
  assert.equal((await caller.wait("second")).error?.code, "interrupted");
});

test("a message sent by a handler continues the chain", async () => {
  const looper = node.createAgent("looper");
  await startServing(looper.handle(() => looper.ask("looper", "again")));
  await assert.rejects(caller.ask("looper", "start"), { code: "hop_limit" });
});

test("TRACEPARENT starts a trace, and a handler continues that of its request", async (context) => {
  const [inherited, explicit] = ["a", "b"].map(
    (digit) => `00-${digit.repeat(32)}-${digit.repeat(16)}-01`,
  );
  process.env.TRACEPARENT = inherited;
  context.after(() => delete process.env.TRACEPARENT);
  const tracer = node.createAgent("tracer");
  tracer.handle(({ method, traceparent }) =>
    method === "outer" ? tracer.ask("tracer", "inner", {}) : traceparent,
  );
  await startServing(tracer);
  assert.equal(await caller.ask("tracer", "outer", {}), inherited);
  assert.equal(await caller.ask("tracer", "outer", {}, { traceparent: explicit }), explicit);
});

test("a missing command or unusable home is reported", async () => {
  const home = join(node.directory, "other");
  await assert.rejects(new Agent("a", { home, command: join(home, "missing") }).agents(), {
    code: "node_failed",
    message: /PATH/,
  });
  writeFileSync(home, "");
  await assert.rejects(new Agent("a", { home }).agents(), { code: "bad_home" });
});

test("requests run once and in order across two kills of the node", async () => {
  const handled: number[] = [];
  const worker = node.createAgent("worker").method("run", { params: z.number() }, async (index) => {
    handled.push(index);
    if (index === 0 || index === 20) process.kill(await node.getPid(), "SIGKILL");
    return index * 2;
  });
  await startServing(worker);
  const indexes = [...Array(40).keys()];
  const results = await Promise.all(indexes.map((index) => caller.ask("worker", "run", index)));
  assert.deepEqual(
    results,
    indexes.map((index) => index * 2),
  );
  assert.deepEqual(handled, indexes);
  // A kill can undo the last confirmations, and those answers then return with a mark.
  const unmarked = (await caller.inbox()).filter((message) => !message.redelivered);
  assert.deepEqual(unmarked, []);
});

test("a stream has no gap or repeat across a question and a kill of the node", async () => {
  const seen = new EventTarget();
  const writer = node.createAgent("writer");
  writer.method("write", {}, async function* (_params, { message }) {
    for (const chunk of ["é😀", "two"]) {
      const acknowledged = once(seen, "chunk");
      yield chunk;
      await acknowledged;
    }
    yield await writer.requestInput(message, "Last word?", { choices: ["end"] });
  });
  await startServing(writer);
  const chunks = [];
  for await (const chunk of caller.stream("writer", "write", {}, { onInput: () => "END" })) {
    if (chunks.push(chunk) === 1) process.kill(await node.getPid(), "SIGKILL");
    seen.dispatchEvent(new Event("chunk"));
  }
  assert.deepEqual(chunks, ["é😀", "two", "end"]);
});

test("a stream that runs again with other output restarts or throws", async () => {
  const seen = new EventTarget();
  const begunIds = new Set<string>();
  const drafter = node.createAgent("drafter");
  drafter.method("draft", {}, async function* (_params, { message }) {
    if (begunIds.has(message.request_id)) {
      yield "final";
      return;
    }
    begunIds.add(message.request_id);
    const acknowledged = once(seen, "chunk");
    yield "draft";
    await acknowledged;
    throw new RetryLater(0);
  });
  await startServing(drafter, { maxAttempts: 2 });
  const events: string[] = [];
  const readStream = async (onRestart?: () => void) => {
    for await (const chunk of caller.stream("drafter", "draft", {}, { onRestart })) {
      events.push(chunk);
      seen.dispatchEvent(new Event("chunk"));
    }
  };
  await readStream(() => events.push("restart"));
  assert.deepEqual(events, ["draft", "restart", "final"]);
  const error = await readStream().catch((thrown) => thrown);
  assert.equal(error.code, "output_restarted");
  await caller.wait(error.requestId);
});

test("questions, retries and unstreamed results", async () => {
  let attemptCount = 0;
  const clerk = node.createAgent("clerk");
  clerk.method("confirm", {}, (_params, { message }) => clerk.requestInput(message, "Sure?"));
  clerk.method("flaky", {}, () => {
    if (++attemptCount < 2) throw new RetryLater(0);
    return { attemptCount };
  });
  await startServing(clerk, { maxAttempts: 2 });
  const error = await caller.ask("clerk", "confirm", {}).catch((thrown) => thrown);
  assert.ok(error instanceof Unanswered && error.question);
  assert.deepEqual([error.code, error.question.text], ["input_required", "Sure?"]);
  await caller.reply(error.question.request_id, "yes");
  assert.equal((await caller.wait(error.requestId)).result, "yes");
  assert.deepEqual(await Array.fromAsync(caller.stream("clerk", "flaky", {})), [
    '{"attemptCount":2}',
  ]);
  await assert.rejects(Array.fromAsync(caller.stream("clerk", "missing", {})), {
    code: "unknown_method",
  });
});

test("a question is cancelled after its timeout or an abort", async () => {
  const [asker, absent] = [node.createAgent("asker"), node.createAgent("absent")];
  const finished = Promise.withResolvers<PromiseSettledResult<string>[]>();
  asker.method("run", {}, async (_params, { message, signal }) => {
    const outcomes = await Promise.allSettled([
      asker.requestInput(message, "First?", { timeout: 0.1 }),
      asker.requestInput(message, "Second?", { signal: AbortSignal.timeout(100) }),
    ]);
    finished.resolve(outcomes);
    await once(signal, "abort");
  });
  await startServing(asker);
  await absent.send("asker", "run", {}, { id: "abandoned" });
  assert.deepEqual(
    (await finished.promise).map(({ status }) => status),
    ["rejected", "rejected"],
  );
  assert.deepEqual(await absent.inbox(), []);
  await absent.cancel("abandoned");
});

test("a request that arrives together with a stop stays delivered", async () => {
  const paused = node.createAgent("paused").method("run", {}, () => "ran");
  const ready = Promise.withResolvers<void>();
  const serving = paused.serve({ ready: ready.resolve });
  await ready.promise;
  const env = { ...process.env, CONDUIT_HOME: node.home };
  const send = ["send", "--as=caller", "--to=paused", "--method=run", "--id=unstarted"];
  assert.equal(spawnSync("conduit", send, { env }).status, 0); // These block the event loop.
  assert.equal(spawnSync("conduit", ["serve", "paused", "--stop"], { env }).status, 1);
  await serving;
  assert.equal((await caller.status("unstarted")).state, "delivered");
});

test("a handler that replies early keeps its slot until it returns", async () => {
  const agent = node.createAgent("early");
  const mayReturn = Promise.withResolvers<void>();
  await startServing(
    agent.handle(async (message) => {
      await agent.reply(message, "early");
      await mayReturn.promise;
    }),
  );
  assert.equal(await caller.ask("early", "first"), "early");
  const id = "after-early-reply";
  assert.equal((await caller.send("early", "second", undefined, { id })).state, "delivered");
  assert.equal(JSON.parse(await node.run("status", id, "--json")).state, "delivered");
  mayReturn.resolve();
  assert.equal((await caller.wait(id)).result, "early");
});
