// DOM builders and shared components. Strings become only text nodes, so a dataset's text is never parsed as markup.

/**
 * Set `attributes` on `element`, append `children` and return it. An attribute "onEVENT" adds a listener, and false or
 * null omits an attribute. Nested arrays of children are flattened; falsy children other than 0 are skipped.
 */
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name === "style") {
      for (const [property, propertyValue] of Object.entries(value)) element.style.setProperty(property, propertyValue);
    } else if (name.startsWith("on")) {
      element.addEventListener(name.slice(2), value);
    } else if (value !== false && value != null) {
      element.setAttribute(name, value === true ? "" : value);
    }
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** Create an HTML element. `selector` is a tag name with optional classes, such as "div.card.muted". */
export function createElement(selector, attributes, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = populateElement(document.createElement(tagName), attributes, children);
  element.classList.add(...classNames);
  return element;
}

/** Create an SVG element. */
export const createSvgElement = (tagName, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tagName), attributes, children);

/** Render the message of `error` as an alert. */
export const renderError = (error) => createElement("p.notice.error", { role: "alert" }, error.message);

/** Render a bordered section, with a heading unless `title` is null. */
export const renderPanel = (title, ...children) =>
  createElement("section.panel", null, title && createElement("h2", null, title), children);

/** Render a small label. `category` selects its colour in base.css. */
export const renderBadge = (text, category = text) => createElement("span.badge", { "data-kind": category }, text);

/** Render short texts on one line, separated by dots. */
export const renderMetadata = (texts) =>
  createElement(
    "p.metadata",
    null,
    texts.map((text) => createElement("span", null, text)),
  );

/** Return a loading placeholder, and replace it with the nodes that `promise` resolves to, or with its error. */
export function renderAsync(promise) {
  const placeholder = createElement("p.loading", { "aria-busy": "true" }, "Loading…");
  promise.then(
    (nodes) => placeholder.replaceWith(...[nodes].flat().filter(Boolean)),
    (error) => placeholder.replaceWith(renderError(error)),
  );
  return placeholder;
}

/** Render a table that scrolls horizontally. Each of `rows` is an array of cell contents. */
export function renderTable(headerCells, rows) {
  /** Render one table row whose cells have the tag `cellTag`. */
  const renderRow = (cells, cellTag) =>
    createElement(
      "tr",
      null,
      cells.map((cell) => createElement(cellTag, null, cell)),
    );
  const head = createElement("thead", null, renderRow(headerCells, "th"));
  const body = createElement(
    "tbody",
    null,
    rows.map((cells) => renderRow(cells, "td")),
  );
  return createElement("div.scroll", null, createElement("table", null, head, body));
}

/** Render a form that passes its field values, by name, to `onSubmit`. */
export function renderForm(onSubmit, ...children) {
  /** Call `onSubmit` instead of loading a new document. */
  const handleSubmit = (event) => {
    event.preventDefault();
    onSubmit(Object.fromEntries(new FormData(event.target)));
  };
  return createElement("form.toolbar", { onsubmit: handleSubmit }, children);
}

/** Render a toggle button for each label, of which exactly one is pressed. A click calls `onSelect(label)`. */
export function renderToggleGroup(labels, selectedLabel, onSelect) {
  /** Mark only the button of `label` as pressed, and report the selection. */
  const selectLabel = (label) => {
    for (const button of buttons) button.setAttribute("aria-pressed", button.textContent === label);
    onSelect(label);
  };
  const buttons = labels.map((label) => {
    const attributes = {
      type: "button",
      "aria-pressed": String(label === selectedLabel),
      onclick: () => selectLabel(label),
    };
    return createElement("button", attributes, label);
  });
  return createElement("div.toggle-group", null, buttons);
}
