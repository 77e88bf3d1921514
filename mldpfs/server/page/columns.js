// The columns tab, with a histogram or class counts for each column, and the overview's balance panel.

import { buildRouteUrl, fetchJson } from "./api.js";
import { createElement, renderAsync, renderBadge, renderPanel } from "./dom.js";
import { formatCount, formatDate, formatInteger, formatNumber, formatPercent, formatSize } from "./format.js";

const SERIES_COLOUR_COUNT = 6;
const MAX_CLASS_BARS = 8;
const FORMATTERS = {
  bytes: formatSize,
  time: formatDate,
  value: formatNumber,
  characters: formatNumber,
  items: formatNumber,
};

/** Return the inline style that gives the series `index` its colour. */
const getSeriesStyle = (index) => ({ "--colour": `var(--series-${index % SERIES_COLOUR_COUNT})` });

/** Return a note if the statistics of `column` come from a sample, and false otherwise. */
const formatSampleNote = (column, profile) =>
  column.rows < profile.rows && `from a sample of ${formatCount(column.rows, "row")}`;

/** Render a histogram with its axis, or one line if all values are equal. */
function renderHistogram({ of, min, max, mean, width, counts }) {
  const formatValue = FORMATTERS[of];
  const maxBinCount = Math.max(...counts);
  /** Render the bin `index`, with its lower bound and row count as a tooltip. */
  const renderBin = (rowCount, index) => {
    const title = `from ${formatValue(min + index * width)}: ${formatCount(rowCount, "row")}`;
    return createElement(
      "div",
      { title },
      createElement("i", { style: { height: rowCount ? `max(2px, ${(100 * rowCount) / maxBinCount}%)` : 0 } }),
    );
  };
  const unit = ["characters", "items"].includes(of) ? ` ${of}` : "";
  if (min === max) return createElement("p.constant", null, `Always ${formatValue(min)}${unit}`);
  const axis = [formatValue(min), `mean ${formatValue(mean)}${unit}`, formatValue(max)];
  return [
    createElement("div.histogram", null, counts.map(renderBin)),
    createElement(
      "div.axis",
      null,
      axis.map((text) => createElement("span", null, text)),
    ),
  ];
}

/** Render a bar for each class of `column`. With `splits`, show every class and divide each bar by split name. */
function renderClassBars(column, splits, ref) {
  const visibleClasses = column.classes.slice(0, splits ? undefined : MAX_CLASS_BARS);
  const maxClassCount = visibleClasses[0][1];
  /** Render one coloured segment of a bar, scaled to the largest class. */
  const renderBarSegment = (rowCount, index, title) =>
    createElement("i", { title, style: { width: `${(100 * rowCount) / maxClassCount}%`, ...getSeriesStyle(index) } });
  /** Render the bar of the class `name`: a segment for each split name, or a single one. */
  const renderBarSegments = (name, rowCount) => {
    const countsBySplit = splits?.length && column.by_split?.[name];
    if (!countsBySplit) return renderBarSegment(rowCount, 0, formatCount(rowCount, "row"));
    const total = Object.values(countsBySplit).reduce((sum, splitCount) => sum + splitCount, 0);
    return splits.map(
      ([split], index) =>
        countsBySplit[split] > 0 &&
        renderBarSegment(
          (rowCount * countsBySplit[split]) / total,
          index,
          `${split}: ${formatInteger(countsBySplit[split])}`,
        ),
    );
  };
  /** Enclose `text` in the SQL quote character `quote`, doubling it inside. */
  const quoteSql = (text, quote) => quote + text.replaceAll(quote, quote + quote) + quote;
  /** Return the route to the rows of the class `name`. */
  const buildFilterUrl = (name) =>
    buildRouteUrl(ref, "rows", { where: `${quoteSql(column.name, '"')} = ${quoteSql(name, "'")}` });
  /** Render a class's name, bar, row count and percentage. A truncated name gets no link. */
  const renderClassRow = ([name, rowCount]) => [
    createElement("a", { title: name, href: !name.endsWith("…") && buildFilterUrl(name) }, name || "(empty)"),
    createElement("div.stacked-bar", null, renderBarSegments(name, rowCount)),
    createElement("span.muted", null, formatInteger(rowCount)),
    createElement("span", null, formatPercent(rowCount, column.rows)),
  ];
  const hiddenClassCount = column.distinct - visibleClasses.length;
  return [
    createElement("div.bars", null, visibleClasses.map(renderClassRow)),
    hiddenClassCount > 0 && createElement("p.muted.small", null, `and ${formatInteger(hiddenClassCount)} more`),
  ];
}

/** Render the distribution of split names and labels, or the first columns if there are neither. */
export function renderBalancePanel(profile) {
  const split = profile.columns.find((column) => column.name === "split" && column.classes);
  const label = profile.columns.find((column) => column.is_label);
  if (!split && !label) return renderPanel("Columns", renderColumnCards(profile.columns.slice(0, 6), profile));
  const splits = split?.classes ?? [];
  /** Render the segment of one split name in the stacked bar. */
  const renderSplitSegment = ([name, rowCount], index) =>
    createElement("i", { title: name, style: { flex: rowCount, ...getSeriesStyle(index) } });
  /** Render the colour, row count and percentage of one split name. */
  const renderLegendEntry = ([name, rowCount], index) =>
    createElement(
      "span",
      { style: getSeriesStyle(index) },
      name,
      createElement("span.muted", null, ` ${formatInteger(rowCount)} (${formatPercent(rowCount, split.rows)})`),
    );
  return renderPanel(
    ["Balance", createElement("small", null, formatSampleNote(label ?? split, profile))],
    split && [
      createElement("div.stacked-bar.large", null, splits.map(renderSplitSegment)),
      createElement("div.legend", null, splits.map(renderLegendEntry)),
    ],
    label && [createElement("h3.mono", null, label.name), renderClassBars(label, splits, profile.ref)],
  );
}

/** Render a card for each of `fields`, with statistics if `profile` is given. */
function renderColumnCards(fields, profile, keyColumn) {
  const profilesByName = new Map(profile?.columns.map((column) => [column.name, column]));
  /** Render one column's name, type, badges and statistics. */
  const renderCard = (field) => {
    const column = profilesByName.get(field.name) ?? {};
    const badgeTexts = [field.name === keyColumn ? "key" : field.indexed && "indexed", field.personal && "personal"];
    const notes = [
      column.distinct && `${formatInteger(column.distinct)} distinct`,
      column.nulls && `${formatPercent(column.nulls, column.rows)} null`,
      profile && formatSampleNote(column, profile),
    ];
    return createElement(
      "article.column",
      null,
      createElement(
        "div.heading",
        null,
        createElement("b.mono", null, field.name),
        createElement("span.mono.muted", null, field.type),
        badgeTexts.map((text) => text && renderBadge(text)),
      ),
      column.histogram && renderHistogram(column.histogram),
      column.classes && renderClassBars(column, null, profile.ref),
      createElement("p.muted.small", null, notes.filter(Boolean).join(" · ")),
    );
  };
  return createElement("div.column-cards", null, fields.map(renderCard));
}

/** Render every column, with statistics unless the rows are denied. */
export function renderColumnsTab({ version }) {
  /** Render the cards of all columns. */
  const renderCards = (profile) => renderColumnCards(version.fields, profile, version.key);
  return version.refusal
    ? renderCards()
    : renderAsync(fetchJson(["datasets", version.ref, "profile"]).then(renderCards));
}
