import type * as api from "./api.ts";
import type { CallOptions, Connection } from "./connection.ts";

type Delivery = Pick<api.Message, "number" | "kind" | "error">;

/** Confirms the messages that the node has leased to one connection, which marks them as read. */
export class LeaseTracker {
  readonly #connection: Connection;
  /** The messages that were handed to the caller, and whose confirmation the node has not stored. */
  readonly #unconfirmed = new Set<string>();
  #lastConfirmation: Promise<unknown> | undefined;

  constructor(connection: Connection) {
    this.#connection = connection;
  }

  isUnconfirmed(delivery: Delivery): boolean {
    return this.#unconfirmed.has(getDeliveryKey(delivery));
  }

  /** Makes a call that returns a status, and confirms the answer in it. */
  async callAndConfirm(request: api.SocketCall, options: CallOptions): Promise<api.Status> {
    const { leased, ...status } = await this.#connection.call<api.Status>(request, options);
    if (leased?.length) this.confirmAnswers(leased, [status]);
    return status;
  }

  /** Like `confirm`, in the background, for the answers in `statuses`. */
  confirmAnswers(numbers: number[], statuses: api.Status[]): void {
    const answers = statuses.map((status): Delivery => ({ ...status, kind: "answer" }));
    void this.confirm(numbers, answers);
  }

  /** Confirms the leases `numbers`, which belong to `deliveries`. It never rejects. */
  confirm(numbers: number[], deliveries: Delivery[]): Promise<unknown> {
    const keys = deliveries.map(getDeliveryKey);
    for (const key of keys) this.#unconfirmed.add(key);
    this.#lastConfirmation = this.#connection
      .call({ type: "confirm", numbers }, { retry: false })
      .then(() => keys.map((key) => this.#unconfirmed.delete(key)))
      .catch(() => {});
    return this.#lastConfirmation;
  }

  async waitForConfirmations(): Promise<void> {
    await this.#lastConfirmation;
  }
}

/** Identifies a request or an outcome. An unconfirmed outcome can be followed by a corrected one. */
function getDeliveryKey(item: Delivery): string {
  return `${item.number} ${item.kind} ${item.error?.code}`;
}
