// The view of one version: its summary, the tab bar and the overview tab.

import { buildRouteUrl, fetchJson, getPurpose, navigateTo, setPurpose } from "./api.js";
import { renderBalancePanel, renderColumnsTab } from "./columns.js";
import { createElement, renderAsync, renderBadge, renderForm, renderMetadata, renderPanel } from "./dom.js";
import { renderHistoryTab } from "./history.js";
import { renderLineageTab } from "./lineage.js";
import { renderRowsTab, renderSamplePanel } from "./rows.js";
import { renderRoleBadge, renderTagLink } from "./search.js";
import { renderSnippetsPanel } from "./snippets.js";
import { formatCount, formatDate, formatDateTime, formatRowCount, formatSize } from "./format.js";

const TAB_RENDERERS = {
  overview: renderOverviewTab,
  rows: renderRowsTab,
  columns: renderColumnsTab,
  history: renderHistoryTab,
  lineage: renderLineageTab,
};

/** Fetch and render the version `ref` with `tab` open. If that fails, render the error and the version list. */
export async function renderDatasetView(server, ref, tab, options, reload) {
  const versions = await fetchJson(["datasets", ref, "versions"]);
  const version = await fetchJson(["datasets", ref]).catch((error) => {
    if (error.status === 401) throw error;
    return { loadError: error };
  });
  if (version.loadError)
    return [
      createElement("h1", null, ref),
      createElement("p.notice.error", null, version.loadError.message),
      renderHistoryTab({ versions }),
    ];
  const activeTab = Object.hasOwn(TAB_RENDERERS, tab) ? tab : "overview";
  /** Render the link that opens the tab `name`. */
  const renderTabLink = (name) =>
    createElement("a", { href: buildRouteUrl(version.ref, name), "aria-current": name === activeTab && "page" }, name);
  return [
    renderSummary(version, versions, activeTab),
    createElement("nav.tabs", null, Object.keys(TAB_RENDERERS).map(renderTabLink)),
    renderPurposeNotice(version, reload),
    TAB_RENDERERS[activeTab]({ server, version, versions, options }),
  ];
}

/** Render a version's name, version menu, tags, description and metadata. */
function renderSummary(version, versions, tab) {
  /** Render one entry of the version menu. */
  const renderOption = ({ ref, version: versionNumber, status }) =>
    createElement(
      "option",
      { value: ref, selected: ref === version.ref },
      versionNumber,
      status !== "published" && ` (${status})`,
    );
  const menu = createElement(
    "select.mono",
    { "aria-label": "Version", onchange: (event) => navigateTo(event.target.value, tab) },
    versions.map(renderOption),
  );
  const metadata = [
    formatRowCount(version),
    formatCount(version.fields.length, "column"),
    formatSize(version.size),
    `published ${formatDate(version.time)} by ${version.author}`,
  ];
  return createElement(
    "div.summary",
    null,
    createElement(
      "div.heading",
      null,
      createElement("h1", null, version.name),
      menu,
      renderRoleBadge(version),
      version.status === "archived" && renderBadge("archived"),
      createElement(
        "div.tags",
        null,
        version.tags.map((tag) => renderTagLink(tag)),
      ),
    ),
    version.description && createElement("p.description", null, version.description),
    renderMetadata(metadata),
  );
}

/** Ask for a purpose, show the declared one with a control to change it, or explain why the rows are denied. */
function renderPurposeNotice(version, reload) {
  const purposeLists = Object.values(version.terms)
    .map((terms) => terms.purposes)
    .filter(Boolean);
  const allowedPurposes = (purposeLists[0] ?? []).filter((name) => purposeLists.every((list) => list.includes(name)));
  const declaredPurpose = getPurpose(version.ref);
  /** Store `purpose` and render the view again. */
  const declarePurpose = (purpose) => {
    setPurpose(version.ref, purpose);
    reload();
  };
  if (version.refusal && (!allowedPurposes.length || allowedPurposes.includes(declaredPurpose))) {
    return createElement("p.notice.error", { role: "alert" }, version.refusal);
  }
  if (version.refusal) {
    const options = allowedPurposes.map((purpose) => createElement("option", { value: purpose }, purpose));
    const menu = createElement("select", { name: "purpose", "aria-label": "Purpose" }, options);
    const prompt = createElement(
      "span",
      null,
      `The terms of use limit what ${version.name} is for. Your answer goes into its audit log.`,
    );
    return createElement(
      "div.notice",
      null,
      renderForm(
        (fields) => declarePurpose(fields.purpose),
        prompt,
        menu,
        createElement("button.primary", null, "Show the data"),
      ),
    );
  }
  if (!declaredPurpose) return null;
  const statement = createElement(
    "span",
    null,
    `Your purpose for ${version.name}: `,
    createElement("b", null, declaredPurpose),
  );
  return createElement(
    "div.notice",
    null,
    renderForm(() => declarePurpose(""), statement, createElement("button", null, "Change purpose")),
  );
}

/** Render a sample and the class balance (the schema if the rows are denied), beside snippets, terms and parts. */
function renderOverviewTab({ server, version }) {
  const profile = version.refusal ? null : fetchJson(["datasets", version.ref, "profile"]);
  const content = profile
    ? [renderAsync(renderSamplePanel(version)), renderAsync(profile.then(renderBalancePanel))]
    : [renderSchemaPanel(version)];
  const sidebar = [
    renderPinsPanel(version),
    renderAsync(renderSnippetsPanel(server, version, profile)),
    renderTermsPanel(version),
    renderAsync(renderPartsPanel(version)),
  ];
  return createElement(
    "div.overview",
    null,
    createElement("div.stack", null, content),
    createElement("div.stack", null, sidebar),
  );
}

/** Render the versions that a package or part pins, and its filter. Return false if there are none. */
function renderPinsPanel({ pins, where }) {
  const pinLinks = pins.map((pin) =>
    createElement("p.pin", null, pin.includes("/") ? pin : createElement("a", { href: buildRouteUrl(pin) }, pin)),
  );
  return (
    pins.length > 0 &&
    renderPanel(
      "Built on",
      pinLinks,
      where &&
        createElement(
          "p.where",
          null,
          createElement("span.muted", null, "where "),
          createElement("span.mono", null, where),
        ),
    )
  );
}

/** Fetch and render the other names of the same dataset: the dataset itself, its annotations and its splits. */
async function renderPartsPanel(version) {
  const name = version.name.split(":")[0];
  const cards = await fetchJson(["datasets"], { q: name });
  const relatedCards = cards.filter((card) => card.name.split(":")[0] === name && card.name !== version.name);
  /** Render a link to one related name. */
  const renderEntry = (card) =>
    createElement(
      "p.heading",
      null,
      createElement("a", { href: buildRouteUrl(card.ref) }, card.ref),
      renderRoleBadge(card),
    );
  return (
    relatedCards.length > 0 &&
    renderPanel(name === version.name ? "Annotations and splits" : "Belongs with", relatedCards.map(renderEntry))
  );
}

/** Render the name and type of each column. */
const renderSchemaPanel = (version) =>
  renderPanel("Columns", renderDefinitionList(version.fields.map((field) => [field.name, field.type])));

/** Render `[name, value]` pairs, omitting those without a value. */
const renderDefinitionList = (pairs) =>
  createElement(
    "dl",
    null,
    pairs.map(([name, value]) => value && [createElement("dt", null, name), createElement("dd", null, value)]),
  );

/** Render a version's own and inherited terms of use. */
function renderTermsPanel(version) {
  const sections = Object.entries(version.terms).map(([name, terms]) => [
    name !== version.name &&
      createElement(
        "h3",
        null,
        "Inherited from ",
        name.includes("/") ? name : createElement("a", { href: buildRouteUrl(name) }, name),
      ),
    renderDefinitionList([
      ["Licence", terms.licence],
      ["Purposes", terms.purposes?.join(", ")],
      ["Expires", terms.expires && formatDateTime(terms.expires)],
      ["Personal data", terms.personal?.join(", ")],
    ]),
  ]);
  return renderPanel("Terms of use", sections.length ? sections : createElement("p.muted", null, "None are set."));
}
