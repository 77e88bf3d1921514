// Formatting of numbers, sizes, times and text for display.

const SIZE_UNITS = ["B", "kB", "MB", "GB", "TB", "PB"];

/** Format an integer with thousands separators. */
export const formatInteger = (value) => value.toLocaleString("en");

/** Format a count with its noun, such as "1 row" or "1,200 rows". */
export const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Format the row count of a version, as "N files" for a dataset of files. */
export const formatRowCount = (version) => formatCount(version.rows, version.kind === "files" ? "file" : "row");

/** Format a number briefly, such as "1.23e-4", "0.123", "12,346" or "1.23M". */
export function formatNumber(value) {
  const magnitude = Math.abs(value);
  if (magnitude >= 1e15 || (magnitude > 0 && magnitude < 1e-3)) return value.toExponential(2);
  if (magnitude >= 1e6) return value.toLocaleString("en", { maximumSignificantDigits: 3, notation: "compact" });
  if (magnitude >= 1000) return value.toLocaleString("en", { maximumFractionDigits: 0 });
  return value.toLocaleString("en", { maximumSignificantDigits: 3 });
}

/** Format a size in decimal units, such as "1.5 MB". */
export function formatSize(sizeBytes) {
  const unitIndex = Math.min(Math.floor(Math.log10(Math.max(sizeBytes, 1)) / 3), SIZE_UNITS.length - 1);
  return `${formatNumber(sizeBytes / 1000 ** unitIndex)} ${SIZE_UNITS[unitIndex]}`;
}

/** Format `count / total` as a percentage, with one decimal below 10% and between 99% and 100%. */
export function formatPercent(count, total) {
  const percent = (100 * count) / total;
  if (percent > 0 && percent < 0.1) return "<0.1%";
  const needsDecimal = percent < 10 || (percent > 99 && percent < 100);
  return `${percent.toFixed(needsDecimal ? 1 : 0)}%`;
}

/** Format the UTC date of a timestamp. */
export const formatDate = (time) =>
  new Date(time).toLocaleDateString("en-GB", { dateStyle: "medium", timeZone: "UTC" });

/** Format a timestamp in the browser's time zone. */
export const formatDateTime = (time) =>
  new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });

/** Cut `text` to `maxLength` characters, ending in an ellipsis if it was longer. */
export const truncateText = (text, maxLength) => (text.length > maxLength ? `${text.slice(0, maxLength - 1)}…` : text);
