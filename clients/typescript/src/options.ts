// The options and callbacks of `Agent`.

import type * as api from "./api.ts";
import type { Schema, Validator } from "./validation.ts";

export interface AgentOptions {
  /** The node's home. The default is CONDUIT_HOME, then ~/.conduit. */
  home?: string;
  description?: string;
  /** The path of the `conduit` command, which starts the node. By default it is found on PATH. */
  command?: string;
}

/** Times are in seconds. */
export interface WaitOptions extends Pick<api.WaitCall, "until" | "timeout"> {
  /** Ends the wait. The message continues: use `cancel` to stop it. */
  signal?: AbortSignal;
  /** Answers the handler's questions. Without it, a question ends the wait as `input_required`. */
  onInput?: (question: api.QuestionView) => string | Promise<string>;
}

export interface SendOptions
  extends WaitOptions,
    Pick<api.SendCall, "ttl" | "delay" | "traceparent"> {
  /** An idempotency key: the same id with the same content is sent once. */
  id?: string;
  replyTo?: string;
  /** The paths of files to send. */
  attach?: readonly string[];
  /** Sends a notification, which is finished once it is read. */
  noReply?: boolean;
}

export interface AskOptions<T> extends Omit<SendOptions, "until" | "noReply"> {
  /** Validates the result, and determines its type. */
  resultType?: Validator<T>;
}

export interface StreamOptions extends Omit<SendOptions, "until" | "noReply"> {
  /** Called if the job ran again with other output. The next chunk then starts from the beginning. */
  onRestart?: () => void;
}

export interface BroadcastOptions
  extends Pick<SendOptions, "until" | "timeout" | "ttl" | "signal">,
    Pick<api.BroadcastCall, "capability"> {
  excludeSelf?: boolean;
}

export interface InboxOptions extends Pick<api.InboxCall, "limit" | "peek" | "unanswered"> {
  /** The seconds to wait for the first message. */
  wait?: number;
  signal?: AbortSignal;
}

export interface ServeOptions
  extends Pick<api.ServeCall, "concurrency" | "allow" | "capabilities" | "budget" | "timeout"> {
  /** The limit on attempts after `RetryLater`. */
  maxAttempts?: number;
  /** Allows a request to run again if this process dies while it runs. */
  retrySafe?: boolean;
  /** Called once the agent is registered. */
  ready?: () => void;
  /** Stops serving. */
  signal?: AbortSignal;
}

export interface MethodOptions<Params> {
  description?: string;
  params?: Schema<Params>;
  result?: Schema;
}

export interface HandlerContext {
  message: api.Message;
  /** Aborted when the sender cancels the request, or the agent stops serving. */
  signal: AbortSignal;
}

export type Handler<Input> = (input: Input, context: HandlerContext) => unknown;
