// Requests to the REST API, and the page's routes, which have the form #/REF/TAB?options.

/** Return the sessionStorage key of the purpose for the name in `ref`. */
const getPurposeKey = (ref) => `purpose:${ref.split("@")[0]}`;

/** Return the purpose declared for the name in `ref`, or "". It lasts for the browser tab; no link can set it. */
export const getPurpose = (ref) => sessionStorage.getItem(getPurposeKey(ref)) ?? "";

/** Declare `purpose` for every version of the name in `ref`. */
export const setPurpose = (ref, purpose) => sessionStorage.setItem(getPurposeKey(ref), purpose);

/** Return "?name=value&..." for the truthy values of `parameters`, or "" if there are none. */
function buildQueryString(parameters) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)).toString();
  return query ? `?${query}` : "";
}

/** Percent-encode one path segment, except for "@" and ":", so that references stay readable. */
const encodePathSegment = (segment) => encodeURIComponent(segment).replace(/%40|%3A/g, decodeURIComponent);

/** Return the relative URL of a REST resource. A dataset's URL includes the purpose declared for it. */
export function buildApiUrl(pathSegments, parameters = {}) {
  const [collection, ref] = pathSegments;
  const purpose = collection === "datasets" && ref ? getPurpose(ref) : "";
  return `v1/${pathSegments.map(encodePathSegment).join("/")}${buildQueryString({ ...parameters, purpose })}`;
}

/** Request a REST resource and return its JSON body. An HTTP error throws an Error with the property `status`. */
export async function fetchJson(pathSegments, parameters, fetchOptions) {
  const response = await fetch(buildApiUrl(pathSegments, parameters), fetchOptions).catch(() => {
    throw new Error("The server does not respond.");
  });
  const body = await response.json().catch(() => ({ message: `The server responded with status ${response.status}.` }));
  if (!response.ok) throw Object.assign(new Error(body.message), { status: response.status });
  return body;
}

/** Return the URL fragment of a route. An empty `ref` means the search view. */
export function buildRouteUrl(ref = "", tab = "", options = {}) {
  const tabSegment = tab ? `/${tab}` : "";
  return `#/${encodePathSegment(ref)}${tabSegment}${buildQueryString(options)}`;
}

/** Go to a route, adding an entry to the browser history. */
export const navigateTo = (ref, tab, options) => location.assign(buildRouteUrl(ref, tab, options));

/** Parse the current URL fragment into `{ ref, tab, options }`. */
export function getCurrentRoute() {
  const { pathname, searchParams } = new URL(location.hash.slice(1), "http://page");
  const [ref, tab = ""] = pathname.slice(1).split("/").map(decodeURIComponent);
  return { ref, tab, options: Object.fromEntries(searchParams) };
}
