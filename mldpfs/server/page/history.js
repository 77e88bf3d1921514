// The history tab: a name's versions, and the diff between two versions.

import { buildRouteUrl, fetchJson, navigateTo } from "./api.js";
import { createElement, renderAsync, renderBadge, renderPanel, renderTable } from "./dom.js";
import { formatDateTime, formatInteger, formatSize } from "./format.js";

const MAX_VERSIONS = 200;
const MAX_DIFF_KEYS = 5;

/** Render the list of versions, below a diff if `version` is given and readable. */
export function renderHistoryTab({ version, versions, options }) {
  /** Return the table cells of one version. */
  const renderVersionCells = (entry) => [
    createElement(
      "a.mono",
      { href: buildRouteUrl(entry.ref, "history"), "aria-current": entry.ref === version?.ref && "true" },
      entry.version,
    ),
    [entry.status !== "published" && [renderBadge(entry.status), " "], entry.tombstone ?? entry.message],
    formatInteger(entry.rows),
    formatSize(entry.size),
    entry.author,
    formatDateTime(entry.time),
  ];
  const list = renderTable(
    ["Version", "Message", "Rows", "Size", "Author", "Published"],
    versions.slice(0, MAX_VERSIONS).map(renderVersionCells),
  );
  const truncationNote =
    versions.length > MAX_VERSIONS && createElement("p.muted", null, "The menu beside the name lists older versions.");
  return createElement(
    "div.stack",
    null,
    version && !version.refusal && renderDiffPanel(version, versions, options),
    renderPanel("Versions", list, truncationNote),
  );
}

/** Render the diff against `options.against`, or else the parent. Return null if there is no other version. */
function renderDiffPanel(version, versions, options) {
  const otherVersions = versions.filter((entry) => entry.ref !== version.ref && entry.status !== "purged");
  const parent = versions.find((entry) => entry.ref === version.ref).parent;
  // A link may select only a version of this name: the request carries this name's purpose.
  const against = (
    otherVersions.find((entry) => entry.ref === options.against) ??
    otherVersions.find((entry) => entry.version === parent)
  )?.ref;
  if (!otherVersions.length) return null;
  /** Go to the diff against the version chosen in the menu. */
  const selectBaseVersion = (event) => navigateTo(version.ref, "history", { against: event.target.value });
  const menu = createElement(
    "select.mono",
    { "aria-label": "Compare with", onchange: selectBaseVersion },
    !against && createElement("option"),
    otherVersions.map((entry) =>
      createElement("option", { value: entry.ref, selected: entry.ref === against }, entry.version),
    ),
  );
  const title = createElement(
    "div.toolbar",
    null,
    createElement("h2", null, `Changes in ${version.version} since`),
    menu,
  );
  return renderPanel(
    null,
    title,
    against && renderAsync(fetchJson(["datasets", version.ref, "diff"], { against }).then(renderDiff)),
  );
}

/** Render the added, removed and changed rows and columns of `diff`. */
function renderDiff(diff) {
  const changeTypes = ["added", "removed", "changed"];
  /** Render the number of rows with one type of change, and their first keys. */
  const renderRowChanges = (changeType) => {
    const { count: rowCount, first: firstKeys } = diff.rows[changeType];
    const keyLines = firstKeys
      .slice(0, MAX_DIFF_KEYS)
      .map((key) => createElement("p.mono.muted", null, diff.key ? String(key) : `row ${key}`));
    return createElement(
      "div",
      { "data-kind": changeType },
      createElement("p", null, createElement("b", null, formatInteger(rowCount)), ` ${changeType}`),
      keyLines,
      rowCount > MAX_DIFF_KEYS && createElement("p.muted", null, "…"),
    );
  };
  /** Render a line for each column with one type of change. */
  const renderColumnChanges = (changeType) =>
    Object.entries(diff.columns[changeType]).map(([name, type]) =>
      createElement(
        "p",
        null,
        renderBadge(`column ${changeType}`, changeType),
        " ",
        createElement("b.mono", null, name),
        " ",
        createElement("span.mono.muted", null, [type].flat().join(" → ")),
      ),
    );
  return [
    createElement("div.changes", null, changeTypes.map(renderRowChanges)),
    ...changeTypes.flatMap(renderColumnChanges),
  ];
}
