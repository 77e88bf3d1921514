"""Routes for rows, cells and files. Each request is checked against the terms of use, and audited."""

from typing import Annotated, Literal
from urllib.parse import quote

import numpy as np
from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field
from starlette.convertors import PathConvertor, register_url_convertor

from mldpfs.errors import InvalidArgument, NotFound
from mldpfs.server.http.ranges import make_range_response
from mldpfs.server.http.responses import ARROW_MEDIA_TYPE, BINARY_MEDIA_TYPE, JsonResponse, make_arrow_response
from mldpfs.server.limits import MAX_FILTER_CHARACTERS, MAX_PAGE_ROWS
from mldpfs.server.routes.dependencies import ClientDependency, RefParameter, RegistryDependency, register_binary_route
from mldpfs.server.routes.schemas import RowPage
from mldpfs.server.services.binary_cells import BinaryCell
from mldpfs.server.services.row_pages import build_key_range_filter, convert_to_records, find_rows_by_key, read_page
from mldpfs.server.services.row_preview import build_preview
from mldpfs.table.query.view import View


class _MultilinePathConvertor(PathConvertor):
    """Matches newlines too. Starlette's `path` would resolve a name that ends in one to the name without it."""

    regex = "(?s:.*)"


register_url_convertor("any_text", _MultilinePathConvertor())
router = APIRouter(prefix="/v1/datasets/{ref}", tags=["rows"])


class RowQuery(BaseModel):
    """The query parameters of `/rows`."""

    model_config = ConfigDict(extra="forbid")  # a misspelled filter must not return all rows

    offset: int = Field(0, ge=0, lt=2**62, description="Rows to skip, among those that match.")
    limit: int = Field(100, ge=0, le=MAX_PAGE_ROWS)
    key: list[str] = Field([], max_length=MAX_PAGE_ROWS, description="Only these keys, in this order. May be repeated.")
    key_from: str | None = Field(None, description="The inclusive lower bound of the key.")
    key_before: str | None = Field(None, description="The exclusive upper bound of the key.")
    where: str | None = Field(None, max_length=MAX_FILTER_CHARACTERS, description="A SQL condition on a row's columns.")
    split: str | None = None
    columns: list[str] = Field([], description="Only these columns. May be repeated, or separated by commas.")
    format: Literal["json", "arrow", "preview"] = Field("json", description="`preview` shortens every value to text.")
    purpose: str = Field("", description="For the terms of use.")


@router.get("/rows", name="read_rows", responses={200: {"model": RowPage, "content": {ARROW_MEDIA_TYPE: {}}}})
def read_rows(
    ref: RefParameter, query: Annotated[RowQuery, Query()], registry: RegistryDependency, client: ClientDependency
) -> Response:
    """Return a page of rows in stored order. For the next page, use the response's `ref`, and `next` as `offset`."""
    version = registry.open_data(ref, client)
    view = version.view
    if query.where:
        view = registry.filter_runner.apply(view, query.where)
    key_filter = build_key_range_filter(view, query.key_from, query.key_before)
    view = view.select(_parse_columns(view, query.columns) or None, key_filter, query.split)
    stop = query.offset + query.limit
    if query.key:
        matching_rows = find_rows_by_key(view, query.key)
        total = len(matching_rows)
        row_indices = matching_rows[query.offset : stop]
    else:
        total = len(view)
        row_indices = view.to_row_indices(np.arange(min(query.offset, total), min(stop, total)))
    pagination = {"ref": str(version.local_ref), "total": total, "next": stop if stop < total else None}
    if query.format == "arrow":
        headers = {f"Mldpfs-{name}": str(value) for name, value in pagination.items() if value is not None}
        return make_arrow_response(view.schema, read_page(view, row_indices).to_batches(), headers)
    if query.format == "preview":
        records = build_preview(view, row_indices)
    else:
        records = convert_to_records(read_page(view, row_indices))
    return JsonResponse({**pagination, "columns": view.columns, "positions": row_indices.tolist(), "rows": records})


@register_binary_route(router, "/cells/{position}/{column:any_text}", name="read_cell")
def read_cell(
    request: Request,
    ref: RefParameter,
    position: int,
    column: str,
    registry: RegistryDependency,
    client: ClientDependency,
) -> Response:
    """Return a binary cell, or a range of it. `position` is one of a page's `positions`."""
    cell = BinaryCell(registry.open_data(ref, client).view, position, column)
    return _make_cell_response(request, cell, f"{column}-{position}")


@register_binary_route(router, "/files/{path:any_text}", name="read_file")
def read_file(
    request: Request, ref: RefParameter, path: str, registry: RegistryDependency, client: ClientDependency
) -> Response:
    """Return a file from a dataset of files, or a range of it."""
    version = registry.open_data(ref, client)
    if version.view.table.manifest.kind != "files":
        raise InvalidArgument(f"{version.local_ref} is a table, not a dataset of files: use /rows or /cells")
    row_indices = find_rows_by_key(version.view, [path])
    if not len(row_indices):
        raise NotFound(f"{version.local_ref} has no file {path!r}")
    cell = BinaryCell(version.view, int(row_indices[0]), "data")
    return _make_cell_response(request, cell, path.rpartition("/")[2])


def _parse_columns(view: View, values: list[str]) -> list[str]:
    """Split each value at commas, unless the whole value is a column name."""
    columns = []
    for value in values:
        columns += [value] if value in view.columns else value.split(",")
    return columns


def _make_cell_response(request: Request, cell: BinaryCell, filename: str) -> Response:
    """Return a response that a browser displays if `cell` is an image, and downloads otherwise."""
    media_type = cell.infer_media_type()
    disposition = "attachment" if media_type == BINARY_MEDIA_TYPE else "inline"
    headers = {
        "Content-Type": media_type,
        "Content-Disposition": f"{disposition}; filename*=UTF-8''{quote(filename, '')}",
        "Content-Security-Policy": "sandbox; default-src 'none'",
    }
    return make_range_response(request, cell.size_bytes, cell.etag, headers, cell.read_range)
