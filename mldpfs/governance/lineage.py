"""The lineage graph: the inputs of a version, and the versions and training runs that used it."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mldpfs.errors import InvalidArgument
from mldpfs.runtime.pools import map_all
from mldpfs.spec.json_encoding import to_json_value
from mldpfs.spec.log_entries import Entry
from mldpfs.spec.refs import Ref, Version
from mldpfs.spec.terms import validate_text
from mldpfs.store.base import Store
from mldpfs.versions.commit.upstream import make_relative_ref
from mldpfs.versions.log.history import History, VersionRecord
from mldpfs.versions.log.log import create_entry, encode_audit_file, read_audit_files
from mldpfs.versions.log.store_histories import make_version_ref, read_histories

RUNS_DIRECTORY = "runs"
_MAX_RUN_ENTRY_BYTES = 1 << 20
_NODE_FIELDS = ("author", "time", "message", "rows", "sources", "query", "task", "function")


class Edge(NamedTuple):
    """`child` was derived from `parent`. A reference without a store is in the graph's store."""

    parent: Ref
    child: Ref
    relation: str  # "previous", "pin", "input", or "erased" if `child` is the successor of `parent`


class RecordedStream(NamedTuple):
    """A stream that a training run read, as it was when the run was recorded."""

    refs: list[Ref]
    state: dict[str, Any]
    drop_last: bool  # a state does not hold it


class LineageGraph:
    """The edges between all versions in one store."""

    def __init__(self, histories: dict[str, History]) -> None:
        self.records = {
            make_version_ref(name, record): record
            for name, history in histories.items()
            for record in history.records.values()
        }
        self._incoming_edges: dict[Ref, list[Edge]] = defaultdict(list)
        self._outgoing_edges: dict[Ref, list[Edge]] = defaultdict(list)
        for ref, record in self.records.items():
            for edge in _iter_incoming_edges(ref, record):
                self._incoming_edges[edge.child].append(edge)
                self._outgoing_edges[edge.parent].append(edge)

    def walk(self, start_refs: Iterable[Ref], up: bool, depth: int | None = None) -> Iterator[Edge]:
        """Yield edges breadth-first, towards parents if `up` and otherwise towards children, for `depth` steps."""
        edges_by_ref = self._incoming_edges if up else self._outgoing_edges
        frontier = list(start_refs)
        visited = set(frontier)
        step_count = 0
        while frontier and step_count != depth:
            edges = [edge for ref in frontier for edge in edges_by_ref[ref]]
            yield from edges
            neighbors = dict.fromkeys(edge.parent if up else edge.child for edge in edges)
            frontier = [ref for ref in neighbors if ref not in visited]
            visited.update(frontier)
            step_count += 1


def _iter_incoming_edges(ref: Ref, record: VersionRecord) -> Iterator[Edge]:
    for field, relation in (("parent", "previous"), ("succeeds", "erased")):
        if record.entry.get(field):
            yield Edge(replace(ref, version=tuple(Version.parse(record.entry[field]))), ref, relation)
    yield from (Edge(pin, ref, "pin") for pin in record.pins)
    yield from (Edge(input_ref, ref, "input") for input_ref in record.inputs if input_ref not in record.pins)


def trace_lineage(store: Store, ref: Ref, up: bool, down: bool, depth: int | None) -> dict[str, Any]:
    """Return the graph around `ref` as JSON values. A node's `id` is its full reference, or `run:` and the run's id."""
    histories = read_histories(store)
    start_ref = make_version_ref(ref.full_name, histories.get(ref.full_name, History([])).resolve(ref))
    graph = LineageGraph(histories)
    upstream_edges = list(graph.walk([start_ref], up=True, depth=depth)) if up else []
    downstream_edges = list(graph.walk([start_ref], up=False, depth=depth)) if down else []

    def format_id(node_ref: Ref) -> str:
        return str(replace(node_ref, store=node_ref.store or store.url))

    sides = {start_ref: "self"}
    sides |= {edge.parent: "up" for edge in upstream_edges}
    sides |= {edge.child: "down" for edge in downstream_edges}
    nodes = {
        format_id(node_ref): _describe_node(format_id(node_ref), graph.records.get(node_ref), side)
        for node_ref, side in sides.items()
    }
    edges = [
        {"from": format_id(edge.parent), "to": format_id(edge.child), "relation": edge.relation}
        for edge in upstream_edges + downstream_edges
    ]
    if down and depth != 0:
        input_depth = None if depth is None else depth - 1  # a run is one step beyond its input
        input_refs = {start_ref, *(edge.child for edge in graph.walk([start_ref], up=False, depth=input_depth))}
        for input_ref, run in find_training_runs(store, input_refs):
            node = {"id": f"run:{run['id']}", "role": "run", "side": "down"}
            nodes[node["id"]] = node | {field: run[field] for field in ("model", "author", "time", "details")}
            edges.append({"from": format_id(input_ref), "to": node["id"], "relation": "run"})
    return {"ref": format_id(start_ref), "nodes": list(nodes.values()), "edges": edges}


def _describe_node(node_id: str, record: VersionRecord | None, side: str) -> dict[str, Any]:
    """Return a version's node. `record` is None for a version in another store."""
    if record is None:
        return {"id": node_id, "role": "external", "side": side}
    fields = {field: record.entry[field] for field in _NODE_FIELDS if record.entry.get(field) not in (None, "")}
    return {"id": node_id, "role": record.role, "side": side, "status": record.status, **fields}


def find_training_runs(store: Store, versions: Iterable[Ref]) -> list[tuple[Ref, Entry]]:
    """Return (version, run) for each training run that used one of `versions`, oldest first for each name."""
    version_set = set(versions)
    names = sorted({ref.full_name for ref in version_set})
    runs_by_name = map_all("objects", lambda name: read_audit_files(store, RUNS_DIRECTORY, name), names)
    return [
        (input_ref, run)
        for name, runs in zip(names, runs_by_name)
        for run in runs
        for input_ref in map(Ref.parse, run["inputs"])
        if input_ref in version_set and input_ref.full_name == name
    ]


def record_training_run(
    model: str, inputs: Sequence[tuple[Ref, Store]], details: Mapping[str, Any], streams: Sequence[RecordedStream] = ()
) -> str:
    """Store a record of the run under the name of each input, and return the run's id."""
    entry = create_entry("run", model=validate_text(model, "a model's name"), details=to_json_value(details))
    size_bytes = len(json.dumps(entry))
    if size_bytes > _MAX_RUN_ENTRY_BYTES:
        raise InvalidArgument(
            f"`details` may be at most 1 MiB as JSON, got {size_bytes:,} bytes: record a URL of the data instead"
        )
    stores_by_name = {(ref.store, ref.full_name): store for ref, store in inputs}
    for (_, name), store in stores_by_name.items():
        input_refs = list(dict.fromkeys(str(make_relative_ref(ref, store.url)) for ref, _ in inputs))
        stream_entries = [
            {"inputs": [str(make_relative_ref(ref, store.url)) for ref in refs], "state": state, "drop_last": drop_last}
            for refs, state, drop_last in streams
            if any(ref.full_name == name for ref in refs)
        ]
        store.put(*encode_audit_file(RUNS_DIRECTORY, name, {**entry, "inputs": input_refs, "streams": stream_entries}))
    return str(entry["id"])
