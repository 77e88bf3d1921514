"""The manifest, which describes the contents of one version. docs/format.md is the specification."""

import base64
import json
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import pyarrow as pa

from mldpfs.arrow.types import is_bytes, is_text
from mldpfs.errors import BadData, Corrupt
from mldpfs.spec.json_validation import CLASSES_FEATURE, describe_format, is_too_large, load_document
from mldpfs.spec.manifest_json import StoredGroup, StoredManifest, StoredMeta, StoredPage
from mldpfs.spec.objects import ObjectId

BLOCK_BYTES = 8 << 20

DatasetKind = Literal["table", "files"]

# Inline pages and the pages of `blocks`, `tables` and `classes` are all in memory at once. So that a small manifest
# cannot exhaust memory, their uncompressed size is limited to this allowance plus a multiple of their stored size.
_PAGE_ALLOWANCE_BYTES = 256 << 20
_MAX_EXPANSION_RATIO = 100
_MAX_BLOCK_ROWS = 1 << 31


@dataclass(frozen=True)
class Page:
    """A slice of a long list: an Arrow table, stored as an object or, if it is small, inline in the manifest."""

    row_count: int  # data rows that the entries cover
    entry_count: int
    object_id: str
    inline: str | None = None  # the object's stored bytes in base64; it is then not in the store


Pages = tuple[Page, ...]


@dataclass(frozen=True)
class Group:
    """Columns that are stored together. Its pages list its segments: `rows`, `object`, `min`, `max`, `nulls`."""

    columns: tuple[str, ...]
    pages: Pages = ()

    @property
    def row_count(self) -> int:
        return sum(page.row_count for page in self.pages)


@dataclass(frozen=True)
class IndexRun:
    """A sorted part of an index, with the columns `value`, `row` and, for files, `size`.

    The stored row index is `row` plus `row_offset`.
    """

    group: Group
    row_offset: int = 0


@dataclass(frozen=True)
class Manifest:
    """The schema, layout and metadata of one version. It references all of the version's objects through pages."""

    schema: pa.Schema
    kind: DatasetKind = "table"
    key: str | None = None
    row_count: int = 0  # stored rows, before any selection
    size: int = 0  # bytes of the rows, uncompressed, packs included
    block_bytes: int = BLOCK_BYTES
    packed_columns: tuple[str, ...] = ()  # columns whose groups hold extents of packs in place of the bytes
    blocks: Pages = ()  # `rows`, `bytes`, `items` (per list column) and, with a selection, `selected`
    groups: tuple[Group, ...] = ()
    selection: Group | None = None  # the boolean column `selected`: which stored rows belong to the version
    indexes: dict[str, tuple[IndexRun, ...]] = field(default_factory=dict)
    appends: tuple[int, ...] = ()  # the row at which each append began; gives the default class order
    tables: dict[str, Pages] = field(default_factory=dict)  # side tables, such as `tree` and `imported`
    meta: dict[str, Any] = field(default_factory=dict)
    # The `hash` of each class by number, for columns without the default numbering. Each commit derives it anew.
    classes: dict[str, Pages] = field(default_factory=dict, compare=False)

    def to_bytes(self) -> bytes:
        """Return the stored form: canonical JSON, whose digest identifies the manifest."""
        data = json.dumps(_encode_manifest(self), sort_keys=True, separators=(",", ":")).encode()
        if is_too_large(data):
            raise BadData(
                f"the manifest would be too large to read ({len(data):,} bytes): compact or split the dataset"
            )
        return data

    @classmethod
    def from_bytes(cls, data: bytes) -> "Manifest":
        """Parse and validate a stored manifest. Raise Corrupt or UnsupportedFormat if it cannot be read."""
        try:
            manifest = _decode_manifest(msgspec.convert(load_document(data, "this version"), StoredManifest))
            problem = manifest._find_validation_error()
        except (ValueError, KeyError, TypeError, EOFError, OSError, pa.ArrowException) as error:
            problem = str(error)[:200]
        if problem is not None:
            raise Corrupt(f"the version's manifest is malformed: {problem}")
        return manifest

    def _find_validation_error(self) -> str | None:
        """Return a description of the first inconsistency between the fields, or None."""
        return self._find_row_error() or self._find_column_error() or self._find_page_error()

    def _list_aligned_groups(self) -> list[Group]:
        """Return the groups that have one value for each stored row."""
        return [*self.groups, self.selection] if self.selection else list(self.groups)

    def _list_index_runs(self) -> list[IndexRun]:
        return [run for runs in self.indexes.values() for run in runs]

    def _find_row_error(self) -> str | None:
        row_counts = [sum(page.row_count for page in self.blocks)]
        row_counts += [group.row_count for group in self._list_aligned_groups()]
        if any(row_count != self.row_count for row_count in row_counts):
            return f"its blocks and groups do not all have {self.row_count:,} rows"
        if any(page.row_count > page.entry_count * _MAX_BLOCK_ROWS for page in self.blocks):
            return f"a block has more than {_MAX_BLOCK_ROWS:,} rows"
        run_stops = [run.row_offset + run.group.row_count for run in self._list_index_runs()]
        if max([*run_stops, *self.appends], default=0) > self.row_count:
            return f"an index or append refers to a row beyond its {self.row_count:,} rows"
        return None

    def _find_column_error(self) -> str | None:
        types = dict(zip(self.schema.names, self.schema.types))
        grouped_columns = sorted(column for group in self.groups for column in group.columns)
        if not types or len(types) != len(self.schema):
            return "its schema is empty or has duplicate column names"
        if grouped_columns != sorted(types) or not all(group.columns for group in self.groups):
            return "its groups do not contain each column exactly once"
        if not types.keys() >= self.indexes.keys() or self.key not in (None, *self.indexes):
            return "its key or indexes do not match its columns"
        if not all(column in types and is_bytes(types[column]) for column in self.packed_columns):
            return "a packed column is not a binary column of its schema"
        if self.kind == "files" and not (
            self.key == "path" and is_text(types["path"]) and "data" in self.packed_columns
        ):
            return "it lacks the columns of a dataset of files"
        return None

    def _find_page_error(self) -> str | None:
        groups = [*self._list_aligned_groups(), *(run.group for run in self._list_index_runs())]
        side_tables = [*self.tables.values(), *self.classes.values()]
        resident_pages = [*self.blocks, *(page for pages in side_tables for page in pages)]
        resident_pages += [page for group in groups for page in group.pages if page.inline]
        object_ids = [ObjectId.parse(page.object_id) for page in resident_pages]
        if any(len(page.inline or "") % 4 for page in resident_pages):
            return "the base64 of an inline page is truncated"
        stored_bytes = sum({object_id.digest: object_id.size for object_id in object_ids}.values())
        memory_bytes = sum(object_id.uncompressed_size for object_id in object_ids)
        if memory_bytes > _PAGE_ALLOWANCE_BYTES + _MAX_EXPANSION_RATIO * stored_bytes:
            return f"its pages would expand from {stored_bytes:,} stored bytes to {memory_bytes:,} bytes of memory"
        return None


def _encode_manifest(manifest: Manifest) -> dict[str, Any]:
    """Return the JSON document of `manifest`. Its keys are part of the format."""
    document = {
        "schema": base64.b64encode(manifest.schema.serialize()).decode(),
        "kind": manifest.kind,
        "key": manifest.key,
        "rows": manifest.row_count,
        "size": manifest.size,
        "block_bytes": manifest.block_bytes,
        "packed": manifest.packed_columns,
        "blocks": _encode_pages(manifest.blocks),
        "groups": [_encode_group(group) for group in manifest.groups],
        "selection": manifest.selection and _encode_group(manifest.selection),
        "indexes": {
            column: [{"group": _encode_group(run.group), "offset": run.row_offset} for run in runs]
            for column, runs in manifest.indexes.items()
        },
        "appends": manifest.appends,
        "tables": {name: _encode_pages(pages) for name, pages in manifest.tables.items()},
        "meta": manifest.meta,
    }
    if manifest.classes:
        document["classes"] = {column: _encode_pages(pages) for column, pages in manifest.classes.items()}
    return document | describe_format([CLASSES_FEATURE] if manifest.classes else [])


def _encode_group(group: Group) -> dict[str, Any]:
    return {"columns": group.columns, "pages": _encode_pages(group.pages)}


def _encode_pages(pages: Pages) -> list[dict[str, Any]]:
    return [
        {"rows": page.row_count, "entries": page.entry_count, "object": page.object_id, "inline": page.inline}
        for page in pages
    ]


def _decode_manifest(stored: StoredManifest) -> Manifest:
    msgspec.convert(stored.meta, StoredMeta)
    return Manifest(
        schema=pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored.schema))),
        kind=stored.kind,
        key=stored.key,
        row_count=stored.row_count,
        size=stored.size,
        block_bytes=stored.block_bytes,
        packed_columns=stored.packed_columns,
        blocks=_decode_pages(stored.blocks),
        groups=tuple(map(_decode_group, stored.groups)),
        selection=_decode_group(stored.selection) if stored.selection else None,
        indexes={
            column: tuple(IndexRun(_decode_group(run.group), run.row_offset) for run in runs)
            for column, runs in stored.indexes.items()
        },
        appends=stored.appends,
        tables={name: _decode_pages(pages) for name, pages in stored.tables.items()},
        meta=stored.meta,
        classes={column: _decode_pages(pages) for column, pages in (stored.classes or {}).items()},
    )


def _decode_group(stored: StoredGroup) -> Group:
    return Group(stored.columns, _decode_pages(stored.pages))


def _decode_pages(stored: list[StoredPage]) -> Pages:
    return tuple(Page(page.row_count, page.entry_count, page.object_id, page.inline) for page in stored)
