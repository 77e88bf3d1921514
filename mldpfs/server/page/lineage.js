// The lineage tab: a graph with a version's inputs on the left, and the versions derived from it on the right.

import { buildRouteUrl, fetchJson, navigateTo } from "./api.js";
import { createElement, createSvgElement, renderAsync, renderPanel, renderToggleGroup } from "./dom.js";
import { formatCount, formatDate, truncateText } from "./format.js";

const NODE_WIDTH = 172;
const NODE_HEIGHT = 52;
const GAP_X = 34;
const GAP_Y = 22;
const MARGIN = 4;
const DEPTHS = { Near: "2", Far: "10" };

/** Fetch and render the lineage graph of `version`, to the depth that `options.reach` names. */
export function renderLineageTab({ version, options }) {
  const reach = options.reach === "Far" ? "Far" : "Near";
  const note =
    "Each version leads to what was made from it. A dashed arrow leads to the next version of the same name.";
  const depthToggle = renderToggleGroup(Object.keys(DEPTHS), reach, (label) =>
    navigateTo(version.ref, "lineage", { reach: label }),
  );
  const graph = fetchJson(["datasets", version.ref, "lineage"], { depth: DEPTHS[reach] });
  return renderPanel(
    null,
    createElement("div.toolbar", null, createElement("span.muted.grow", null, note), depthToggle),
    renderAsync(graph.then(renderGraph)),
  );
}

/** Add a node and an edge for the first import sources of each node that is not downstream. */
function addSourceNodes(graph) {
  const { nodes } = graph;
  const nodesById = new Map(nodes.map((node) => [node.id, node]));
  const edges = [...graph.edges];
  for (const { id, sources = [] } of nodes.filter((node) => node.side !== "down")) {
    for (const source of sources.slice(0, 3)) {
      nodesById.set(`source:${source}`, { id: `source:${source}`, role: "source", label: source });
      edges.push({ from: `source:${source}`, to: id, relation: "source" });
    }
  }
  return { nodesById, edges: removeImpliedEdges(edges, nodesById) };
}

/**
 * Remove the edges that a longer path implies. Pins of a package or of the viewed version always stay: a path through
 * other versions does not say which version is pinned.
 */
function removeImpliedEdges(edges, nodesById) {
  /** Return whether an edge is a pin of a package or of the viewed version. */
  const isRequiredPin = ({ to, relation }) =>
    relation === "pin" && (nodesById.get(to).side === "self" || nodesById.get(to).role === "package");
  const parents = Map.groupBy(edges, (edge) => edge.to);
  const ancestors = new Map();
  /** Return the ids of all ancestors of the node `id`, memoized. */
  const getAncestors = (id) => {
    if (!ancestors.has(id)) {
      ancestors.set(id, new Set());
      for (const { from } of parents.get(id) ?? []) {
        for (const ancestorId of [from, ...getAncestors(from)]) ancestors.get(id).add(ancestorId);
      }
    }
    return ancestors.get(id);
  };
  return edges.filter(
    (edge) => isRequiredPin(edge) || !parents.get(edge.to).some((other) => getAncestors(other.from).has(edge.from)),
  );
}

/** Return the nodes with `x` and `y` set: right of all their parents, and as far right as their children allow. */
function layOutNodes(nodesById, edges) {
  const nodes = [...nodesById.values()].map((node) => Object.assign(node, { column: 0, parents: [], children: [] }));
  for (const { from, to } of edges) {
    nodesById.get(to).parents.push(nodesById.get(from));
    nodesById.get(from).children.push(nodesById.get(to));
  }
  const topologicalOrder = nodes.filter((node) => !node.parents.length);
  const unvisitedParentCounts = new Map(nodes.map((node) => [node, node.parents.length]));
  for (const node of topologicalOrder) {
    for (const child of node.children) {
      child.column = Math.max(child.column, node.column + 1);
      unvisitedParentCounts.set(child, unvisitedParentCounts.get(child) - 1);
      if (unvisitedParentCounts.get(child) === 0) topologicalOrder.push(child);
    }
  }
  for (const node of topologicalOrder.toReversed().filter(({ children }) => children.length)) {
    node.column = Math.min(...node.children.map((child) => child.column)) - 1;
  }
  const occupiedCells = new Set();
  for (const node of nodes.toSorted((a, b) => a.column - b.column)) {
    // Reserve the row in every column that an outgoing edge crosses, so that the edge passes behind no node.
    const end = Math.max(node.column + 1, ...node.children.map((child) => child.column));
    const coveredColumns = Array.from({ length: end - node.column }, (_, index) => node.column + index);
    const previousVersion = node.parents.find((parent) => parent.id.split("@")[0] === node.id.split("@")[0]);
    node.row = previousVersion?.row ?? 0;
    while (coveredColumns.some((column) => occupiedCells.has(`${column},${node.row}`))) node.row += 1;
    coveredColumns.forEach((column) => occupiedCells.add(`${column},${node.row}`));
    Object.assign(node, {
      x: MARGIN + node.column * (NODE_WIDTH + GAP_X),
      y: MARGIN + node.row * (NODE_HEIGHT + GAP_Y),
    });
  }
  return nodes;
}

/** Render a node as a labelled rectangle, which is a link if its version is in this store. */
function renderNode(node) {
  const name = node.label ?? node.model ?? node.id;
  const status = node.status !== "published" && node.status;
  const details = [
    status || node.role,
    node.rows == null ? node.time && formatDate(node.time) : formatCount(node.rows, "row"),
  ];
  const isInStore = "status" in node;
  return createSvgElement(
    "a",
    {
      href: isInStore && buildRouteUrl(node.id, "lineage"),
      transform: `translate(${node.x} ${node.y})`,
      "data-kind": status === "purged" ? status : node.role,
      "aria-current": node.side === "self" && "true",
    },
    createSvgElement(
      "title",
      null,
      [name, node.message, node.query, node.author && `by ${node.author}`].filter(Boolean).join("\n"),
    ),
    createSvgElement("rect", { width: NODE_WIDTH, height: NODE_HEIGHT, rx: 8 }),
    createSvgElement(
      "text",
      { x: 12, y: 21 },
      node.label && name.length > 22 ? `…${name.slice(-21)}` : truncateText(name, 23),
    ),
    createSvgElement("text", { x: 12, y: 38 }, details.filter(Boolean).join(" · ")),
  );
}

/** Render an arrow between two nodes. It is dashed between versions of one name. */
function renderEdge(from, to, relation) {
  const [x, y, endX, endY] = [from.x + NODE_WIDTH, from.y + NODE_HEIGHT / 2, to.x - 2, to.y + NODE_HEIGHT / 2];
  const bend = to.x - GAP_X;
  const pathData = `M${x} ${y}H${bend}C${bend + GAP_X / 2} ${y} ${bend + GAP_X / 4} ${endY} ${endX - 6} ${endY}H${endX}`;
  const title = createSvgElement("title", null, `${relation}: ${from.label ?? from.id} → ${to.model ?? to.id}`);
  return createSvgElement(
    "path",
    { d: pathData, "data-kind": ["previous", "erased"].includes(relation) && "parent" },
    title,
  );
}

/** Render a lineage response as SVG, and scroll the viewed version into view. */
function renderGraph(graph) {
  const { nodesById, edges } = addSourceNodes(graph);
  const nodes = layOutNodes(nodesById, edges);
  const width = Math.max(...nodes.map((node) => node.x)) + NODE_WIDTH + MARGIN;
  const height = Math.max(...nodes.map((node) => node.y)) + NODE_HEIGHT + MARGIN;
  const markerAttributes = {
    id: "arrow",
    viewBox: "0 0 8 8",
    refX: 7,
    refY: 4,
    markerWidth: 6,
    markerHeight: 6,
    orient: "auto",
  };
  const svgElement = createSvgElement(
    "svg",
    {
      class: "graph",
      viewBox: `0 0 ${width} ${height}`,
      style: { "max-width": `${width}px`, "min-width": `${0.7 * width}px` },
    },
    createSvgElement("marker", markerAttributes, createSvgElement("path", { d: "M0 0L8 4L0 8z" })),
    edges.map(({ from, to, relation }) => renderEdge(nodesById.get(from), nodesById.get(to), relation)),
    nodes.map(renderNode),
  );
  requestAnimationFrame(() =>
    svgElement.querySelector("[aria-current]").scrollIntoView({ block: "nearest", inline: "center" }),
  );
  return createElement("div.scroll", null, svgElement);
}
