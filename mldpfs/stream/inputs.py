"""What a stream reads: its pinned versions, as sources with the same columns."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.to_numpy import convert_array
from mldpfs.arrow.types import strip_dictionaries
from mldpfs.errors import InvalidArgument, format_values
from mldpfs.runtime.pools import map_all
from mldpfs.stream.checkpoint import Renumbering, open_generation
from mldpfs.stream.config.mix import Mix, NamedSource, get_weights_by_step
from mldpfs.stream.config.options import Encode, StreamOptions
from mldpfs.stream.config.pack import Pack
from mldpfs.stream.config.phases import normalize_weights
from mldpfs.stream.config.records import Generation
from mldpfs.stream.encoding import ClassEncoding, is_one_dataset, parse_encode
from mldpfs.stream.loading.blocks import BatchColumns
from mldpfs.stream.loading.row_source import StreamSource
from mldpfs.stream.order.defaults import find_source_clustering
from mldpfs.stream.packing.batch_layout import check_batch_layout
from mldpfs.stream.packing.best_fit import BestFitSource
from mldpfs.stream.packing.concatenation import ConcatenatedSource
from mldpfs.stream.packing.sequences import SequenceBuilder
from mldpfs.stream.sampling.source import check_sampling_options, make_row_source
from mldpfs.table.query.view import View
from mldpfs.versions.access.resolved_version import ResolvedVersion

ENDLESS_ROW_COUNT = 1 << 62


class StreamInputs:
    """The versions, sources and batch columns of a stream. Immutable: a change makes a new instance."""

    def __init__(
        self,
        named_sources: Sequence[NamedSource],
        versions: Sequence[ResolvedVersion],
        mix: Mix | None,
        options: StreamOptions,
    ) -> None:
        check_sampling_options(options)
        self.named_sources, self.versions, self.options = list(named_sources), list(versions), options
        self.weights = compute_peak_weights(mix, named_sources) if mix else None
        names = options.pack.columns if options.pack else options.columns
        if names is None:
            first_columns = versions[0].table.manifest.schema.names
            names = [name for name in first_columns if all(name in each.table.reader_by_column for each in versions)]
            if not names:
                raise InvalidArgument("the sources of this Mix have no column in common")
        self.views = map_all(
            "sources", lambda pair: select_source_rows(*pair, options).select(names), zip(named_sources, versions)
        )
        self.encodings: dict[str, ClassEncoding] = {}
        if options.pack:
            self._builder = SequenceBuilder(self.views, options.pack)
            self.loaded_columns = BatchColumns(self._builder.schema)
        else:
            self.loaded_columns, self.encodings = _plan_columns(
                self.views, options.fill_null or {}, options.encode, is_one_dataset(versions)
            )
        if options.as_python:
            self.loaded_columns = self.loaded_columns.with_python_columns(options.as_python)
        check_batch_layout(options, self.loaded_columns.schema)
        if options.source_column in self.loaded_columns.schema.names:
            raise InvalidArgument(f"source_column={options.source_column!r} is a column already: choose another name")
        self.sources = map_all("sources", self.make_source, self.views)
        for named, version, source in zip(named_sources, versions, self.sources):
            if not source.row_count and (mix or not options.drop_last):
                condition = " and ".join(filter(None, [options.where, named.where]))
                raise InvalidArgument(f"{version.ref} has no rows{condition and ' where '}{condition} to stream")
        if mix and mix.endless:
            self.row_count = ENDLESS_ROW_COUNT
        elif mix and mix.rows:
            self.row_count = int(mix.rows)
        else:
            self.row_count = int(sum(source.row_count for source in self.sources))

    @property
    def columns(self) -> BatchColumns:
        """The columns of a batch: those that are loaded, and `source_column`."""
        columns, name = self.loaded_columns, self.options.source_column
        return replace(columns, schema=columns.schema.append(pa.field(name, pa.string()))) if name else columns

    @property
    def pack_length(self) -> int | None:
        return int(self.options.pack.length) if self.options.pack else None

    @property
    def has_source_counts(self) -> bool:
        """Whether the stream counts by source. Otherwise its one source has all its rows, and no tokens."""
        return bool(self.weights or self.options.pack)

    @cached_property
    def clustered_column(self) -> str | None:
        """A column by which one of the main sources is clustered, or None."""
        return find_source_clustering(self.views, self.weights)

    def make_source(self, view: View, pack_length: int | None = None) -> StreamSource:
        """Return the source of the rows of `view`, or of its sequences of `pack_length` if that is given."""
        options = self.options
        if not options.pack:
            return make_row_source(view, self.loaded_columns, options)
        pack, builder = self.get_packing(pack_length)
        if pack.strategy == "best_fit":
            return BestFitSource(view, pack, builder)
        return ConcatenatedSource(view, pack, builder, options.drop_last)

    def get_packing(self, pack_length: int | None) -> tuple[Pack, SequenceBuilder]:
        """Return the stream's `Pack`, with `pack_length` if that is given, and the builder of its sequences."""
        pack = self.options.pack
        assert pack, "only a packed stream has a builder"
        if pack_length is None or pack_length == pack.length:
            return pack, self._builder
        pack = replace(pack, length=pack_length)
        return pack, SequenceBuilder(self.views, pack)

    def open_earlier_view(self, index: int, generation: Generation) -> View:
        """Return the rows that the source at `index` selects in the version of `generation`."""
        version = open_generation(generation, self.versions[index])
        return select_source_rows(self.named_sources[index], version, self.options)

    def describe_classes(self) -> dict[str, Renumbering]:
        """Return the class numbers that a state must record, by column: none, if format 1 implies them."""
        renumberings = {column: encoding.describe() for column, encoding in self.encodings.items()}
        return {column: renumbering for column, renumbering in renumberings.items() if renumbering is not None}

    def restore_classes(self, saved: Mapping[str, Renumbering]) -> "StreamInputs":
        """Return these inputs with the class numbers that were `saved` on them or on their predecessors."""
        if saved == self.describe_classes():
            return self
        restored = copy.copy(self)
        restored.encodings = {column: copy.copy(encoding) for column, encoding in self.encodings.items()}
        for column, encoding in restored.encodings.items():
            encoding.restore(saved.get(column), self.views)
        classes = {column: encoding.classes for column, encoding in restored.encodings.items()}
        if classes != self.loaded_columns.classes:
            restored.loaded_columns = replace(self.loaded_columns, classes=classes)
            restored.sources = list(map(restored.make_source, self.views))
        return restored if classes else self

    def compute_weighted_mean(self, values: Sequence[float]) -> float:
        """Return the mean of one value for each source, weighted as in the mixture."""
        return float(np.average(values, weights=self.weights))

    def check_access(self) -> None:
        """Raise if a version may no longer be read."""
        for version in self.versions:
            version.check_access()


def select_source_rows(source: NamedSource, version: ResolvedVersion, options: StreamOptions) -> View:
    """Return the rows of `version` that both `source` and the stream's `options` select."""
    view = View.from_table(version.table).select(where=options.where, split=source.split or options.split)
    return view.select(where=source.where)


def compute_peak_weights(mix: Mix, sources: Sequence[NamedSource]) -> list[float]:
    """Return weights with a sum of 1, in proportion to the highest fraction that each of `sources` ever has."""
    by_step = [
        normalize_weights([weights.get(source.name, 0.0) for source in sources])
        for weights in get_weights_by_step(mix).values()
    ]
    return normalize_weights(np.max(by_step, axis=0).tolist())


def plan_view_columns(views: Sequence[View], fill_values: Any, encode: Encode) -> BatchColumns:
    """Return the columns of a batch of `views`, which belong to one dataset."""
    return _plan_columns(views, fill_values, encode, same_dataset=True)[0]


def _plan_columns(
    views: Sequence[View], fill_values: Any, encode: Encode, same_dataset: bool
) -> tuple[BatchColumns, dict[str, ClassEncoding]]:
    """Return the columns of a batch, and the encoding of each that holds class numbers."""
    encode = parse_encode(encode)
    schema = views[0].schema
    for option, names in {"fill_null": fill_values, "encode": encode}.items():
        if unknown := [name for name in names if name not in views[0].columns]:
            raise InvalidArgument(
                f"{option} names {format_values(unknown)}, but the columns are {format_values(schema.names, 20)}"
            )
    for view in views[1:]:
        for index, (first_field, other_field) in enumerate(zip(schema, view.schema)):
            if _describe_batch_type(first_field.type) != _describe_batch_type(other_field.type):
                raise InvalidArgument(
                    f"the column {first_field.name!r} is {first_field.type} in one source and {other_field.type} "
                    "in another: publish them with one type, or exclude it with `columns=`"
                )
            if first_field.type != other_field.type:  # one source's values need not fit another's index type
                schema = schema.set(index, first_field.with_type(strip_dictionaries(first_field.type)))
    encodings = {name: ClassEncoding(views, name, listed, same_dataset) for name, listed in encode.items()}
    classes = {name: encoding.classes for name, encoding in encodings.items()}
    schema = pa.schema(field.with_type(pa.int64()) if field.name in classes else field for field in schema)
    packed = frozenset(name for view in views for name in view.table.manifest.packed_columns if name in view.columns)
    for name, fill in fill_values.items():
        if fill is None:
            raise InvalidArgument(f"fill_null needs a value for the column {name!r}, not None")
        try:
            convert_array(pa.nulls(1, schema.field(name).type), name, fill)
        except pa.ArrowException as error:
            raise InvalidArgument(f"fill_null gives {fill!r} for the column {name!r}: {error}") from error
    return BatchColumns(schema, packed, dict(fill_values), classes), encodings


def _describe_batch_type(data_type: pa.DataType) -> str:
    """Return text that is equal for Arrow types that give the same values in a batch."""
    text = str(strip_dictionaries(data_type))
    return re.sub(r"large_| not null|(?<=list<)\w+: ", "", text)
