"""Building sequences from fragments of documents: the columns of a packed batch, and their values."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mldpfs.arrow.arrays import compute_offsets, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.types import is_number, is_ragged
from mldpfs.errors import BadData, InvalidArgument, format_values
from mldpfs.runtime.pools import submit_task
from mldpfs.stream.config.pack import Pack
from mldpfs.stream.packing.documents import Documents
from mldpfs.stream.packing.ranges import copy_ranges, get_address
from mldpfs.stream.packing.transformers_layout import BATCH_ARGUMENTS, IGNORE_INDEX, INPUT_IDS, LABELS, POSITION_IDS
from mldpfs.table.query.view import View

SEGMENT_IDS, POSITIONS = "segment_ids", "positions"


class Fragments(NamedTuple):
    """Non-empty ranges of documents. The fragments of each sequence are consecutive, and the sequences ascend."""

    sequence: Indices
    start: Indices  # in the document
    length: Indices  # with the document's eos, if the fragment holds it
    row_index: Indices
    token_count: Indices  # of the whole document, as stored
    addresses: dict[str, Indices]  # by column: of the document's first value

    @property
    def stored_length(self) -> Indices:
        """The length of each fragment without eos."""
        stored_length: Indices = np.minimum(self.length, self.token_count - self.start)
        return stored_length


class BlockFragments(NamedTuple):
    """The fragments that come from one `Documents`. Each target is an offset in the flattened sequences."""

    documents: Documents
    document_indices: Indices
    starts: Indices
    lengths: Indices
    targets: Indices


def merge_fragments(blocks: Sequence[BlockFragments], sequence_length: int) -> Fragments:
    """Return the non-empty fragments of `blocks`, in the order of their targets."""
    targets = np.concatenate([block.targets for block in blocks])
    lengths = np.concatenate([block.lengths for block in blocks])
    order = np.argsort(targets, kind="stable")
    order = order[lengths[order] > 0]

    def take_documents(arrays: list[Indices]) -> Indices:
        return np.concatenate([array[block.document_indices] for array, block in zip(arrays, blocks)])[order]

    documents = [block.documents for block in blocks]
    return Fragments(
        targets[order] // sequence_length,
        np.concatenate([block.starts for block in blocks])[order],
        lengths[order],
        take_documents([each.row_indices for each in documents]),
        take_documents([each.token_counts for each in documents]),
        {name: take_documents([each.addresses[name] for each in documents]) for name in documents[0].addresses},
    )


class _Segments:
    """The fragments of some sequences, each followed by its padding: together they cover the sequences."""

    def __init__(self, fragments: Fragments, sequence_length: int) -> None:
        self.sequence_count = int(fragments.sequence[-1]) + 1
        first_fragments = fragments.sequence.searchsorted(np.arange(self.sequence_count + 1))
        self.segment_ids = np.arange(len(fragments.sequence)) - first_fragments[fragments.sequence] + 1
        self.padding = np.zeros_like(fragments.length)  # after each fragment
        self.padding[first_fragments[1:] - 1] = sequence_length - np.add.reduceat(
            fragments.length, first_fragments[:-1]
        )
        self.targets = compute_offsets(fragments.length + self.padding)[:-1]
        self.stored_lengths = fragments.stored_length
        self.eos_fragments = np.flatnonzero(self.stored_lengths < fragments.length)
        self.eos_targets = (self.targets + self.stored_lengths)[self.eos_fragments]


class SequenceBuilder:
    """Checks a `Pack` against the sources' columns, and builds the columns of its batches."""

    def __init__(self, views: Sequence[View], pack: Pack) -> None:
        self._pack, self._length = pack, int(pack.length)
        self._is_transformers = pack.layout == "transformers"
        self._token_column = pack.columns[0]
        _check_column_names(pack)
        self._dtypes = {name: self._choose_dtype(views, name) for name in pack.columns}
        self._pad_values = {name: self._choose_pad_value(name) for name in pack.columns}
        if pack.eos is not None:
            for name in self._dtypes.keys() & {self._token_column, LABELS}:
                convert_fill_value("Pack: eos", pack.eos, name, self._dtypes[name])
        if self._is_transformers:
            dtypes = self._rename_token_column(self._dtypes)
            dtypes |= {LABELS: np.dtype(np.int64), POSITION_IDS: np.dtype(np.int64)}
        else:
            dtypes = self._dtypes | dict.fromkeys((SEGMENT_IDS, POSITIONS), np.dtype(np.int32))
        self.schema = pa.schema({name: pa.list_(pa.from_numpy_dtype(dtypes[name]), self._length) for name in dtypes})
        self.sequence_bytes = self._length * sum(dtype.itemsize for dtype in dtypes.values())

    def build_sequences(self, fragments: Fragments, schema: pa.Schema) -> dict[str, NDArray[Any]]:
        """Return the sequences of `fragments`, whose columns are stored as in `schema`, as 2-D arrays."""
        segments = _Segments(fragments, self._length)
        index_columns = submit_task("chunks", self._build_index_columns, fragments.length, segments)
        columns = {field.name: self._build_column(field, fragments, segments) for field in schema}
        if self._is_transformers:
            columns = self._rename_token_column(columns)
            if LABELS not in columns:
                columns[LABELS] = columns[INPUT_IDS].copy()
                columns[LABELS][_make_padding_mask(fragments, segments)] = IGNORE_INDEX
            columns[LABELS][segments.targets] = IGNORE_INDEX  # or the document before would learn to predict it
        columns |= index_columns.result()
        return {name: values.reshape(segments.sequence_count, self._length) for name, values in columns.items()}

    def _build_index_columns(self, lengths: Indices, segments: _Segments) -> dict[str, NDArray[Any]]:
        """Return the flattened columns that follow from the fragments' `lengths` alone."""
        positions = np.arange(self._length, dtype=np.int64 if self._is_transformers else np.int32)
        if self._is_transformers:
            # The padding counts as a document: with equal positions, each of its tokens would be one.
            return {POSITION_IDS: _copy_pairs(get_address(positions), lengths, positions, segments.padding)}
        segment_ids = _interleave(segments.segment_ids, 0).astype(np.int32)
        return {
            SEGMENT_IDS: np.repeat(segment_ids, _interleave(lengths, segments.padding)),
            POSITIONS: _copy_pairs(get_address(positions), lengths, np.zeros_like(positions), segments.padding),
        }

    def _build_column(self, field: pa.Field, fragments: Fragments, segments: _Segments) -> NDArray[Any]:
        """Return the flattened sequences of one stored column, with eos and padding."""
        name, stored_dtype = field.name, _get_value_dtype(field.type)
        addresses = fragments.addresses[name] + fragments.start * stored_dtype.itemsize
        gaps = fragments.length + segments.padding - segments.stored_lengths
        stored_values = _copy_pairs(addresses, segments.stored_lengths, np.zeros(self._length, stored_dtype), gaps)
        values = _cast_values(stored_values, self._dtypes[name], name)
        if self._pad_values[name] and segments.padding.any():
            values[_make_padding_mask(fragments, segments)] = self._pad_values[name]
        if name == self._token_column and self._pack.eos is not None:
            values[segments.eos_targets] = self._pack.eos
        elif len(segments.eos_fragments):
            values[segments.eos_targets] = self._get_eos_values(name, stored_dtype, fragments, segments.eos_fragments)
        return values

    def _get_eos_values(
        self, name: str, stored_dtype: np.dtype[Any], fragments: Fragments, eos_fragments: Indices
    ) -> NDArray[Any]:
        """Return what an aligned column holds at each eos: it continues its document's last value."""
        token_counts = fragments.token_count[eos_fragments]
        has_tokens = token_counts > 0
        last_addresses = fragments.addresses[name][eos_fragments] + (token_counts - 1) * stored_dtype.itemsize
        values = np.full(len(eos_fragments), self._pad_values[name])
        values[has_tokens] = copy_ranges(last_addresses, has_tokens.astype(np.int64), stored_dtype)
        if name == LABELS:
            values[values != IGNORE_INDEX] = self._pack.eos
        return values

    def _choose_dtype(self, views: Sequence[View], name: str) -> np.dtype[Any]:
        """Return the type of the column `name` in a batch, which holds its values from all `views`."""
        data_types = [view.schema.field(name).type for view in views]
        needs_integers = name == self._token_column or (name == LABELS and self._is_transformers)
        for data_type in data_types:
            if not is_number_list(data_type) or (needs_integers and not pa.types.is_integer(data_type.value_type)):
                expected = "integers" if needs_integers else "numbers or booleans"
                raise InvalidArgument(f"Pack needs lists of {expected}, and the column {name!r} is {data_type}")
        stored_dtypes = [_get_value_dtype(data_type) for data_type in data_types]
        dtype = np.result_type(*stored_dtypes)
        if not all(stored_dtype.kind in "iu" for stored_dtype in stored_dtypes):
            return dtype
        if self._is_transformers or self._pack.dtype is not None:
            return np.dtype(np.int64 if self._pack.dtype is None else self._pack.dtype)
        if dtype.kind not in "iu":
            raise InvalidArgument(
                f"no integer type holds the column {name!r} of all sources, {format_values(map(str, data_types))}: "
                "pass dtype= to Pack"
            )
        return dtype

    def _choose_pad_value(self, name: str) -> NDArray[Any]:
        pad = self._pack.pad
        value = pad.get(name, 0) if isinstance(pad, Mapping) else pad
        if name == LABELS and self._is_transformers:
            value = IGNORE_INDEX
        return convert_fill_value("Pack: pad", value, name, self._dtypes[name])

    def _rename_token_column(self, columns: dict[str, Any]) -> dict[str, Any]:
        return {INPUT_IDS if name == self._token_column else name: value for name, value in columns.items()}


def is_number_list(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a list, of fixed or variable length, of numbers or booleans."""
    is_list = is_ragged(data_type) or pa.types.is_fixed_size_list(data_type)
    return bool(is_list and (is_number(data_type.value_type) or pa.types.is_boolean(data_type.value_type)))


def convert_fill_value(option: str, value: float, column: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return `value` as a scalar array of `dtype`. Raise InvalidArgument if an integer or boolean cannot hold it."""
    if dtype.kind != "f":
        minimum, maximum = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not (minimum <= value <= maximum and value == int(value)):
            raise InvalidArgument(f"{option}={value!r} does not fit the column {column!r}, whose type is {dtype}")
    return np.array(value, dtype)


def _get_value_dtype(list_type: pa.DataType) -> np.dtype[Any]:
    return to_numpy(pa.nulls(0, list_type.value_type)).dtype


def _check_column_names(pack: Pack) -> None:
    """Raise InvalidArgument if a column would be overwritten, or if a model would silently ignore it."""
    token_column, *other_columns = pack.columns
    if pack.layout == "transformers":
        conflicts = {INPUT_IDS, POSITION_IDS, *BATCH_ARGUMENTS}.intersection(other_columns)
        conflicts |= {LABELS}.intersection([token_column])
        if other_columns and LABELS not in other_columns:
            raise InvalidArgument(
                f"Pack: layout='transformers' takes the loss mask from a column named {LABELS!r}, so a model would "
                f"ignore {format_values(other_columns)}: add that column, or use the default layout and a transform"
            )
    else:
        conflicts = {SEGMENT_IDS, POSITIONS}.intersection(pack.columns)
    if conflicts:
        raise InvalidArgument(f"Pack adds a column named {format_values(sorted(conflicts))} itself: rename yours")


def _cast_values(values: NDArray[Any], dtype: np.dtype[Any], column: str) -> NDArray[Any]:
    """Return `values` as `dtype`. Raise BadData if one is out of its range."""
    if not np.can_cast(values.dtype, dtype):
        for value in int(values.min()), int(values.max()):
            if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
                raise BadData(f"the column {column!r} has the value {value}, which Pack's dtype={dtype} cannot hold")
    return values.astype(dtype, copy=False)


def _interleave(first: Indices | int, second: Indices | int) -> Indices:
    return np.stack(np.broadcast_arrays(first, second), axis=1).ravel()


def _copy_pairs(addresses: Indices | int, counts: Indices, filler: NDArray[Any], filler_counts: Indices) -> Any:
    """Concatenate `counts[i]` values at `addresses[i]` and the first `filler_counts[i]` of `filler`, for each i."""
    all_addresses = _interleave(addresses, np.full(len(counts), get_address(filler)))
    return copy_ranges(all_addresses, _interleave(counts, filler_counts), filler.dtype)


def _make_padding_mask(fragments: Fragments, segments: _Segments) -> NDArray[np.bool_]:
    return np.repeat(np.tile([False, True], len(fragments.length)), _interleave(fragments.length, segments.padding))
