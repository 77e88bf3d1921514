// The rows tab and the overview's sample: rows as a grid of images or as a table.

import { buildApiUrl, buildRouteUrl, fetchJson, navigateTo } from "./api.js";
import { createElement, renderAsync, renderForm, renderPanel, renderTable, renderToggleGroup } from "./dom.js";
import { formatInteger, formatSize } from "./format.js";

const PAGE_ROW_COUNT = 48;
const MAX_COLUMNS = 200;
const MAX_IMAGE_SIZE_BYTES = 16e6;
const SAMPLE_IMAGE_COUNT = 12;
const SAMPLE_ROW_COUNT = 6;

/** Fetch one page of rows, with cells shortened for display. */
const fetchRows = (version, options) => fetchJson(["datasets", version.ref, "rows"], { ...options, format: "preview" });

/** Pair each row of `page` with its index in the version. */
const getPageEntries = (page) => page.rows.map((row, index) => ({ row, viewIndex: page.positions[index] }));

/** Return whether a cell is an image that is small enough to display. */
const isDisplayableImage = (value) => value?.picture && value.bytes <= MAX_IMAGE_SIZE_BYTES;

/** Return the first column of `page` that has a displayable image, or undefined. */
const findImageColumn = (page) => page.columns.find((name) => page.rows.some((row) => isDisplayableImage(row[name])));

/** Return the download URL of a binary cell: by path for a file whose path is not truncated, else by index. */
function buildCellUrl(version, { row, viewIndex }, column) {
  const isAddressedByPath = version.kind === "files" && column === "data" && !row.path.endsWith("…");
  return buildApiUrl([
    "datasets",
    version.ref,
    ...(isAddressedByPath ? ["files", row.path] : ["cells", viewIndex, column]),
  ]);
}

/** Render a cell as null, text, or a download link with a thumbnail for an image. */
function renderCell(version, entry, column) {
  const value = entry.row[column];
  if (value === null) return createElement("i.muted", null, "null");
  if (typeof value === "string") return createElement("span.value", { "data-long": value.length > 40 }, value);
  const href = buildCellUrl(version, entry, column);
  const thumbnail = isDisplayableImage(value) && createElement("img", { src: href, loading: "lazy", alt: "" });
  return createElement(
    "a.binary",
    { href, target: "_blank" },
    thumbnail,
    createElement("span", null, formatSize(value.bytes)),
  );
}

/** Render `page` as a table, with each column's type in the header. */
function renderRowTable(version, page) {
  const types = new Map(version.fields.map((field) => [field.name, field.type]));
  const names = page.columns.slice(0, MAX_COLUMNS);
  const header = names.map((name) => [name, createElement("small.mono", { title: types.get(name) }, types.get(name))]);
  const rows = getPageEntries(page).map((entry) => names.map((name) => renderCell(version, entry, name)));
  const hiddenColumnCount = page.columns.length - names.length;
  return createElement(
    "div",
    null,
    renderTable(header, rows),
    hiddenColumnCount > 0 && createElement("p.muted", null, `and ${formatInteger(hiddenColumnCount)} more columns`),
  );
}

/** Render a row's image, with its label and key as the caption. */
function renderImageTile(version, entry, column) {
  const textCells = Object.entries(entry.row).filter(([, value]) => typeof value === "string");
  const labelValue = entry.row[version.label];
  const label =
    version.label !== null &&
    (labelValue === null ? createElement("i.muted", null, "unlabelled") : createElement("b", null, labelValue));
  const key = (entry.row[version.key] ?? `row ${entry.viewIndex}`).split("/").pop();
  const title = textCells.map(([name, value]) => `${name}: ${value}`).join("\n");
  return createElement(
    "figure",
    { title },
    renderCell(version, entry, column),
    createElement("figcaption", null, label, createElement("span", null, key)),
  );
}

/** Render a tile for each entry, showing the image in `column`. */
const renderImageGrid = (version, pageEntries, column) =>
  createElement(
    "div.grid",
    null,
    pageEntries.map((entry) => renderImageTile(version, entry, column)),
  );

/** Render the first rows, or images at evenly spaced offsets, because the first rows are often of one class. */
export async function renderSamplePanel(version) {
  const firstPage = await fetchRows(version, { limit: SAMPLE_ROW_COUNT });
  const column = findImageColumn(firstPage);
  const title = ["Sample", createElement("a", { href: buildRouteUrl(version.ref, "rows") }, "All rows")];
  if (!column) return renderPanel(title, renderRowTable(version, firstPage));
  const imageCount = Math.min(SAMPLE_IMAGE_COUNT, firstPage.total);
  const offsets = Array.from({ length: imageCount }, (_, index) => Math.floor((index * firstPage.total) / imageCount));
  const pages = await Promise.all(offsets.map((offset) => fetchRows(version, { offset, limit: 1 })));
  return renderPanel(title, renderImageGrid(version, pages.flatMap(getPageEntries), column));
}

/** Render the SQL filter and one page of matching rows. Return null if the rows are denied. */
export function renderRowsTab({ version, options }) {
  if (version.refusal) return null;
  const where = options.where ?? "";
  const example = version.fields.find((field) => field.name === version.label) ?? version.fields[0];
  const placeholder = `Filter with SQL, such as  ${example.name} ${/int|float|double/.test(example.type) ? "> 3" : "= 'value'"}`;
  const field = createElement("input.mono", {
    name: "where",
    value: where,
    placeholder,
    "aria-label": "Filter",
    spellcheck: "false",
  });
  const filter = renderForm(
    (fields) => navigateTo(version.ref, "rows", { ...fields, view: options.view }),
    field,
    createElement("button.primary", null, "Filter"),
  );
  const pagePromise = fetchRows(version, { where, offset: options.offset, limit: PAGE_ROW_COUNT });
  return renderPanel(null, filter, renderAsync(pagePromise.then((page) => renderResultPage(version, page, options))));
}

/** Render the paging toolbar and the rows of `page`, as a grid or a table. */
function renderResultPage(version, page, options) {
  if (!page.rows.length) return createElement("p.muted", null, "No row matches.");
  const offset = Number(options.offset ?? 0);
  const column = findImageColumn(page);
  const view = column && options.view !== "Table" ? "Grid" : "Table";
  /** Render a link to the page at `pageOffset`, disabled if that is null. */
  const renderPageLink = (label, pageOffset) =>
    createElement(
      "a.button",
      { href: pageOffset !== null && buildRouteUrl(version.ref, "rows", { ...options, offset: pageOffset }) },
      label,
    );
  const toolbar = createElement(
    "div.toolbar",
    null,
    createElement(
      "span.muted.grow",
      null,
      `${formatInteger(offset + 1)}–${formatInteger(offset + page.rows.length)} of ${formatInteger(page.total)}`,
    ),
    column &&
      renderToggleGroup(["Grid", "Table"], view, (label) =>
        navigateTo(version.ref, "rows", { ...options, view: label }),
      ),
    renderPageLink("Previous", offset ? Math.max(offset - PAGE_ROW_COUNT, 0) : null),
    renderPageLink("Next", page.next),
  );
  return [
    toolbar,
    view === "Grid" ? renderImageGrid(version, getPageEntries(page), column) : renderRowTable(version, page),
  ];
}
