"""The JSON schema of a stored manifest. The `name` of each field is part of the format and must never change."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from mldpfs.spec.json_validation import Count, PositiveCount

_Base64 = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9+/]+={0,2}\Z")]


class StoredPage(Struct, forbid_unknown_fields=True):
    """The stored form of a `Page`."""

    row_count: PositiveCount = field(name="rows")
    entry_count: PositiveCount = field(name="entries")
    object_id: str = field(name="object")
    inline: _Base64 | None = field(name="inline", default=None)


class StoredGroup(Struct):
    """The stored form of a `Group`."""

    columns: tuple[str, ...] = field(name="columns")
    pages: list[StoredPage] = field(name="pages")


class StoredIndexRun(Struct):
    """The stored form of an `IndexRun`."""

    group: StoredGroup = field(name="group")
    row_offset: Count = field(name="offset")


class StoredMeta(Struct):
    """The keys of `meta` that every reader interprets. Other keys may have any value."""

    description: str | None = field(name="description", default=None)
    tags: list[str] | None = field(name="tags", default=None)


class StoredManifest(Struct, forbid_unknown_fields=True):
    """The stored form of a `Manifest`."""

    format: int = field(name="format")
    schema: str = field(name="schema")
    kind: Literal["table", "files"] = field(name="kind")
    row_count: Count = field(name="rows")
    size: Count = field(name="size")
    block_bytes: PositiveCount = field(name="block_bytes")
    packed_columns: tuple[str, ...] = field(name="packed")
    blocks: list[StoredPage] = field(name="blocks")
    groups: list[StoredGroup] = field(name="groups")
    selection: StoredGroup | None = field(name="selection")
    indexes: dict[str, list[StoredIndexRun]] = field(name="indexes")
    appends: tuple[Count, ...] = field(name="appends")
    tables: dict[str, list[StoredPage]] = field(name="tables")
    meta: dict[str, Any] = field(name="meta")
    key: str | None = field(name="key", default=None)
    classes: dict[str, list[StoredPage]] | None = field(name="classes", default=None)
    features: Any = field(name="features", default=None)  # validated by `check_format`
