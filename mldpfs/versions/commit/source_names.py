"""Keeping keys out of recorded source names: a log entry's `sources` and the side table `imported`.

A log is never rewritten, so its names are masked before they are written. `erase` hashes the names in `imported`.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import combinations
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from blake3 import blake3

from mldpfs.spec.manifest import Manifest
from mldpfs.store.uploader import Uploader
from mldpfs.table.index.key_lookup import encode_keys_as_text
from mldpfs.table.storage.pages import write_pages
from mldpfs.table.storage.table import Table
from mldpfs.versions.commit.erased_keys import ErasedKeys, hash_keys

_HASH_PREFIX = "blake3:"
_WORD = re.compile(r"[^\W\d_]+|\d+")
_MIN_EMBEDDED_KEY_LENGTH = 3  # a shorter key counts only as a whole name, such as `7.csv` or `id=7`


def find_key_candidates(name: str) -> set[str]:
    """Return the substrings of a path or URL that may be a key: those that start and end at word boundaries."""
    candidates: set[str] = set()
    for spelling in {name, unquote(name)}:
        *directories, file_name = spelling.split("/")
        candidates.update(*map(_find_component_candidates, [*directories, file_name]))
        for index in range(len(directories)):  # a key may be a path itself, with or without the suffix
            path = "/".join([*directories[index:], file_name])
            candidates.update([path, path.rpartition(".")[0] or path])
    return candidates


@lru_cache(maxsize=256)
def _find_component_candidates(component: str) -> frozenset[str]:
    """Return the possible keys in one path component."""
    bounds = sorted({0, len(component), *(bound for word in _WORD.finditer(component) for bound in word.span())})
    embedded = (component[start:stop] for start, stop in combinations(bounds, 2))
    stem = component.rpartition("=")[2].partition(".")[0]
    candidates = {stem, *(text for text in embedded if len(text) >= _MIN_EMBEDDED_KEY_LENGTH)}
    return frozenset(candidates - {""})


def mask_keys(name: str, keys: Collection[str]) -> str:
    """Return `name` with `*` in place of each of `keys` that it holds."""
    matched_keys = sorted((text for text in find_key_candidates(name) if text in keys), key=len, reverse=True)
    if not matched_keys:
        return name
    alternatives = (
        re.escape(key) if len(key) >= _MIN_EMBEDDED_KEY_LENGTH else rf"(?<![^/=]){re.escape(key)}(?![^/.])"
        for key in matched_keys
    )
    pattern = "|".join(alternatives)
    return re.sub(pattern, "*", unquote(re.sub(pattern, "*", name)))


class LoggedSources:
    """The `sources` of a log entry. `names` is updated in place as the keys of the new rows are observed."""

    def __init__(self, names: Sequence[str], file_count: int, erased: ErasedKeys | None = None) -> None:
        self._original_names = list(names)
        self._file_count = file_count
        candidates = sorted(set().union(*map(find_key_candidates, names)))
        self._candidates = pa.array(candidates, pa.large_binary())
        self._found_keys: set[str] = set()
        self._distinct_keys: set[bytes] = set()  # up to one more than `file_count`
        self._erased_keys: set[str] = set()
        if erased:
            hashes = hash_keys(erased.dataset, self._candidates)
            self._erased_keys = {text for text, key_hash in zip(candidates, hashes) if key_hash in erased.hashes}
        self.names: list[str] = []
        self._update_names()

    def observe_keys(self, keys: "pa.Array | pa.ChunkedArray") -> None:
        """Update `names` for the keys of a batch of new rows."""
        texts = encode_keys_as_text(keys).drop_null()
        matched_keys = texts.filter(pc.is_in(texts, value_set=self._candidates)).unique()
        self._found_keys.update(key.decode() for key in matched_keys.to_pylist())
        is_undecided = len(self._distinct_keys) <= self._file_count
        if is_undecided:
            self._distinct_keys.update(texts.unique()[: self._file_count + 1].to_pylist())
        if len(matched_keys) or is_undecided:
            self._update_names()

    def observe_tables(self, tables: Iterable[pa.Table], key: str) -> Iterator[pa.Table]:
        """Yield `tables` unchanged, observing the column `key` of each."""
        for table in tables:
            self.observe_keys(table[key])
            yield table

    def _update_names(self) -> None:
        # In `trips-2024.csv`, a file of many rows, the number is not the key 2024.
        has_file_per_key = len(self._distinct_keys) <= self._file_count
        keys = {key for key in self._found_keys if has_file_per_key or not key.isdigit()} | self._erased_keys
        self.names[:] = dict.fromkeys(mask_keys(name, keys) for name in self._original_names)


def hash_url(url: str) -> str:
    """Return the form of `url` that `imported` holds once a dataset has erased keys."""
    return url if url.startswith(_HASH_PREFIX) else _HASH_PREFIX + blake3(url.encode()).hexdigest(16)


def hash_imported_urls(uploader: Uploader, table: Table) -> Manifest:
    """Return the table's manifest with every URL in `imported` hashed."""
    if (entries := table.read_side_table("imported")) is None:
        return table.manifest
    urls = pa.array(map(hash_url, entries["url"].to_pylist()), pa.string())
    entries = entries.set_column(entries.column_names.index("url"), "url", urls)
    return replace(table.manifest, tables={**table.manifest.tables, "imported": write_pages(uploader, entries)})


class KeySearch:
    """Finds given keys in source names. Versions share most names, so each is searched once."""

    def __init__(self, keys: Iterable[bytes]) -> None:
        self.keys = {key.decode(errors="replace") for key in keys}
        self._results: dict[str, bool] = {}

    def matches_any(self, names: Iterable[str]) -> bool:
        """Return whether any of `names` that is not hashed contains one of the keys."""
        for name in names:
            if name not in self._results:
                is_hashed = name.startswith(_HASH_PREFIX)
                self._results[name] = not (is_hashed or self.keys.isdisjoint(find_key_candidates(name)))
            if self._results[name]:
                return True
        return False

    def matches_imported(self, table: Table) -> bool:
        """Return whether a URL in the side table `imported` contains one of the keys."""
        entries = table.read_side_table("imported")
        return entries is not None and self.matches_any(entries["url"].to_pylist())
