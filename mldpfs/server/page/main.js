// The entry point: routing, sign-in and the search box.

import { buildRouteUrl, fetchJson, getCurrentRoute } from "./api.js";
import { renderDatasetView } from "./dataset.js";
import { createElement, renderAsync, renderError, renderForm, renderPanel } from "./dom.js";
import { renderSearchView } from "./search.js";

const SEARCH_DEBOUNCE_MS = 150;
const LOADING_DELAY_MS = 400;

const mainElement = document.getElementById("main");
const searchInput = document.getElementById("search");
let server;
let searchTimer;
let latestViewPromise;

/** Render the view of the current route, or the sign-in form if the server requires a token. */
async function renderCurrentRoute() {
  const { ref, tab, options } = getCurrentRoute();
  document.title = ref ? `${ref} · mldpfs` : "mldpfs";
  if (document.activeElement !== searchInput) searchInput.value = options.q ?? "";
  try {
    server ??= await fetchJson(["server"]);
    document.getElementById("store").textContent = server.store;
    if (ref) return await renderDatasetView(server, ref, tab, options, refreshView);
    return await renderSearchView(options.q ?? "");
  } catch (error) {
    if (error.status === 401) return renderSignInForm();
    throw error;
  }
}

/** Render the form that exchanges the server's token for a session. */
function renderSignInForm() {
  const errorContainer = createElement("div");
  /** Create a session and refresh the view, or show why the request failed. */
  const submitToken = async ({ token }) => {
    try {
      await fetchJson(["session"], {}, { method: "POST", headers: { Authorization: `Bearer ${token.trim()}` } });
      refreshView();
    } catch (error) {
      errorContainer.replaceChildren(
        renderError(error.status === 401 ? new Error("That is not this server's token.") : error),
      );
    }
  };
  const attributes = { name: "token", type: "password", "aria-label": "Token", autocomplete: "off", pattern: "[ -~]+" };
  const form = renderForm(
    submitToken,
    createElement("input", attributes),
    createElement("button.primary", null, "Sign in"),
  );
  return createElement("div.narrow", null, renderPanel("This server needs its token", form, errorContainer));
}

/** Replace the displayed view with that of the current route, unless a later call supersedes this one. */
function refreshView() {
  const viewPromise = renderCurrentRoute();
  latestViewPromise = viewPromise;
  const container = createElement("div", null, renderAsync(viewPromise));
  /** Put `container` into the document, once. */
  const attachView = () => {
    if (latestViewPromise === viewPromise && !container.isConnected) mainElement.replaceChildren(container);
  };
  mainElement.setAttribute("aria-busy", "true");
  viewPromise.then(attachView, attachView).then(() => {
    if (latestViewPromise === viewPromise) mainElement.removeAttribute("aria-busy");
  });
  // The previous view stays until this delay ends, so that a fast response does not flash the loading placeholder.
  setTimeout(attachView, LOADING_DELAY_MS);
}

/** Go to the results for the text in the search box. Consecutive searches use one history entry. */
function submitSearch() {
  const searchUrl = buildRouteUrl("", "", { q: searchInput.value });
  if (getCurrentRoute().ref) location.assign(searchUrl);
  else location.replace(searchUrl);
}

searchInput.addEventListener("input", () => {
  clearTimeout(searchTimer);
  searchTimer = setTimeout(submitSearch, SEARCH_DEBOUNCE_MS);
});
addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, select")) {
    event.preventDefault();
    searchInput.select();
  }
});
addEventListener("hashchange", refreshView);
refreshView();
