// Generated from conduit.api by `make typescript-api`. Do not edit.

export const VERSION = "0.2.0";
export const MAX_LINE_BYTES = 9437184;
export const MAX_ERROR_LENGTH = 4000;
export const ANSWER_TIMEOUT_SECONDS = 300.0;
export const RETRY_DELAY_SECONDS = 0.1;
export const RETRY_TIMEOUT_SECONDS = 30.0;

export const TERMINAL_STATES: ReadonlySet<string> = new Set(["answered", "cancelled", "expired", "failed"]);

export type ErrorCode =
  | "unknown_agent"
  | "ambiguous_agent"
  | "unknown_room"
  | "unknown_method"
  | "invalid_params"
  | "invalid_result"
  | "invalid_name"
  | "invalid_id"
  | "invalid_schema"
  | "invalid_card"
  | "invalid_attachment"
  | "not_allowed"
  | "too_large"
  | "unknown_message"
  | "ambiguous_message"
  | "id_conflict"
  | "already_finished"
  | "not_finished"
  | "withdrawn"
  | "hop_limit"
  | "mailbox_full"
  | "disk_full"
  | "damaged_file"
  | "turn_budget"
  | "handler_failed"
  | "interrupted"
  | "handler_timeout"
  | "input_required"
  | "deadlock"
  | "retry_later"
  | "expired"
  | "cancelled"
  | "unconfirmed"
  | "pruned"
  | "output_restarted"
  | "timeout"
  | "cloned"
  | "upgrade_required"
  | "invalid_code"
  | "mangled_code"
  | "wrong_code"
  | "revoked_code"
  | "used_code"
  | "expired_code"
  | "name_taken"
  | "two_teams"
  | "no_answer"
  | "removed"
  | "unknown_node"
  | "confirmation_required"
  | "unknown_connection"
  | "invalid_address"
  | "invalid_broker"
  | "invalid_link"
  | "invalid_target"
  | "invalid_url"
  | "dns_failed"
  | "tcp_failed"
  | "tls_failed"
  | "handshake_failed"
  | "broker_refused"
  | "broker_busy"
  | "broker_silent"
  | "duplicate_client"
  | "probe_lost"
  | "link_failed"
  | "link_lost"
  | "listen_failed"
  | "ssh_host_key"
  | "ssh_refused"
  | "conduit_missing"
  | "command_failed"
  | "bad_stream"
  | "invalid_topic"
  | "wrong_topic"
  | "no_subscribers"
  | "open_conflict"
  | "invalid_token"
  | "gateway_refused"
  | "gateway_unreachable"
  | "gateway_unsupported"
  | "gateway_error"
  | "target_busy"
  | "reply_unavailable"
  | "agent_refused"
  | "agent_unreachable"
  | "unknown_task"
  | "PERMISSION_DENIED"
  | "bad_home"
  | "access_denied"
  | "node_failed"
  | "node_hung"
  | "node_unresponsive"
  | "node_unavailable"
  | "store_unavailable"
  | "backup_failed"
  | "invalid_backup"
  | "home_exists"
  | "store_damaged"
  | "store_too_new"
  | "sqlite_too_old"
  | "stopped"
  | "INVALID_PARAMS"
  | "INTERNAL_ERROR"
  | "usage"
  | "invalid_config"
  | "unknown_command"
  | "unknown_host"
  | "no_window"
  | "no_service"
  | "not_supported"
  | "missing_extra"
  | "port_unavailable"
  | "os_error"
  | "demo_failed";

export type SocketCall =
  | AgentsCall
  | CheckNameCall
  | RegisterCall
  | HeartbeatCall
  | UnregisterCall
  | AttachSessionCall
  | DetachSessionCall
  | WaitForWakeCall
  | ActivityCall
  | RoomCreateCall
  | RoomJoinCall
  | RoomLeaveCall
  | RoomHistoryCall
  | RoomListCall
  | ServeCall
  | StartedCall
  | LeaveCall
  | DetachCall
  | ApplyCall
  | UnserveCall
  | HandlersCall
  | SendCall
  | OfferFilesCall
  | BroadcastCall
  | WaitCall
  | StatusCall
  | CancelCall
  | RetryCall
  | InboxCall
  | ConfirmCall
  | ReleaseCall
  | ReplyCall
  | ProgressCall
  | OutputCall
  | RequestInputCall
  | LogCall
  | SentCall
  | StuckCall
  | ListenCall
  | NodeCall
  | DoctorCall
  | ConfigureCall
  | ConfigCall
  | BackupCall
  | DeleteCall
  | MetricsCall
  | StopCall
  | InviteCall
  | RevokeCall
  | GuestsCall
  | InvitationsCall
  | JoinCall
  | NodesCall
  | RemoveCall
  | AddConnectionCall
  | RemoveConnectionCall
  | LinkCall
  | OpenConnectCall
  | OpenExposeCall
  | OpenAgentsCall;

/** Lists cards: all, the one for `name`, or those with `capability`. */
export interface AgentsCall {
  type: "agents";
  id?: unknown;
  name?: string;
  capability?: string;
  examples?: boolean;
}

/** Says whether `as` is an agent of this node, and if not, which one it may be a typo of. */
export interface CheckNameCall {
  type: "check_name";
  id?: unknown;
  as?: string;
}

/** Creates or updates a local agent's card. */
export interface RegisterCall {
  type: "register";
  id?: unknown;
  name: string;
  description?: string | null;
  agent_type?: string | null;
  capabilities?: Array<string>;
  metadata?: unknown;
  heartbeat?: number;
  open?: boolean;
  notify?: NotificationTarget | null;
}

/** Where a person is told of waiting requests: a `command` or a `url`. It is persisted. */
export interface NotificationTarget {
  command?: Array<string>;
  url?: string;
  cwd?: string;
  env?: Record<string, string>;
  include_text?: boolean;
}

/** Records that the agent `name` is alive. */
export interface HeartbeatCall {
  type: "heartbeat";
  id?: unknown;
  name: string;
}

/** Removes the agent `name`, and fails its unread requests. */
export interface UnregisterCall {
  type: "unregister";
  id?: unknown;
  name: string;
}

/** With a `description`, the agent is online only while a connection has attached it. */
export interface AttachSessionCall {
  type: "session.attach";
  id?: unknown;
  as?: string;
  description?: string;
}

/** Undoes this connection's `session.attach`. */
export interface DetachSessionCall {
  type: "session.detach";
  id?: unknown;
  as?: string;
}

/** Responds once the agent is idle and a message needs a turn. It leases nothing. */
export interface WaitForWakeCall {
  type: "session.wait";
  id?: unknown;
  as?: string;
  timeout?: number;
  budget?: number;
}

/** Updates what an agent that collects its own messages is doing. None leaves a field as is. */
export interface ActivityCall {
  type: "activity";
  id?: unknown;
  as?: string;
  activity?: "blocked" | "idle" | "working" | null;
  wakeable?: boolean | null;
  online?: boolean | null;
}

/** Creates a room on this node. */
export interface RoomCreateCall {
  type: "room.create";
  id?: unknown;
  as?: string;
  name: string;
}

/** Adds the agent to the room's members. */
export interface RoomJoinCall {
  type: "room.join";
  id?: unknown;
  as?: string;
  name: string;
}

/** Removes the agent from the room's members. */
export interface RoomLeaveCall {
  type: "room.leave";
  id?: unknown;
  as?: string;
  name: string;
}

/** Responds with the newest posts before the sequence number `before`, up to 16 MiB. */
export interface RoomHistoryCall {
  type: "room.history";
  id?: unknown;
  as?: string;
  name: string;
  limit?: number;
  before?: number;
}

/** Lists the team's rooms. */
export interface RoomListCall {
  type: "room.list";
  id?: unknown;
}

/** Attaches this connection as a handler, which then receives `work` events. */
export interface ServeCall {
  type: "serve";
  id?: unknown;
  as?: string;
  token: string;
  methods?: Record<string, Method>;
  any_method?: boolean;
  description?: string | null;
  capabilities?: Array<string>;
  allow?: Array<string>;
  concurrency?: number;
  retry_safe?: boolean;
  budget?: number;
  warm?: boolean;
  plain_command?: boolean;
  acknowledges?: boolean;
  holds_slots?: boolean;
  open?: boolean;
  holding?: Array<number> | null;
  running?: Array<number>;
  detached_as?: string;
  timeout?: number;
  max_attempts?: number;
  grace_period?: number;
  command?: Array<string>;
}

/** One declared method, with the JSON Schemas of its params and its result. */
export interface Method {
  description?: string;
  params?: Record<string, unknown> | null;
  result?: Record<string, unknown> | null;
}

/** Reports that the handler is about to begin these requests. */
export interface StartedCall {
  type: "started";
  id?: unknown;
  numbers: Array<number>;
  quiet?: boolean;
}

/** Detaches the handler with `token`. The requests that it has not begun are requeued. */
export interface LeaveCall {
  type: "leave";
  id?: unknown;
  token: string;
  begun?: Array<number>;
}

/** Starts a handler that the node supervises. */
export interface DetachCall {
  type: "detach";
  id?: unknown;
  agent: string;
  args: Array<string>;
  stdin: string;
  cwd: string;
  env: Record<string, string>;
}

/** Makes `handlers` the node's whole set of declared handlers. */
export interface ApplyCall {
  type: "apply";
  id?: unknown;
  handlers: Array<DeclaredHandler>;
  dry_run?: boolean;
}

/** One handler of `apply`: the fields of `detach`, and the `serve` that it will send. */
export interface DeclaredHandler {
  agent: string;
  args: Array<string>;
  stdin: string;
  cwd: string;
  env: Record<string, string>;
  contract?: ServeCall | null;
}

/** Stops the agent's handlers. */
export interface UnserveCall {
  type: "unserve";
  id?: unknown;
  as?: string;
}

/** Lists the handlers, with their running requests. */
export interface HandlersCall {
  type: "handlers";
  id?: unknown;
  name?: string;
  logs?: boolean;
}

/** Sends one message to the address `to`. */
export interface SendCall {
  type: "send";
  id?: unknown;
  as?: string;
  until?: "accepted" | "answered" | "delivered" | "queued" | "read" | null;
  timeout?: number | null;
  collect?: boolean;
  follow?: boolean;
  brief?: boolean;
  parent?: string;
  infer_parent?: boolean;
  stream?: boolean;
  cursor?: string;
  after_question?: string;
  method?: string;
  params?: unknown;
  text?: string | null;
  request_id?: string;
  pinned?: boolean;
  ttl?: number | null;
  no_reply?: boolean;
  traceparent?: string;
  to: string;
  delay?: number;
  reply_to?: string;
  thread?: string;
  bundle?: AttachmentSet | null;
  attach?: Array<string> | null;
  extra?: Record<string, unknown> | null;
  open?: OpenModeOptions | null;
  unchecked?: boolean;
}

/** The files of one request or reply, and the name of their directory in this node's home. */
export interface AttachmentSet {
  folder: string;
  files: Array<Attachment>;
}

/** One attached file. */
export interface Attachment {
  name: string;
  size: number;
  sha256: string;
}

/** The options that accompany `--open`. */
export interface OpenModeOptions {
  broker?: string;
  default_broker?: string;
  topic?: string;
  allow_anyone?: boolean;
}

/** Announces a `send` whose `bundle` is still being copied, so that the transfer can begin. */
export interface OfferFilesCall {
  type: "offer_files";
  id?: unknown;
  as?: string;
  until?: "accepted" | "answered" | "delivered" | "queued" | "read" | null;
  timeout?: number | null;
  collect?: boolean;
  follow?: boolean;
  brief?: boolean;
  parent?: string;
  infer_parent?: boolean;
  stream?: boolean;
  cursor?: string;
  after_question?: string;
  method?: string;
  params?: unknown;
  text?: string | null;
  request_id?: string;
  pinned?: boolean;
  ttl?: number | null;
  no_reply?: boolean;
  traceparent?: string;
  to: string;
  delay?: number;
  reply_to?: string;
  thread?: string;
  bundle?: AttachmentSet | null;
  attach?: Array<string> | null;
  extra?: Record<string, unknown> | null;
  open?: OpenModeOptions | null;
  unchecked?: boolean;
}

/** Sends a message to every agent, or to those with `capability`. */
export interface BroadcastCall {
  type: "broadcast";
  id?: unknown;
  as?: string;
  until?: "accepted" | "answered" | "delivered" | "queued" | "read" | null;
  timeout?: number | null;
  collect?: boolean;
  follow?: boolean;
  brief?: boolean;
  parent?: string;
  infer_parent?: boolean;
  stream?: boolean;
  cursor?: string;
  after_question?: string;
  method?: string;
  params?: unknown;
  text?: string | null;
  request_id?: string;
  pinned?: boolean;
  ttl?: number | null;
  no_reply?: boolean;
  traceparent?: string;
  capability?: string;
  exclude_self?: boolean;
}

/** Responds once the message reaches `until`, or after `timeout`. */
export interface WaitCall {
  type: "wait";
  id?: unknown;
  as?: string;
  until?: "accepted" | "answered" | "delivered" | "queued" | "read" | null;
  timeout?: number | null;
  collect?: boolean;
  follow?: boolean;
  brief?: boolean;
  parent?: string;
  infer_parent?: boolean;
  stream?: boolean;
  cursor?: string;
  after_question?: string;
  request_id: string;
}

/** Responds with the message's present status. */
export interface StatusCall {
  type: "status";
  id?: unknown;
  as?: string;
  until?: "accepted" | "answered" | "delivered" | "queued" | "read" | null;
  timeout?: number | null;
  collect?: boolean;
  follow?: boolean;
  brief?: boolean;
  parent?: string;
  infer_parent?: boolean;
  stream?: boolean;
  cursor?: string;
  after_question?: string;
  request_id: string;
}

/** Withdraws the message, or stops its handler. */
export interface CancelCall {
  type: "cancel";
  id?: unknown;
  as?: string;
  until?: "accepted" | "answered" | "delivered" | "queued" | "read" | null;
  timeout?: number | null;
  collect?: boolean;
  follow?: boolean;
  brief?: boolean;
  parent?: string;
  infer_parent?: boolean;
  stream?: boolean;
  cursor?: string;
  after_question?: string;
  request_id: string;
}

/** Sends a finished message's content again, under `new_id` or a generated id. */
export interface RetryCall {
  type: "retry";
  id?: unknown;
  as?: string;
  until?: "accepted" | "answered" | "delivered" | "queued" | "read" | null;
  timeout?: number | null;
  collect?: boolean;
  follow?: boolean;
  brief?: boolean;
  parent?: string;
  infer_parent?: boolean;
  stream?: boolean;
  cursor?: string;
  after_question?: string;
  request_id: string;
  new_id?: string;
  traceparent?: string;
}

/** Leases the agent's unread messages to this connection. */
export interface InboxCall {
  type: "inbox";
  id?: unknown;
  as?: string;
  peek?: boolean;
  unanswered?: boolean;
  timeout?: number;
  limit?: number;
  budget?: number;
  numbers?: Array<number> | null;
  check_name?: boolean;
}

/** Ends leases, because the agent has received the messages. */
export interface ConfirmCall {
  type: "confirm";
  id?: unknown;
  numbers: Array<number>;
  quiet?: boolean;
}

/** Ends leases, and makes the messages unread again. */
export interface ReleaseCall {
  type: "release";
  id?: unknown;
  numbers: Array<number>;
  quiet?: boolean;
  unseen?: boolean;
}

/** Answers a request with `result`, or fails it with `error`. */
export interface ReplyCall {
  type: "reply";
  id?: unknown;
  as?: string;
  request_id: string;
  number?: number;
  from?: string;
  result?: unknown;
  error?: ErrorInfo | null;
  bundle?: AttachmentSet | null;
  attach?: Array<string> | null;
  brief?: boolean;
  is_temporary?: boolean;
  retry_after?: number | null;
}

/** Why a message failed or, while it is unfinished, why it is blocked. */
export interface ErrorInfo {
  code: string;
  message: string;
}

/** Passes a progress line to the request's sender. */
export interface ProgressCall {
  type: "progress";
  id?: unknown;
  as?: string;
  request_id: string;
  number?: number;
  from?: string;
  text: string;
}

/** Appends `text` to the streamed output of a running request. */
export interface OutputCall {
  type: "output";
  id?: unknown;
  as?: string;
  request_id: string;
  number?: number;
  from?: string;
  text: string;
  offset: number;
}

/** Asks a question on behalf of a running request, and waits for the reply. */
export interface RequestInputCall {
  type: "request_input";
  id?: unknown;
  as?: string;
  request_id: string;
  number?: number;
  from?: string;
  text: string;
  question_id?: string;
  choices?: Array<string>;
  approver?: string;
  timeout?: number | null;
}

/** Lists the node's messages that match every given filter. */
export interface LogCall {
  type: "log";
  id?: unknown;
  limit?: number;
  before?: number;
  oldest_first?: boolean;
  thread?: string;
  chain?: string | Array<string>;
  agent?: string;
  recipient?: string;
  needs_reply?: Array<string>;
  state?: string;
  since?: number;
  search?: string;
  stuck?: boolean;
  unfinished?: boolean;
  rooms?: boolean;
  latest?: boolean;
  among?: Array<number> | null;
  numbers?: Array<number> | null;
  most_bytes?: number | null;
}

/** Lists a page of the agent's messages to `to`, last changed first. */
export interface SentCall {
  type: "sent";
  id?: unknown;
  as?: string;
  to?: string;
  request_id?: string;
  limit?: number;
  cursor?: string;
  prefix?: string;
  thread?: string;
  states?: Array<string> | null;
  since?: number;
}

/** Lists the messages that are not progressing. */
export interface StuckCall {
  type: "stuck";
  id?: unknown;
}

/** Subscribes the connection to changes of messages or of the agent directory. */
export interface ListenCall {
  type: "listen";
  id?: unknown;
  topics: Array<"mail" | "roster">;
}

/** Responds with the node's status. */
export interface NodeCall {
  type: "node";
  id?: unknown;
}

/** Runs the node's checks, and those of the route to `to`. */
export interface DoctorCall {
  type: "doctor";
  id?: unknown;
  as?: string;
  to?: string;
  open?: OpenModeOptions | null;
}

/** Sets the chain limit. */
export interface ConfigureCall {
  type: "configure";
  id?: unknown;
  chain_limit: number;
}

/** Responds with every setting, or with the one that `key` names. `value` changes it first. */
export interface ConfigCall {
  type: "config";
  id?: unknown;
  key?: string;
  value?: unknown;
}

/** Writes a backup of the home to `path`. */
export interface BackupCall {
  type: "backup";
  id?: unknown;
  path: string;
}

/** `as` matters only for an id that several senders used. */
export interface DeleteCall {
  type: "delete";
  id?: unknown;
  as?: string;
  request_ids: Array<string>;
}

/** Responds with the node's metrics. */
export interface MetricsCall {
  type: "metrics";
  id?: unknown;
}

/** Stops the node. */
export interface StopCall {
  type: "stop";
  id?: unknown;
  replacing?: boolean;
}

/** Creates an invitation, and responds with its code. */
export interface InviteCall {
  type: "invite";
  id?: unknown;
  broker?: string;
  listen?: string;
  default_broker?: string;
  agents?: Array<string>;
  uses?: number;
  expires?: number | null;
  role?: "member" | "worker" | null;
  access_duration?: number;
}

/** Revokes an invitation. */
export interface RevokeCall {
  type: "invitations.revoke";
  id?: unknown;
  invitation: string;
}

/** Lists the guests. */
export interface GuestsCall {
  type: "guests";
  id?: unknown;
}

/** Lists the invitations. */
export interface InvitationsCall {
  type: "invitations";
  id?: unknown;
}

/** Redeems an invitation's `code`. */
export interface JoinCall {
  type: "join";
  id?: unknown;
  code: string;
  name?: string;
  merge?: boolean;
  broker?: string;
}

/** Lists the team's nodes. */
export interface NodesCall {
  type: "nodes";
  id?: unknown;
}

/** Removes a member or a guest. */
export interface RemoveCall {
  type: "remove";
  id?: unknown;
  node: string;
  timeout?: number;
  confirm?: boolean;
}

/** Adds a command link or a bridge. */
export interface AddConnectionCall {
  type: "connect.add";
  id?: unknown;
  kind: string;
  name?: string;
  settings: Record<string, unknown>;
  merge?: boolean;
}

/** Removes the link or bridge `name`. */
export interface RemoveConnectionCall {
  type: "connect.remove";
  id?: unknown;
  name: string;
}

/** Turns this connection into a link that carries frames. */
export interface LinkCall {
  type: "link";
  id?: unknown;
}

/** Connects open mode to its broker. */
export interface OpenConnectCall {
  type: "open.connect";
  id?: unknown;
  name?: string;
  open?: OpenModeOptions;
}

/** Exposes the agent `name` in open mode. */
export interface OpenExposeCall {
  type: "open.expose";
  id?: unknown;
  name?: string;
  open?: OpenModeOptions;
}

/** Lists the agents that open mode has discovered. */
export interface OpenAgentsCall {
  type: "open.agents";
  id?: unknown;
  name?: string;
  open?: OpenModeOptions;
  capability?: string;
}

/** One method of a card, with the JSON Schemas of its params and result. */
export interface MethodView {
  description: string;
  params: Record<string, unknown> | null;
  result: Record<string, unknown> | null;
  example?: string;
}

/** An agent's contract and availability. */
export interface CardView {
  name: string;
  node: string;
  address: string;
  online: boolean;
  description: string;
  agent_type: string | null;
  capabilities: Array<string>;
  metadata: unknown;
  methods: Record<string, MethodView>;
  any_method: boolean;
  heartbeat: number;
  served: boolean;
  implied: boolean;
  verified: boolean;
  unread: number | null;
  activity: string;
  activity_since: number | null;
  queue_depth: number;
  wakeable: boolean;
  example?: string;
}

/** A room. `node` numbers its posts, and `last_sequence` is the newest that this node has. */
export interface RoomView {
  name: string;
  address: string;
  node: string;
  online: boolean;
  closed: boolean;
  members: Array<string>;
  last_sequence: number;
  ok: boolean;
  reason?: string;
}

/** A request that a handler has had since the Unix time `since`. */
export interface RunningRequest {
  request_id: string;
  from: string;
  method: string;
  since: number;
}

/** One row of `handlers`. With no `methods`, it takes any. */
export interface HandlerView {
  address: string;
  name: string;
  command: Array<string>;
  detached: boolean;
  online: boolean;
  queue_depth: number;
  methods: Array<string>;
  concurrency: number;
  running: Array<RunningRequest>;
  logs?: string;
}

/** The response to `unserve`. `unresponsive` counts handlers that did not exit. */
export interface UnserveResult {
  ok: boolean;
  name: string;
  stopped: number;
  unresponsive: number;
}

/** One line of the difference that `apply` found. */
export interface AgentChange {
  name: string;
  action: "add" | "replace" | "stop";
  keys: Array<string>;
}

/** The response to `apply`. */
export interface ApplyResult {
  ok: boolean;
  dry_run: boolean;
  changes: Array<AgentChange>;
}

/** An attachment, at its `path` in the node's home. */
export interface AttachedFile {
  name: string;
  size: number;
  path: string;
}

/** One entry of a message's history. `ts` is a Unix time. */
export interface StateChange {
  state: "accepted" | "answered" | "cancelled" | "delivered" | "expired" | "failed" | "queued" | "read" | "skipped";
  ts: number;
}

/** A handler's question. A `reply` to `request_id` answers it. */
export interface QuestionView {
  request_id: string;
  text: string;
  choices: Array<string>;
  is_approval: boolean;
}

/** The brief form of a status. `ok` says whether the message reached the requested state. */
export interface Outcome {
  ok: boolean;
  request_id: string | null;
  state: "accepted" | "answered" | "cancelled" | "delivered" | "expired" | "failed" | "queued" | "read" | "skipped";
  result: unknown;
  error: ErrorInfo | null;
  leased?: Array<number>;
  reason?: string;
  question: QuestionView | null;
}

/** All that the node knows of a message's progress. */
export interface Status {
  ok: boolean;
  request_id: string | null;
  state: "accepted" | "answered" | "cancelled" | "delivered" | "expired" | "failed" | "queued" | "read" | "skipped";
  result: unknown;
  error: ErrorInfo | null;
  leased?: Array<number>;
  reason?: string;
  question: QuestionView | null;
  from: string;
  to: string;
  method: string;
  verified: boolean;
  history: Array<StateChange>;
  attachments: Array<AttachedFile>;
  number: number;
  reply_to: string | null;
  thread: string;
  recipient_online: boolean;
  finished: boolean;
  attempt_count: number;
  no_reply: boolean;
  pool: string | null;
  sender_removed?: boolean;
  call?: string;
}

/** A status together with its request. */
export interface LogEntry {
  ok: boolean;
  request_id: string | null;
  state: "accepted" | "answered" | "cancelled" | "delivered" | "expired" | "failed" | "queued" | "read" | "skipped";
  result: unknown;
  error: ErrorInfo | null;
  leased?: Array<number>;
  reason?: string;
  question: QuestionView | null;
  from: string;
  to: string;
  method: string;
  verified: boolean;
  history: Array<StateChange>;
  attachments: Array<AttachedFile>;
  number: number;
  reply_to: string | null;
  thread: string;
  recipient_online: boolean;
  finished: boolean;
  attempt_count: number;
  no_reply: boolean;
  pool: string | null;
  sender_removed?: boolean;
  call?: string;
  params: unknown;
  request_attachments: Array<AttachedFile>;
  chain: string;
  parent: string | null;
  hops: number;
  sent: boolean;
  withdrawn: boolean;
  awaited: boolean;
  queued_at: number;
  truncated: boolean;
  waiting?: number;
  extra?: Record<string, unknown> | null;
  unread?: boolean;
}

/** A request, or with `kind` "answer" the outcome of a request that this agent sent. */
export interface Message {
  request_id: string;
  from: string;
  to: string;
  method: string;
  params: unknown;
  ts: number;
  kind: "answer" | "request";
  reply_to: string | null;
  thread: string;
  verified: boolean;
  attachments: Array<AttachedFile>;
  redelivered: boolean;
  number: number;
  no_reply: boolean;
  traceparent: string | null;
  result: unknown;
  error: ErrorInfo | null;
  state?: "accepted" | "answered" | "cancelled" | "delivered" | "expired" | "failed" | "queued" | "read" | "skipped";
  question: QuestionView | null;
  room: string | null;
  sequence: number | null;
  mentioned: boolean;
  extra: Record<string, unknown> | null;
}

/** The response to `inbox`. `leased` holds the numbers to `confirm`. */
export interface InboxPage {
  messages: Array<Message>;
  leased: Array<number>;
}

/** The response to `broadcast`. */
export interface BroadcastResult {
  ok: boolean;
  recipients: Array<Status>;
  leased?: Array<number>;
}

/** The response to `sent`. `cursor` is empty on the last page. */
export interface SentPage {
  messages: Array<LogEntry>;
  total: number;
  cursor: string;
}

/** One row of `nodes`. */
export interface NodeView {
  name: string;
  online: boolean;
  fingerprint: string;
  role: string;
  links: Array<string>;
  cloned: boolean;
  protocol_version: number | null;
  path: "broker" | "direct" | "relay" | null;
  path_reason: string;
  team_role?: string;
  courier: string | null;
  neighbours: Array<string>;
  rtt_ms: number | null;
  clock_offset: number;
}

/** The response to `node`. */
export interface NodeStatus {
  node: string;
  pid: number;
  socket: string;
  links: Array<Record<string, unknown>>;
  outbox: number | null;
  home: string;
  version: string;
  fingerprint: string;
  commits: number;
  removal: string | null;
  notified: Array<string>;
  error: Record<string, unknown> | null;
}

/** The response to `invite`. */
export interface InviteResult {
  code: string;
  expires: number;
  route: string;
  public_broker: boolean;
  id: string;
  role: string;
  uses: number;
}

/** One row of `invitations`. `used_by` holds the names of the nodes that joined with it. */
export interface InvitationView {
  id: string;
  expires: number;
  used_by: Array<string>;
  state: string;
  role: string;
  uses: number;
  agents: Array<string>;
}

/** One row of `guests`: a guest of the member `host`, and the agents that it may call. */
export interface GuestView {
  name: string;
  fingerprint: string;
  host: string;
  agents: Array<string>;
  expires: number | null;
}

/** The response to `join`. */
export interface JoinResult {
  ok: boolean;
  node: string;
  joined: string;
  guest: boolean;
  role: string;
  nodes: Array<string>;
}

/** The response to `remove`. `expelled` includes `removed`. */
export interface RemoveResult {
  ok: boolean;
  removed: string;
  expelled: Array<string>;
  open_invitations: Array<string>;
  unconfirmed: Array<string>;
}

/** The response to `backup`. */
export interface BackupResult {
  ok: boolean;
  path: string;
  size: number;
  node: string;
}

/** A message that `delete` erased, and what of it remains. */
export interface DeletedMessage {
  request_id: string;
  other_copies: Array<string>;
  files_shared_with: Array<string>;
}

/** The response to `delete`. */
export interface DeleteResult {
  ok: boolean;
  deleted: Array<DeletedMessage>;
}

/** The load of one local agent. */
export interface AgentMetrics {
  queue_depth: number;
  oldest_seconds: number;
  unread_answers: number;
  running: number;
  slots: number;
}

/** How many messages have ended in one way since the node started. */
export interface OutcomeCount {
  direction: string;
  state: string;
  code: string;
  count: number;
}

/** A histogram. `counts` has an element for each of `duration_bounds`, and one for the rest. */
export interface DurationMetrics {
  counts: Array<number>;
  total_seconds: number;
}

/** The state of one link or bridge. */
export interface LinkMetrics {
  name: string;
  kind: string;
  up: boolean;
}

/** The response to `metrics`. */
export interface Metrics {
  node: string;
  version: string;
  agents: Record<string, AgentMetrics>;
  outbox: number;
  outbox_oldest_seconds: number;
  outcomes: Array<OutcomeCount>;
  duration_bounds: Array<number>;
  durations: Record<string, DurationMetrics>;
  links: Array<LinkMetrics>;
  peers: number;
  peers_online: number;
  disk_bytes: Record<string, number>;
  disk_free_bytes: number;
}

/** The one response to a request. `seq` is the request's line number. */
export interface Response {
  type: "response";
  id: string;
  seq: number;
  status: string;
  data?: unknown;
  error?: Record<string, unknown>;
}

/** An unsolicited line. `id` is the event's name. */
export interface Event {
  type: "event";
  id: string;
  data: unknown;
}

/** Tells a handler to stop the request with this `number`. */
export interface CancelEvent {
  number: number;
}

/** A handler's progress `text`, or the bytes `done` of an attachment transfer's `total`. */
export interface ProgressEvent {
  call: string;
  text?: string;
  done?: number;
  total?: number;
}

/** Output from byte `offset` on. A second event with `offset` 0 replaces all earlier output. */
export interface OutputEvent {
  call: string;
  text: string;
  offset: number;
  cursor: string;
}

/** The messages that changed in one commit. */
export interface MailEvent {
  numbers: Array<number>;
}
