"""Lookups of single keys in the newest version of a name, for a draft's `get` and `put`."""

from functools import cached_property
from typing import Any

import pyarrow as pa

from mldpfs.arrow.types import get_decoded_type
from mldpfs.spec.refs import Ref
from mldpfs.table.index.key_lookup import ABSENT, get_key_column, lookup_row_indices
from mldpfs.table.index.runs import IndexReader
from mldpfs.table.query.view import View
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.settings import Settings

_MAX_BISECTED_KEYS = (
    2000  # up to this count, one binary search per key is faster than a vectorized search of every segment
)


class KeyLookup:
    """The newest version of a name, with the index of its key column."""

    def __init__(self, ref: Ref, settings: Settings) -> None:
        self.resolved_version = ResolvedVersion(ref, settings)
        table = self.resolved_version.table
        self.key = get_key_column(table)
        self.key_type = get_decoded_type(table.manifest.schema.field(self.key).type)
        self.view = View.from_table(table)
        self._history = self.resolved_version.history

    def __getstate__(self) -> dict[str, Any]:
        """Omit the index reader, whose segment cache cannot be pickled. It is rebuilt on demand."""
        return {name: value for name, value in vars(self).items() if not isinstance(value, IndexReader)}

    def is_newest(self) -> bool:
        """Return whether the log, which is reread every minute, has no newer version and no new erasure.

        Raises NotPermitted if the version may no longer be read.
        """
        self.resolved_version.check_access()
        history = self.resolved_version.history
        if history is not self._history:
            newest = history.get_newest()
            if newest is None or newest.version != self.resolved_version.record.version:
                return False
            if history.erasures != self._history.erasures:
                return False
            self._history = history
        return True

    def lookup_row_index(self, key: Any) -> int:
        """Return the row index of `key`, or `ABSENT`."""
        row_index = self._index.find_row_index(key)
        return ABSENT if row_index is None else row_index

    def find_missing_keys(self, keys: pa.ChunkedArray) -> list[Any]:
        """Return the keys that are not in the version."""
        if len(keys) > _MAX_BISECTED_KEYS:
            missing_keys: list[Any] = keys.filter(
                lookup_row_indices(self.resolved_version.table, keys) == ABSENT
            ).to_pylist()
            return missing_keys
        return [key for key in keys.to_pylist() if self._index.find_row_index(key) is None]

    @cached_property
    def _index(self) -> IndexReader:
        return IndexReader(self.resolved_version.table.objects, self.resolved_version.table.manifest.indexes[self.key])
