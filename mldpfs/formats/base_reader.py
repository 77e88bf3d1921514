"""The base classes of all format readers.

A column's type is known only after the last row of the last file. A reader therefore records *observations* while it
parses, such as "this column contains a fraction". It builds the schema from all of them, and then casts the parsed
tables to that schema.
"""

import logging
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.cast import cast_lossless
from mldpfs.arrow.float_cast import cast_without_overflow
from mldpfs.arrow.types import widen_dictionary_indices
from mldpfs.errors import BadData, InvalidArgument, format_values
from mldpfs.formats.class_labels import ClassLabelNames
from mldpfs.formats.input_file import InputFile
from mldpfs.formats.options import ReadOptions
from mldpfs.formats.shard_types import (
    is_all_missing,
    is_float,
    merge_fields,
    needs_missing_floats,
)
from mldpfs.table.write.layout import MAX_COLUMNS

log = logging.getLogger("mldpfs")

CHUNK_BYTES = 4 << 20
MAX_EXACT_FLOAT_INTEGER = 2**53
_SCHEMAS = None  # the key in `type_observations` of the files' schemas


class FormatReader(ABC):
    """Reads any number of files of one format. It can be pickled, and its observations merged with another's."""

    has_partition_columns = True  # whether writers of this format put columns in directory names

    def __init__(self, options: ReadOptions, existing_schema: pa.Schema | None) -> None:
        self.options = options
        existing_types = {field.name: field.type for field in existing_schema or ()}
        self.target_types: dict[str, pa.DataType] = {**existing_types, **options.types}
        # {column: {observation: location of its first occurrence}}, in input order
        self.type_observations: dict[Any, dict[Any, Any]] = {}
        self.metadata: dict[Any, Any] = {}
        self.path_columns: set[str] = set()  # `options.types` may name these, although no file contains them
        self.needs_reparse = False  # a type changed, so that tables parsed earlier cannot be cast to it

    @abstractmethod
    def parse_file(self, source: InputFile) -> Iterator[pa.Table]:
        """Yield the rows with the types inferred so far, and record new observations."""

    @abstractmethod
    def infer_fields(self) -> list[pa.Field]:
        """Return the fields that the observations imply."""

    def find_line_number(self, source: InputFile, row_index: int) -> int | None:
        """Return the line on which a row starts, or None for a format without lines. It reads `source` again."""
        return None

    def record_observation(self, column: Any, observation: Any, location: Any = None) -> None:
        self.type_observations.setdefault(column, {}).setdefault(observation, location)

    def merge_observations(self, other: "FormatReader") -> None:
        """Add the observations of `other`, which parsed later files."""
        self.metadata = self.metadata or other.metadata
        for column, observations in other.type_observations.items():
            for observation, location in observations.items():
                self.record_observation(column, observation, location)

    def build_schema(self) -> pa.Schema:
        """Return the inferred schema, with `target_types` applied."""
        fields = [field.with_type(self.target_types.get(field.name, field.type)) for field in self.infer_fields()]
        if not fields:
            raise BadData("the sources contain no rows, so their columns are unknown")
        names = [field.name for field in fields]
        if unknown_names := self.options.types.keys() - names - self.path_columns:
            raise InvalidArgument(
                f"`types=` names {format_values(unknown_names)}, but the columns are {format_values(names)}"
            )
        return pa.schema(fields, self.metadata or None)

    def cast_table(self, table: pa.Table, schema: pa.Schema, source: InputFile, first_row_index: int) -> pa.Table:
        """Cast a parsed table to `schema`. It starts at row `first_row_index` of `source`."""
        if table.schema == schema:
            return table
        columns, parsed_names = [], set(table.column_names)
        for field in schema:
            if field.name not in parsed_names:
                columns.append(pa.nulls(len(table), field.type))
                continue
            column = table[field.name]
            try:
                columns.append(self.convert_column(column, field))
            except (pa.ArrowException, BadData):
                raise self._make_conversion_error(column, field, source, first_row_index) from None
        return pa.Table.from_arrays(columns, schema=schema)

    def convert_column(self, column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
        """Cast `column` to the type of `field`. No value changes, unless `options.types` names the column."""
        if column.type == field.type:
            return column
        if field.name in self.options.types:
            return cast_without_overflow(column, field.type)
        if field.nullable and needs_missing_floats([field.type]) and is_all_missing(column):
            return pa.chunked_array([pa.nulls(len(column), field.type)])
        return cast_lossless(pa.table([column], [field.name]), pa.schema([field]))[0]

    def _make_conversion_error(
        self, column: pa.ChunkedArray, field: pa.Field, source: InputFile, first_row_index: int
    ) -> BadData:
        """Return an error that names the first value of `column` that cannot be converted."""

        def has_invalid_value(last_index: int) -> bool:
            try:
                self.convert_column(column[: last_index + 1], field)
            except (pa.ArrowException, BadData):
                return True
            return False

        index = bisect_left(range(len(column)), True, key=has_invalid_value)
        location = f"row {first_row_index + index + 1:,}"
        if line_number := self.find_line_number(source, first_row_index + index):
            location = f"line {line_number:,}, {location}"
        return source.make_parse_error(
            location,
            f"the column {field.name!r} has the type {field.type}, which cannot hold {column[index].as_py()!r:.60} "
            f"({column.type}) unchanged: fix the value, or choose another type with `types=`",
        )


class SelfDescribingReader(FormatReader):
    """A reader for files that store their schema, so that their rows are parsed only once."""

    def __init__(self, options: ReadOptions, existing_schema: pa.Schema | None) -> None:
        super().__init__(options, existing_schema)
        self._class_labels = ClassLabelNames()
        if existing_schema:
            self._class_labels.check_schema(existing_schema, "the dataset")

    @abstractmethod
    def read_schema(self, source: InputFile) -> pa.Schema:
        """Return the schema that `source` stores. Several threads may call this at once."""

    def record_schema(self, source: InputFile, schema: pa.Schema) -> None:
        """Validate the schema of `source`, and record it as an observation."""
        check_column_names(source, "schema", schema.names)
        self._class_labels.check_schema(schema, str(source))
        self.metadata = self.metadata or schema.metadata or {}
        self.record_observation(_SCHEMAS, schema.remove_metadata(), str(source))

    def infer_fields(self) -> list[pa.Field]:
        paths_by_schema = self.type_observations[_SCHEMAS]
        shard_fields: dict[str, list[tuple[pa.Field, str]]] = {}
        for schema, path in paths_by_schema.items():
            for field in schema:
                requested_field = field.with_type(self.options.types.get(field.name, field.type))
                shard_fields.setdefault(field.name, []).append((requested_field, path))
        missing_names = [name for name, fields in shard_fields.items() if len(fields) < len(paths_by_schema)]
        merged_fields = [widen_dictionary_indices(_merge_shard_fields(fields)) for fields in shard_fields.values()]
        warn_missing_columns(missing_names)
        return [field.with_nullable(True) if field.name in missing_names else field for field in merged_fields]


def _merge_shard_fields(shard_fields: list[tuple[pa.Field, str]]) -> pa.Field:
    """Return one column's field, from its field in each file and that file's path."""
    if needs_missing_floats([field.type for field, _ in shard_fields]):  # `convert_column` rejects a non-NaN float
        shard_fields = [
            (pa.field(field.name, pa.null()) if is_float(field.type) else field, path) for field, path in shard_fields
        ]
    merged_field = shard_fields[0][0]
    for field, path in shard_fields[1:]:
        try:
            merged_field = merge_fields(merged_field, field)
        except pa.ArrowException as error:
            raise BadData(
                f"{path} does not fit the sources before it: the column {field.name!r} has the type {field.type} "
                f"there, and {merged_field.type} before: choose one type with `types=`"
            ) from error
    return merged_field


def compute_chunk_scale(column_count: int) -> int:
    """Return the multiple of CHUNK_BYTES to read at once. Wide tables get more, to amortize per-column calls."""
    return min(column_count // 100 + 1, 4)


def compute_max_magnitude(numbers: pa.Array) -> float:
    """Return the largest absolute value of `numbers`, or 0 if all are null."""
    bounds: dict[str, float | None] = pc.min_max(numbers).as_py()
    return max(abs(bound or 0) for bound in bounds.values())


def check_column_names(source: InputFile, location: str, names: Sequence[str]) -> None:
    """Raise BadData if `names` exceeds the column limit or has duplicates."""
    if len(names) > MAX_COLUMNS:
        raise source.make_parse_error(location, f"a dataset has at most {MAX_COLUMNS:,} columns, not {len(names):,}")
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise source.make_parse_error(
            location, f"more than one column is named {format_values(duplicates)}: rename them"
        )


def warn_missing_columns(names: Sequence[str]) -> None:
    """Log a warning that some files lack the columns `names`, if there are any."""
    if names:
        log.warning(
            "not every source has the columns %s: they are null in the rows of the others", format_values(names)
        )


def is_written_as_text(data_type: pa.DataType) -> bool:
    """Return whether CSV and JSON represent `data_type` only as text."""
    return bool(pa.types.is_temporal(data_type) or pa.types.is_decimal(data_type))
