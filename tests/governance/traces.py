"""Helpers that search a store and local directories for bytes."""

import base64
import json
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from mldpfs.store.factory import open_store

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def decompress_recursively(data):
    """Return `data` decompressed, followed by the decompressed pages that are inline in it, if it is a manifest."""
    if data.startswith(ZSTD_MAGIC):
        data = pa.CompressedInputStream(pa.BufferReader(data), "zstd").read()
    inline_pages = []
    if data.startswith(b"{"):
        with suppress(ValueError):
            json.loads(
                data[: data.rindex(b"}") + 1],
                object_hook=lambda json_object: inline_pages.append(json_object.get("inline")),
            )
    return data + b"".join(decompress_recursively(base64.b64decode(page)) for page in inline_pages if page)


def iter_stored_files(store=None, directory=""):
    store = store or open_store()
    for entry in store.list_directory(directory):
        path = f"{directory}/{entry.name}".lstrip("/")
        if entry.is_directory:
            yield from iter_stored_files(store, path)
        else:
            yield path, store.read(path, 0, entry.size).tobytes()


def find_files_containing(needle, *directories):
    """Return the paths in the store and in `directories` whose decompressed contents include `needle`."""
    local_files = (
        (str(path), path.read_bytes())
        for directory in directories
        for path in Path(directory).rglob("*")
        if path.is_file()
    )
    return [path for path, data in [*iter_stored_files(), *local_files] if needle in decompress_recursively(data)]
