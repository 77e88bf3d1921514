// Code snippets that read a version. Names come from the dataset, so each is quoted for the snippet's language.

import { fetchJson, getPurpose } from "./api.js";
import { createElement, renderPanel, renderToggleGroup } from "./dom.js";

/** Quote `text` as one word of a POSIX shell command. */
const quoteShell = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

/** Quote `text` as a Python string literal. */
const quotePython = (text) => JSON.stringify(text);

/** Return the Mount, PyTorch and TensorFlow snippets that read `version` from `store`. */
function buildSnippets(store, version, columns, loaderOptions, needsToken) {
  const ref = `${store}/${version.ref}`;
  const requiresPurpose = Object.values(version.terms).some((terms) => terms.purposes);
  const declaredPurpose = requiresPurpose && (version.refusal ? "PURPOSE" : getPurpose(version.ref));
  const splits = columns.find((column) => column.name === "split")?.classes ?? [];
  /** Format strings as a Python list literal. */
  const formatList = (names) => `[${names.map((name) => quotePython(name)).join(", ")}]`;
  /** Format the Python call that creates a loader, without `excludedColumns`. */
  const formatCall = (functionName, excludedColumns, label) => {
    const columnNames = version.fields.map((field) => field.name).filter((name) => !excludedColumns.includes(name));
    const fillLines = loaderOptions.fill_null
      .filter(([name]) => !excludedColumns.includes(name))
      .map(([name, value]) => `        ${quotePython(name)}: ${value},\n`);
    const callArguments = [
      quotePython(ref),
      "batch_size=64, shuffle=True",
      excludedColumns.length && `columns=${formatList(columnNames)}`,
      splits.some(([name]) => name === "train") && 'split="train"',
      loaderOptions.encode.length && `encode=${formatList(loaderOptions.encode)}`,
      fillLines.length && `fill_null={\n${fillLines.join("")}    }`,
      declaredPurpose && `purpose=${quotePython(declaredPurpose)}`,
      label && columnNames.length > 1 && `label=${quotePython(label)}`,
    ];
    return `${functionName}(\n${callArguments
      .filter(Boolean)
      .map((argument) => `    ${argument},\n`)
      .join("")})`;
  };
  // Not ./NAME, which is often the directory that the dataset was imported from.
  const mountpoint = `~/mnt/${quoteShell(version.ref.replace(":", "-"))}`;
  const tokenComment = needsToken ? "# Needs MLDPFS_TOKEN in the environment.\n" : "";
  return {
    Mount: `${tokenComment}mkdir -p ${mountpoint}\nmldpfs mount ${quoteShell(ref)} ${mountpoint}${declaredPurpose ? ` --purpose ${quoteShell(declaredPurpose)}` : ""}`,
    PyTorch: `${tokenComment}from mldpfs.loaders.torch import (
    StreamingDataLoader, StreamingDataset)

dataset = ${formatCall("StreamingDataset", [])}
loader = StreamingDataLoader(dataset)`,
    TensorFlow: `${tokenComment}from mldpfs.loaders.tensorflow import make_dataset

dataset = ${formatCall("make_dataset", loaderOptions.map_columns, version.label)}`,
  };
}

/** Render the snippets of `version`, with controls to select the framework and the store, and to copy. */
export async function renderSnippetsPanel(server, version, profile) {
  const loaderOptions = await fetchJson(["datasets", version.ref, "loader-options"]);
  const columns = (await profile?.catch(() => null))?.columns ?? [];
  const stores = { "this server": new URL(".", location).href.slice(0, -1), "the store": server.store };
  const selection = { framework: "PyTorch", source: "this server" };
  const code = createElement("code");
  /** Apply `change` to the selection, and show the selected snippet. */
  const updateSnippet = (change) => {
    const { framework, source } = Object.assign(selection, change);
    code.textContent = buildSnippets(
      stores[source],
      version,
      columns,
      loaderOptions,
      server.needs_token && source === "this server",
    )[framework];
    copyButton.textContent = "Copy";
  };
  /** Select the snippet and copy it to the clipboard. */
  const copySnippet = async () => {
    getSelection().selectAllChildren(code);
    // Browsers have the clipboard API only on https and localhost.
    await (navigator.clipboard?.writeText(code.textContent) ?? document.execCommand("copy"));
    copyButton.textContent = "Copied";
  };
  const copyButton = createElement("button", { onclick: copySnippet });
  updateSnippet();
  return renderPanel(
    "Use it",
    createElement(
      "div.toolbar",
      null,
      renderToggleGroup(["Mount", "PyTorch", "TensorFlow"], selection.framework, (framework) =>
        updateSnippet({ framework }),
      ),
      createElement("span.grow"),
      copyButton,
    ),
    createElement("pre", null, code),
    createElement(
      "div.toolbar",
      null,
      createElement("span.muted", null, "Read from"),
      renderToggleGroup(Object.keys(stores), selection.source, (source) => updateSnippet({ source })),
    ),
  );
}
