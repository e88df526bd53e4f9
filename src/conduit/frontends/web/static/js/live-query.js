import { call, directoryChanged, messagesChanged } from "./connection.js";
import { throttle } from "./throttle.js";

const MAX_TRACKED_CHANGES = 20000;

/**
 * A paged result of the `log` operation that stays current by fetching only changed messages.
 * It holds the newest matches, or the oldest if the filter sets `oldest_first`.
 */
export class LiveQuery {
  /** Oldest first. Null until the first response for the current filter. */
  records = null;
  hasMore = false;
  filter = null;
  #pageSize;
  #limit;
  #onChange;
  #changedNumbers = null; // Null requests a full reload.
  #unsubscribers = [];
  #refresh = throttle(() => this.#fetchChanges());

  constructor(pageSize, onChange) {
    this.#pageSize = pageSize;
    this.#onChange = onChange;
  }

  /** Replaces the filter. Null stops the query and releases its subscriptions. */
  setFilter(filter) {
    if (JSON.stringify(filter) === JSON.stringify(this.filter)) return;
    Object.assign(this, { filter, records: null, hasMore: false });
    for (const unsubscribe of this.#unsubscribers.splice(0)) unsubscribe();
    if (!filter) return;
    this.#unsubscribers.push(
      messagesChanged.subscribe((numbers) => this.#markChanged(numbers)),
      // A record includes whether its recipient is online.
      directoryChanged.subscribe(() => this.#markChanged(getNumbers(this.records ?? []))),
    );
    this.#reload(this.#pageSize);
  }

  loadMore() {
    this.#reload(this.#limit + this.#pageSize);
  }

  #markChanged(numbers) {
    if (!numbers || this.#changedNumbers?.size > MAX_TRACKED_CHANGES) this.#changedNumbers = null;
    for (const number of numbers ?? []) this.#changedNumbers?.add(number);
    this.#refresh();
  }

  #reload(limit) {
    this.#limit = limit;
    this.#changedNumbers = null;
    this.#refresh({ immediate: true });
  }

  async #fetchChanges() {
    const [filter, limit] = [this.filter, this.#limit];
    if (!filter) return;
    const changedNumbers = this.records && this.#changedNumbers;
    this.#changedNumbers = new Set();
    const among = changedNumbers && [...changedNumbers];
    const fetched = await call("log", { ...filter, among, limit: limit + 1 });
    if (filter !== this.filter) return;
    const matches = changedNumbers ? this.#merge(fetched, changedNumbers) : fetched;
    // A record that stops matching can expose another: on the next page, or in the same thread.
    const lostRecords = changedNumbers && this.#hasLostRecords(matches);
    this.hasMore = matches.length > limit || (Boolean(changedNumbers) && this.hasMore);
    this.records = filter.oldest_first ? matches.slice(0, limit) : matches.slice(-limit);
    if (lostRecords && (this.hasMore || filter.latest)) this.#reload(this.#limit);
    this.#onChange();
  }

  /** Returns the current records with `fetched` applied, oldest first. */
  #merge(fetched, changedNumbers) {
    const { oldest_first, latest } = this.filter;
    // A change outside the loaded range must not appear across a gap.
    const isInRange = ({ number }) =>
      !this.hasMore ||
      (oldest_first ? number <= this.records.at(-1)?.number : number >= this.records[0]?.number);
    const unchanged = this.records.filter(({ number }) => !changedNumbers.has(number));
    const merged = [...unchanged, ...fetched.filter(isInRange)].sort((a, b) => a.number - b.number);
    if (!latest) return merged;
    const latestByThread = new Map(merged.map((record) => [record.thread, record]));
    return merged.filter((record) => latestByThread.get(record.thread) === record);
  }

  #hasLostRecords(matches) {
    const key = this.filter.latest ? "thread" : "number";
    const remainingKeys = new Set(matches.map((record) => record[key]));
    return this.records.some((record) => !remainingKeys.has(record[key]));
  }
}

const getNumbers = (records) => records.map(({ number }) => number);
