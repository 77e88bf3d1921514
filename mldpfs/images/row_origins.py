"""What a decoder must know about a batch's source to cache what it derives from the rows."""

from collections.abc import Sequence
from typing import NamedTuple

from mldpfs.cache.disk import DiskCache
from mldpfs.table.query.view import View


class RowOrigins(NamedTuple):
    """The views from which a batch was read."""

    cache: DiskCache
    row_count: int  # of all the views that the reader has open
    size_bytes: int  # of their versions
    view_identities: Sequence[str]  # one per row; a purge evicts the cache keys that are derived from it

    @classmethod
    def from_views(cls, views: Sequence[View]) -> "RowOrigins":
        """Return the origins of an empty batch of `views`."""
        size_bytes = sum(view.table.manifest.size for view in views)
        return cls(views[0].table.objects.cache, sum(map(len, views)), size_bytes, ())
