"""Opening a version, and reading its rows."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa
from typing_extensions import Unpack

from mldpfs.errors import InvalidArgument, KeyNotFound
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.table.classes.lookup import list_classes
from mldpfs.table.index.runs import IndexReader
from mldpfs.table.query.row_reads import (
    iter_batches,
    read_all_rows,
    read_row_with_key,
    read_rows_at,
    read_rows_with_values,
)
from mldpfs.table.query.view import View
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.settings import Settings
from mldpfs.versions.settings_keywords import SettingsKeywords


class Dataset:
    """One immutable version of a dataset, returned by `open`. It can be shared by threads, forked and pickled.

    `len(dataset)` is the number of rows.

    Attributes:
        ref: The pinned reference.
        schema: The Arrow schema.
        key: The name of the key column, or None.
    """

    def __init__(self, pinned: ResolvedVersion) -> None:
        self.pinned = pinned
        self.ref = pinned.ref
        self.view = View.from_table(pinned.table)
        self.schema = self.view.schema
        self.key = pinned.table.manifest.key

    def __len__(self) -> int:
        return len(self.view)

    def __repr__(self) -> str:
        return f"<Dataset {self.ref}: {len(self):,} rows of {', '.join(self.schema.names)}>"

    def select(self, columns: Sequence[str] | None = None, where: str | None = None, split: str | None = None) -> View:
        # For other modules of mldpfs: a View is not part of the public API.
        self.pinned.check_access()
        return self.view.select(columns, where, split)

    def to_reader(
        self, columns: Sequence[str] | None = None, where: str | None = None, split: str | None = None
    ) -> pa.RecordBatchReader:
        """Return the selected rows as a stream that reads one block at a time.

        Args:
            columns: The columns to read. By default, all.
            where: A SQL condition on one row, which selects the rows.
            split: A split name, which selects the rows of that split.

        Returns:
            The rows in stored order. They need not fit in memory.

        Raises:
            InvalidArgument: A column, the condition or the split name is invalid.
            NotPermitted: The version was purged, or its terms forbid the access.
        """
        view = self.select(columns, where, split)
        return pa.RecordBatchReader.from_batches(view.schema, iter_batches(view, self.pinned.check_access))

    def to_arrow(
        self, columns: Sequence[str] | None = None, where: str | None = None, split: str | None = None
    ) -> pa.Table:
        """Read the selected rows into memory.

        Args:
            columns: The columns to read. By default, all.
            where: A SQL condition on one row, which selects the rows.
            split: A split name, which selects the rows of that split.

        Returns:
            The rows in stored order.

        Raises:
            InvalidArgument: A column, the condition or the split name is invalid.
            NotPermitted: The version was purged, or its terms forbid the access.
        """
        return read_all_rows(self.select(columns, where, split), self.pinned.check_access)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_reader().__arrow_c_stream__(requested_schema)

    def take(self, indices: Sequence[int], columns: Sequence[str] | None = None) -> pa.Table:
        """Read rows by index.

        Args:
            indices: Row indices. A negative index counts from the end.
            columns: The columns to read. By default, all.

        Returns:
            The rows, in the order of `indices`.

        Raises:
            IndexError: An index is out of range.
            InvalidArgument: `indices` is not a 1-D sequence of integers.
        """
        return read_rows_at(self.select(columns), indices, self.ref)

    def get(self, key: Any, columns: Sequence[str] | None = None) -> dict[str, Any]:
        """Read the row that has a key.

        Args:
            key: A value of the key column's type.
            columns: The columns to read. By default, all.

        Returns:
            A dict of Python values by column name.

        Raises:
            KeyNotFound: No row has this key. It is a `KeyError`.
            InvalidArgument: The dataset has no key column, or `key` has another type.
        """
        row = read_row_with_key(self.select(columns), self._key_index, key)
        if row is None:
            raise KeyNotFound(f"{self.ref} has no row with the key {key!r}")
        return row

    def find(self, column: str, values: Any, columns: Sequence[str] | None = None) -> pa.Table:
        """Read the rows in which a column has one of some values. An index on the column makes this fast.

        Args:
            column: The column to search.
            values: One value, or a list or array of values.
            columns: The columns to read. By default, all.

        Returns:
            The matching rows in stored order.

        Raises:
            InvalidArgument: There is no such column, or a value has another type.
        """
        self.pinned.check_access()
        return read_rows_with_values(self.view, column, values, columns)

    def map(
        self,
        function: Callable[[Any], Any],
        into: RefLike,
        *,
        upsert: bool = False,
        message: str = "",
        single_writer: bool = False,
        columns: Sequence[str] | None = None,
        where: str | None = None,
        split: str | None = None,
        batch_size: int = 256,
        arrow: bool = False,
        fill_null: Mapping[str, Any] | None = None,
        as_python: Sequence[str] | None = None,
        num_workers: int = 0,
        resume: bool = True,
        progress: bool = False,
    ) -> Ref:
        """Call a function on batches of rows, and publish its results as an annotation.

        The log entry records the function's name and a hash of its code.

        Args:
            function: Receives a dict of columns as a `Stream` yields them, and returns a dict of columns, an Arrow
                table or a DataFrame with one row for each input row.
            into: The annotation's name, such as `pets:scores`.
            upsert: Keep the earlier results of the rows that are not selected.
            message: A note for the new version's log entry.
            single_writer: Promise that no other process writes this name, on a store without create-only writes.
            columns: The input columns. By default, all. A result becomes null when one of its inputs changes.
            where: A SQL condition on one row, which selects the rows.
            split: A split name, which selects the rows of that split.
            batch_size: The number of rows in each call except the last.
            arrow: Pass an Arrow table to `function` instead of a dict.
            fill_null: A replacement for nulls, by column name.
            as_python: Columns to pass as lists of Python values, such as chat messages as lists of dicts.
            num_workers: The number of worker processes, each with a copy of `function`. 0 means this process.
            resume: Save finished batches, so that a rerun of the same function on the same rows skips them.
            progress: Show a progress bar if stderr is a terminal.

        Returns:
            The pinned reference of the new version, or of the newest version if nothing changed.

        Raises:
            BadData: `function` did not return named columns with one row for each input row.
            InvalidArgument: `into` is not a part of this dataset, or no row is selected.
            Conflict: A concurrent writer made a conflicting change. Nothing was published.
        """
        from mldpfs.catalog.map_function import create_block_mapper
        from mldpfs.catalog.mapping.function_identity import describe_function
        from mldpfs.catalog.mapping.job import MapJob
        from mldpfs.catalog.members import apply_default_store
        from mldpfs.versions.commit.publisher import open_publisher

        mapper = create_block_mapper(
            self.select(columns, where, split), function, batch_size, arrow, fill_null, as_python
        )
        job = MapJob(self.pinned, mapper, describe_function(function), num_workers, resume, progress)
        with open_publisher(
            apply_default_store(into, self.ref), self.pinned.settings, single_writer, message
        ) as publisher:
            return job.publish_results(publisher, upsert)

    def classes(self, column: str) -> list[Any]:
        """List the classes of a column.

        Args:
            column: The column name.

        Returns:
            The class for each number that a stream's `encode` yields, or None where this version lacks that class.

        Raises:
            InvalidArgument: There is no such column, or its type has no classes.
        """
        self.pinned.check_access()
        class_values: list[Any] = list_classes(self.pinned.table, column).to_pylist()
        return class_values

    @cached_property
    def _key_index(self) -> IndexReader:
        if self.key is None:
            raise InvalidArgument(f"{self.ref} has no key: publish it with `key=COLUMN`, or use `take`")
        return IndexReader(self.pinned.table.objects, self.pinned.table.manifest.indexes[self.key])


def list_input_refs(*sources: Any) -> list[Ref]:
    """Return the references of the `sources` that are datasets. A version published from them inherits their terms."""
    return [source.ref for source in sources if isinstance(source, Dataset)]


def open(ref: RefLike, **settings: Unpack[SettingsKeywords]) -> Dataset:
    """Resolve a reference once, and open that version for reading.

    Args:
        ref: The version, such as `pets` or `pets@1.2.0`.
        **settings: See `SettingsKeywords`.

    Returns:
        A dataset that stays on the resolved version.

    Raises:
        NotFound: No version matches the reference.
        NotPermitted: The version was purged, or its terms forbid the access.
    """
    return Dataset(ResolvedVersion(ref, Settings(**settings)))
