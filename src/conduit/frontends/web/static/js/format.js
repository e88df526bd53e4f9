// Formatting of numbers, times and addresses.

const TIME_FORMAT = new Intl.DateTimeFormat([], { timeStyle: "short" });
const DAY_FORMAT = new Intl.DateTimeFormat([], { month: "short", day: "numeric" });
const EXACT_FORMAT = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "medium" });
const DURATION_UNITS = [
  [86400, "d"],
  [3600, "h"],
  [60, "min"],
  [1, "s"],
  [0.001, "ms"],
];
const SIZE_UNITS = [
  [1e9, "GB"],
  [1e6, "MB"],
  [1e3, "kB"],
  [1, "B"],
];

function formatWithUnit(amount, units) {
  const [scale, unit] = units.find(([scale]) => amount >= scale) ?? units.at(-1);
  const value = amount / scale;
  return `${Number(value.toFixed(value < 10 ? 1 : 0))} ${unit}`;
}

export const formatDuration = (seconds) =>
  seconds < 1e-4 ? "<0.1 ms" : formatWithUnit(seconds, DURATION_UNITS);
export const formatSize = (byteCount) => formatWithUnit(byteCount, SIZE_UNITS);
export const formatCount = (count, noun) =>
  `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

// A peer's timestamp can be out of range, and formatting an invalid date throws.
function formatTimestamp(format, timestamp) {
  const date = new Date(timestamp * 1000);
  return Number.isNaN(date.getTime()) ? "" : format.format(date);
}

export const formatExactTime = (timestamp) => formatTimestamp(EXACT_FORMAT, timestamp);

export function formatShortTime(timestamp) {
  const isToday = new Date(timestamp * 1000).toDateString() === new Date().toDateString();
  return formatTimestamp(isToday ? TIME_FORMAT : DAY_FORMAT, timestamp);
}

export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const getAgentName = (address) => address.split("@")[0];
export const getNodeName = (address) => address.split("@")[1] ?? "";
