// The search view: a card for every name, or for those that match the search.

import { buildRouteUrl, fetchJson } from "./api.js";
import { createElement, renderBadge, renderMetadata, renderPanel } from "./dom.js";
import { formatCount, formatDate, formatRowCount, formatSize, truncateText } from "./format.js";

const MAX_CARDS = 300;
const MAX_TAGS = 24;
const MAX_CARD_COLUMNS = 7;

/** Render a link to the search for `tag`. */
export const renderTagLink = (tag, ...children) =>
  createElement("a.tag", { href: buildRouteUrl("", "", { q: `tag:${tag}` }) }, tag, children);

/** Render a version's role as a badge; for a dataset, its kind. */
export const renderRoleBadge = (card) => renderBadge(card.role === "dataset" ? card.kind : card.role);

/** Fetch and render the names that match the search `text`, or all names if it is empty. */
export async function renderSearchView(text) {
  const cards = await fetchJson(["datasets"], { q: text });
  const searchTerms = text
    .toLowerCase()
    .replace(/\b(tag|column):/g, "")
    .split(/\s+/)
    .filter(Boolean);
  if (!cards.length) return renderEmptyResults(text);
  const total = formatCount(cards.length, text ? "result" : "name");
  return [
    createElement(
      "div.heading",
      null,
      createElement("h1", null, text ? `Results for “${text}”` : "Catalogue"),
      createElement("span.muted", null, total),
    ),
    createElement(
      "div.tags",
      null,
      countTopTags(cards).map(([tag, count]) => renderTagLink(tag, createElement("small", null, count))),
    ),
    createElement(
      "div.cards",
      null,
      cards.slice(0, MAX_CARDS).map((card) => renderCard(card, searchTerms)),
    ),
    cards.length > MAX_CARDS &&
      createElement("p.muted", null, `These are the first ${MAX_CARDS}. Search to see others.`),
  ];
}

/** Render advice for a search without results, or for an empty store. */
function renderEmptyResults(text) {
  /** Render an inline command. */
  const renderCode = (command) => createElement("code", null, command);
  const advice = text
    ? ["Every word must occur in a name, description, tag or column. ", renderCode("mldpfs describe"), " sets these."]
    : ["Publish something with ", renderCode("mldpfs import SOURCE NAME"), "."];
  return createElement(
    "div.narrow",
    null,
    renderPanel(text ? "Nothing matches" : "This store is empty", createElement("p.muted", null, advice)),
  );
}

/** Return `[tag, count]` for the most frequent tags of `cards`, most frequent first. */
function countTopTags(cards) {
  const tagCounts = new Map();
  for (const tag of cards.flatMap((card) => card.tags)) tagCounts.set(tag, (tagCounts.get(tag) ?? 0) + 1);
  return [...tagCounts]
    .sort(([tagA, countA], [tagB, countB]) => countB - countA || tagA.localeCompare(tagB))
    .slice(0, MAX_TAGS);
}

/** Split `text` into nodes, with each occurrence of `searchTerms` in a <mark>. */
function highlightTerms(text, searchTerms) {
  if (!searchTerms.length) return text;
  const pattern = new RegExp(`(${searchTerms.map((term) => term.replace(/[^\w]/g, "\\$&")).join("|")})`, "i");
  return text.split(pattern).map((fragment, index) => (index % 2 ? createElement("mark", null, fragment) : fragment));
}

/** Render the name of the dataset that a part belongs to. Return false for other cards. */
const renderPartNote = (card) =>
  card.name.includes(":") && createElement("span.muted", null, `Part of ${card.name.split(":")[0]}.`);

/** Render one search result, with the matching columns listed first. */
function renderCard(card, searchTerms) {
  /** Return whether a column name contains a search term. */
  const matchesSearch = (column) => searchTerms.some((term) => column.toLowerCase().includes(term));
  const columns = [
    ...card.columns.filter(matchesSearch),
    ...card.columns.filter((column) => !matchesSearch(column)),
  ].slice(0, MAX_CARD_COLUMNS);
  const hiddenColumnCount = card.columns.length - columns.length;
  const title = createElement("a.title", { href: buildRouteUrl(card.ref) }, highlightTerms(card.name, searchTerms));
  return createElement(
    "article.card",
    null,
    createElement(
      "div.heading",
      null,
      title,
      createElement("span.mono.muted", null, card.version),
      renderRoleBadge(card),
    ),
    createElement(
      "p.description",
      null,
      highlightTerms(truncateText(card.description, 200), searchTerms),
      !card.description && renderPartNote(card),
    ),
    createElement(
      "p.columns.mono.muted",
      null,
      highlightTerms(columns.join(", "), searchTerms),
      hiddenColumnCount > 0 && `, +${hiddenColumnCount}`,
    ),
    createElement(
      "div.tags",
      null,
      card.tags.slice(0, 8).map((tag) => renderTagLink(tag)),
    ),
    renderMetadata([formatRowCount(card), formatSize(card.size), formatDate(card.time)]),
  );
}
