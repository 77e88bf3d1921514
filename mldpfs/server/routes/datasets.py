"""Routes for the metadata of datasets and versions."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response

from mldpfs.catalog.diff import diff_members
from mldpfs.catalog.members import RECIPE_KEY, Member
from mldpfs.catalog.search import make_card, rank_cards
from mldpfs.catalog.summaries import format_out_of_range_times
from mldpfs.errors import NotPermitted
from mldpfs.governance.lineage import trace_lineage
from mldpfs.server.http.responses import ARROW_MEDIA_TYPE, JsonResponse, make_arrow_response
from mldpfs.server.limits import MAX_FILTER_CHARACTERS
from mldpfs.server.routes import schemas
from mldpfs.server.routes.dependencies import ClientDependency, RefParameter, RegistryDependency
from mldpfs.server.services.column_profile import compute_profile
from mldpfs.server.services.label_column import choose_label_column
from mldpfs.server.services.loader_options import build_loader_options
from mldpfs.server.services.version_registry import SharedVersion, parse_local_ref
from mldpfs.versions.log.history import History, VersionRecord
from mldpfs.versions.log.store_histories import make_version_ref

_MAX_DIFF_KEYS = 100

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])


@router.get("", name="search_datasets", response_model=list[schemas.Match])
def search_datasets(
    registry: RegistryDependency, query: Annotated[str, Query(alias="q", max_length=MAX_FILTER_CHARACTERS)] = ""
) -> Response:
    """List the newest version of every name, or of the names that match `q` as in `mldpfs search`."""
    return JsonResponse(rank_cards(registry.get_catalogue(), query))


@router.get("/{ref}", name="describe_version", response_model=schemas.Detail)
def describe_version(ref: RefParameter, registry: RegistryDependency, client: ClientDependency) -> Response:
    """Describe one version, and say whether its terms of use allow the client's purpose."""
    version = registry.open_metadata(ref)
    manifest = version.table.manifest
    denial_reason = None
    try:
        version.check_purpose(client.purpose)
    except NotPermitted as error:
        denial_reason = str(error)
    return JsonResponse(
        make_card(version.local_ref, version.record, manifest)
        | {
            "status": version.history.resolve(version.ref).status,
            "key": manifest.key,
            "label": choose_label_column(manifest),
            "pins": [str(pin) for pin in version.record.pins],
            "where": manifest.meta.get(RECIPE_KEY, {}).get("where"),
            "fields": _describe_columns(version),
            "terms": {name: terms.to_dict() for name, terms in version.terms.items()},
            "refusal": denial_reason,
        }
    )


@router.get("/{ref}/versions", name="list_versions", response_model=list[schemas.Entry])
def list_versions(ref: RefParameter, registry: RegistryDependency) -> Response:
    """List all versions of the reference's name, newest first."""
    name = parse_local_ref(ref).full_name
    history = registry.read_history(name)
    return JsonResponse([_describe_record(name, history, record) for record in reversed(history.records.values())])


@router.get(
    "/{ref}/schema",
    name="read_schema",
    response_model=list[schemas.Column],
    responses={200: {"content": {ARROW_MEDIA_TYPE: {}}}},
)
def read_schema(ref: RefParameter, registry: RegistryDependency, format: Literal["json", "arrow"] = "json") -> Response:
    """Return the columns as JSON, or the schema as an Arrow stream with no rows."""
    version = registry.open_metadata(ref)
    if format == "arrow":
        return make_arrow_response(version.view.schema, [], {})
    return JsonResponse(_describe_columns(version))


@router.get("/{ref}/loader-options", name="read_loader_options", response_model=schemas.LoaderOptions)
def read_loader_options(ref: RefParameter, registry: RegistryDependency) -> Response:
    """Return the loader options that the catalogue page's code snippets use."""
    return JsonResponse(build_loader_options(registry.open_metadata(ref).table))


@router.get("/{ref}/lineage", name="read_lineage", response_model=schemas.Lineage)
def read_lineage(
    ref: RefParameter, registry: RegistryDependency, depth: Annotated[int | None, Query(ge=0)] = None
) -> Response:
    """Return the upstream and downstream graph, limited to `depth` steps if that is given."""
    store = registry.store
    graph = trace_lineage(store, replace(parse_local_ref(ref), store=store.url), up=True, down=True, depth=depth)

    def strip_store(entry: dict[str, Any], *fields: str) -> dict[str, Any]:
        return entry | {field: entry[field].removeprefix(store.url + "/") for field in fields}

    nodes = [strip_store(node, "id") for node in graph["nodes"]]
    edges = [strip_store(edge, "from", "to") for edge in graph["edges"]]
    return JsonResponse(strip_store(graph, "ref") | {"nodes": nodes, "edges": edges})


@router.get("/{ref}/diff", name="read_diff", response_model=schemas.Diff)
def read_diff(ref: RefParameter, against: str, registry: RegistryDependency, client: ClientDependency) -> Response:
    """Return the changes from the version `against` to this one."""
    old, new = registry.open_data(against, client), registry.open_data(ref, client)
    diff = diff_members(Member(old.local_ref, old.table), Member(new.local_ref, new.table))
    columns = {"added": diff.added_columns, "removed": diff.removed_columns, "changed": diff.retyped_columns}
    keys_by_change = {"added": diff.added, "removed": diff.removed, "changed": diff.changed}
    rows = {
        change: {"count": len(keys), "first": format_out_of_range_times(keys[:_MAX_DIFF_KEYS]).to_pylist()}
        for change, keys in keys_by_change.items()
    }
    return JsonResponse({"key": diff.key, "columns": columns, "rows": rows})


@router.get("/{ref}/profile", name="read_profile", response_model=schemas.Profile)
def read_profile(ref: RefParameter, registry: RegistryDependency, client: ClientDependency) -> Response:
    """Return histograms and class counts. A large version is sampled."""
    version = registry.open_data(ref, client)
    return JsonResponse({"ref": str(version.local_ref), **compute_profile(version.view)})


def _describe_columns(version: SharedVersion) -> list[dict[str, Any]]:
    """Return the fields of `schemas.Column` for each column."""
    personal_columns = {column for terms in version.terms.values() for column in terms.personal}
    return [
        {
            "name": field.name,
            "type": str(field.type),
            "nullable": field.nullable,
            "indexed": field.name in version.table.manifest.indexes,
            "personal": field.name in personal_columns,
        }
        for field in version.view.schema
    ]


def _describe_record(name: str, history: History, record: VersionRecord) -> dict[str, Any]:
    """Return the fields of `schemas.Entry` for one version."""
    return {
        "ref": str(make_version_ref(name, record)),
        "version": str(record.version),
        "status": record.status,
        **{field: record.entry.get(field) for field in ("time", "author", "message", "rows", "size", "parent")},
        "tombstone": None if record.is_live else history.describe_purge(name, record),
    }
