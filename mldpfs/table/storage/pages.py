"""Storing the long lists of a manifest as pages."""

import base64

import pyarrow as pa

from mldpfs.arrow.arrays import as_bytes, to_numpy
from mldpfs.arrow.ipc import deserialize_table, serialize_table
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import Corrupt
from mldpfs.runtime.pools import map_all
from mldpfs.spec.manifest import Page, Pages
from mldpfs.spec.objects import ObjectId, decode_object, encode_object
from mldpfs.store.uploader import METADATA_RATIO, Uploader

SEGMENTS_PER_PAGE = 1024
ENTRIES_PER_PAGE = 65536
_MAX_INLINE_BYTES = 64 << 10  # a last page this small is stored in the manifest, which saves a request


def write_pages(uploader: Uploader, entries: pa.Table, per_page: int = ENTRIES_PER_PAGE) -> Pages:
    """Store `entries` in pages of `per_page`. An entry covers the row count in its `rows` column, or else one row."""

    def write(start: int) -> Page:
        page_entries = entries.slice(start, per_page)
        row_count = (
            int(to_numpy(page_entries["rows"]).sum()) if "rows" in page_entries.column_names else len(page_entries)
        )
        serialized = serialize_table(page_entries)
        if start + per_page >= len(entries):
            object_id, stored = encode_object(serialized, METADATA_RATIO)
            if len(stored) <= _MAX_INLINE_BYTES:
                return Page(row_count, len(page_entries), str(object_id), base64.b64encode(stored.data).decode())
        return Page(row_count, len(page_entries), str(uploader.put(serialized, METADATA_RATIO)))

    return tuple(map_all("requests", write, range(0, len(entries), per_page)))


def read_page(objects: ObjectReader, page: Page) -> pa.Table:
    """Return the entries of one page."""
    object_id = ObjectId.parse(page.object_id)
    serialized = (
        decode_object(object_id, as_bytes(base64.b64decode(page.inline))) if page.inline else objects.read(object_id)
    )
    entries = deserialize_table(serialized.copy())  # a page is long-lived, and must not pin a cache entry
    if len(entries) != page.entry_count:
        raise Corrupt(f"the page {object_id.name} does not match its manifest")
    return entries


def read_pages(objects: ObjectReader, pages: Pages) -> pa.Table | None:
    """Return the entries of all `pages`, or None if there are no pages."""
    return pa.concat_tables(map_all("objects", lambda page: read_page(objects, page), pages)) if pages else None


def join_pages(
    objects: ObjectReader, uploader: Uploader, first: Pages, second: Pages, per_page: int = ENTRIES_PER_PAGE
) -> Pages:
    """Concatenate two lists of pages. Of `first`, only the last page is rewritten."""
    tail = read_pages(objects, first[-1:] + second) if first and second else None
    return first + second if tail is None else first[:-1] + write_pages(uploader, tail, per_page)
