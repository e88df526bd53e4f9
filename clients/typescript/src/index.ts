export { Agent } from "./agent.ts";
export type {
  CardView as Card,
  ErrorCode,
  Message,
  QuestionView as Question,
  RoomView as Room,
  Status,
} from "./api.ts";
export { ConduitError, RetryLater, Unanswered } from "./errors.ts";
export type * from "./options.ts";
export { Reply } from "./runtime.ts";
export type { Schema, Validator } from "./validation.ts";
