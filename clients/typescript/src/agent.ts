import type * as api from "./api.ts";
import { Caller } from "./caller.ts";
import { ConduitError } from "./errors.ts";
import type { AgentOptions, Handler, MethodOptions, ServeOptions } from "./options.ts";
import { HandlerRuntime, isChunkSource, Reply } from "./runtime.ts";
import { toJsonSchema, validate } from "./validation.ts";

/** Acts as one agent: `name`, else CONDUIT_AGENT, else the node's own. */
export class Agent extends Caller {
  readonly #description: string | undefined;
  readonly #methods = new Map<string, api.Method>();
  readonly #handlers = new Map<string, Handler<unknown>>();
  #defaultHandler: Handler<api.Message> | undefined;
  #serving: { runtime: HandlerRuntime; finished: Promise<void> } | undefined;

  constructor(name?: string, options: AgentOptions = {}) {
    super(name, options);
    this.#description = options.description;
  }

  /** Publishes a card for an agent that collects its own messages. */
  async register(
    options: Pick<api.RegisterCall, "capabilities" | "metadata"> = {},
  ): Promise<api.CardView> {
    const name = this.name || (await this.connection.call<api.NodeStatus>({ type: "node" })).node;
    const description = this.#description;
    return this.connection.call({ ...options, type: "register", name, description });
  }

  /** Declares a method for `serve`. Its schemas become the contract on the agent's card. */
  method<Params = unknown>(
    name: string,
    { description = "", params, result }: MethodOptions<Params>,
    handler: Handler<Params>,
  ): this {
    this.#methods.set(name, {
      description,
      params: toJsonSchema(params, "input"),
      result: toJsonSchema(result, "output"),
    });
    const createError = (code: string, subject: string) => (text: string) =>
      new ConduitError(code, `Invalid ${subject} of ${name}: ${text}`);
    const checkResult = (value: unknown) =>
      validate(result, value, createError("handler_failed", "result"));
    this.#handlers.set(name, async (input, context) => {
      const validParams = await validate(params, input, createError("invalid_params", "params"));
      const value = await handler(validParams, context);
      if (value instanceof Reply) return new Reply(await checkResult(value.result), value.files);
      return isChunkSource(value) ? value : checkResult(value);
    });
    return this;
  }

  /** Passes `handler` each whole message for which no method is declared, plain text included. */
  handle(handler: Handler<api.Message>): this {
    this.#defaultHandler = handler;
    return this;
  }

  /** Handles requests until `close` is called, `signal` is aborted or the node stops the agent. */
  async serve({
    retrySafe,
    maxAttempts,
    ready,
    signal,
    ...options
  }: ServeOptions = {}): Promise<void> {
    if (!this.#handlers.size && !this.#defaultHandler) {
      throw new ConduitError("unknown_method", "The agent has no handler. Call method() first.");
    }
    if (this.#serving) throw new ConduitError("usage", "This Agent is already serving.");
    if (signal?.aborted) return;
    const registration = {
      ...options,
      as: this.name,
      description: this.#description,
      methods: Object.fromEntries(this.#methods),
      any_method: this.#defaultHandler !== undefined,
      retry_safe: retrySafe,
      max_attempts: maxAttempts,
    };
    const runtime = new HandlerRuntime(this.connection, registration, async (message, signal) => {
      const handler = this.#handlers.get(message.method);
      const context = { message, signal };
      return handler ? handler(message.params, context) : this.#defaultHandler?.(message, context);
    });
    const stop = () => runtime.stop();
    signal?.addEventListener("abort", stop);
    this.#serving = { runtime, finished: runtime.run(ready) };
    try {
      await this.#serving.finished;
    } finally {
      signal?.removeEventListener("abort", stop);
      this.#serving = undefined;
    }
  }

  /** Stops serving, and closes the connection. The node keeps running. */
  override async close(): Promise<void> {
    this.#serving?.runtime.stop();
    await Promise.allSettled([this.#serving?.finished]);
    await super.close();
  }
}
