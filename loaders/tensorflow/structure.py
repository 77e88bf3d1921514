"""Passing a batch to tf.data: as a flat tuple of NumPy arrays, from which the graph rebuilds its structure."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from mldpfs.arrow.arrays import compute_offsets
from mldpfs.arrow.json_type import is_json
from mldpfs.arrow.to_numpy import Ragged, convert_array, is_dense, make_null_error
from mldpfs.errors import InvalidArgument

# The COCO reader stores a mask in one of these fields of `segmentation`, and leaves the others null.
_COCO_MASK_FIELDS = {"polygons", "size", "counts", "compressed_counts"}


class BatchLayout(ABC):
    """The structure of a batch, or of one value in it."""

    @abstractmethod
    def get_specs(self) -> list[Any]:
        """Return the TensorSpec of each array that `flatten` returns."""

    @abstractmethod
    def flatten(self, value: Any) -> tuple[Any, ...]:
        """Return the arrays that hold `value`."""

    @abstractmethod
    def rebuild(self, tensors: Iterator[Any]) -> Any:
        """Consume this layout's `tensors`, and return the value that they hold."""

    def join(self, values: list[Any]) -> Any:
        """Concatenate `values` along their first dimension."""
        return [item for value in values for item in value]

    def get_outline(self) -> Any:
        """Return a dict keyed by the column names, or an empty tuple if the batch is not a dict."""
        return ()


@dataclass
class _DenseLayout(BatchLayout):
    """One numeric array."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]

    def get_specs(self) -> list[Any]:
        return [tf.TensorSpec(self.shape, np.int64 if self.dtype.kind in "Mm" else self.dtype)]

    def flatten(self, value: Any) -> tuple[Any, ...]:
        array = np.asarray(value)
        if array.dtype != self.dtype:  # TensorFlow would cast it silently
            raise InvalidArgument(f"a transform returned {self.dtype} for the first batch, and now {array.dtype}")
        if array.ndim != len(self.shape) or any(
            size not in (None, actual) for size, actual in zip(self.shape, array.shape)
        ):
            raise InvalidArgument(
                f"a transform returned the shape {self.shape} for the first batch, and now {array.shape}: "
                "return a list of rows, which becomes a RaggedTensor, and pad that in Dataset.map"
            )
        return (array.view(np.int64) if self.dtype.kind in "Mm" else array,)

    def rebuild(self, tensors: Iterator[Any]) -> Any:
        return next(tensors)

    def join(self, values: list[Any]) -> Any:
        return np.concatenate(values) if values else np.empty([size or 0 for size in self.shape], self.dtype)


@dataclass
class _StringLayout(BatchLayout):
    """Text, bytes or decimals, as a `tf.string` tensor."""

    column: str
    shape: tuple[None, ...]
    null_as_empty: bool = False

    def get_specs(self) -> list[Any]:
        return [tf.TensorSpec(self.shape, tf.string)]

    def flatten(self, value: Any) -> tuple[Any, ...]:
        cells = list(value) if self.shape else [value]
        if not {str, bytes}.issuperset(map(type, cells)):
            if not self.null_as_empty and any(cell is None for cell in cells):
                raise make_null_error(self.column)
            if any(isinstance(cell, np.ndarray | list | Mapping) for cell in cells):
                raise InvalidArgument(
                    f"a transform returned strings or empty lists in {self.column!r} for the first batch, and now "
                    "nested values: return NumPy arrays, which have a type even when they are empty"
                )
            cells = ["" if cell is None else cell for cell in cells]
            cells = [bytes(cell) if isinstance(cell, bytes | memoryview) else str(cell) for cell in cells]
        # As objects: NumPy's own strings lose their trailing zero bytes.
        return (np.fromiter(cells, object, len(cells)).reshape((-1,) * len(self.shape)),)

    def rebuild(self, tensors: Iterator[Any]) -> Any:
        return next(tensors)


class _JsonTextLayout(_StringLayout):
    """JSON values as their text, because TensorFlow has no type for objects whose keys vary."""

    def flatten(self, value: Any) -> tuple[Any, ...]:
        cells = value if self.shape else [value]
        texts = [None if cell is None else json.dumps(cell, ensure_ascii=False) for cell in cells]
        return super().flatten(texts if self.shape else texts[0])


@dataclass
class _RaggedLayout(BatchLayout):
    """Lists of varying length, as their offsets and their items."""

    column: str
    items: BatchLayout
    null_as_empty: bool = False

    def get_specs(self) -> list[Any]:
        return [tf.TensorSpec([None], tf.int64), *self.items.get_specs()]

    def flatten(self, value: Any) -> tuple[Any, ...]:
        if not isinstance(value, Ragged):
            if not self.null_as_empty and any(row is None for row in value):
                raise make_null_error(self.column)
            lengths = np.array([_count_items(row) for row in value], np.int64)
            value = Ragged(self.items.join([row for row in value if row is not None]), compute_offsets(lengths))
        if not self.null_as_empty and value.null_mask is not None and value.null_mask.any():
            raise make_null_error(self.column)
        return (value.offsets, *self.items.flatten(value.values))

    def rebuild(self, tensors: Iterator[Any]) -> Any:
        offsets = next(tensors)
        items = self.items.rebuild(tensors)
        return tf.nest.map_structure(
            lambda values: tf.RaggedTensor.from_row_splits(values, offsets, validate=False), items
        )


def _count_items(row: Any) -> int:
    """Return the length of a list cell. A list of structs is a dict of equally long fields."""
    while isinstance(row, Mapping):
        row = next(iter(row.values()), None)
    return 0 if row is None else len(row)


@dataclass
class _FieldsLayout(BatchLayout):
    """A dict, struct or tuple, as the arrays of each field in order."""

    fields: dict[Any, BatchLayout]
    is_tuple: bool = False
    column: str = ""  # of a struct

    def get_specs(self) -> list[Any]:
        return [spec for field in self.fields.values() for spec in field.get_specs()]

    def flatten(self, value: Any) -> tuple[Any, ...]:
        arrays: list[Any] = []
        for name, field in self.fields.items():
            if value[name] is None:
                raise make_null_error(self.column or name)
            arrays += field.flatten(value[name])
        return tuple(arrays)

    def rebuild(self, tensors: Iterator[Any]) -> Any:
        built = {name: field.rebuild(tensors) for name, field in self.fields.items()}
        return tuple(built.values()) if self.is_tuple else built

    def join(self, values: list[Any]) -> Any:
        return {name: field.join([value[name] for value in values]) for name, field in self.fields.items()}

    def get_outline(self) -> Any:
        return () if self.is_tuple else self.fields


def derive_schema_layout(schema: pa.Schema, batched: bool, fill_values: Mapping[str, Any]) -> BatchLayout:
    """Return the layout of batches, or of single rows, that have `schema`."""
    return _FieldsLayout(get_column_layouts(schema, batched, fill_values))


def get_column_layouts(
    fields: Iterable[pa.Field], batched: bool, fill_values: Mapping[str, Any]
) -> dict[str, BatchLayout]:
    """Return each field's layout. A fill value of `[]` also empties the null lists and strings inside that column."""
    emptied = {name for name, fill in fill_values.items() if isinstance(fill, list | tuple) and not fill}
    return {
        field.name: _derive_type_layout(field.type, field.name, (None,) if batched else (), field.name in emptied)
        for field in fields
    }


def _is_coco_mask(field: pa.Field) -> bool:
    is_segmentation = field.name == "segmentation" and pa.types.is_struct(field.type)
    return is_segmentation and _COCO_MASK_FIELDS.issuperset(field.type.names)


def _derive_type_layout(
    data_type: pa.DataType, column: str, batch_shape: tuple[None, ...], null_as_empty: bool
) -> BatchLayout:
    """Return the layout of values of `data_type`. `batch_shape` is `(None,)`, or `()` for a single value."""
    if is_dense(data_type):
        empty = convert_array(pa.nulls(0, data_type), column)
        return _DenseLayout(empty.dtype, (*batch_shape, *empty.shape[1:]))
    if is_json(data_type):
        return _JsonTextLayout(column, batch_shape, null_as_empty)
    data_type = getattr(data_type, "storage_type", data_type)
    if pa.types.is_struct(data_type):
        fields = {
            field.name: _derive_type_layout(field.type, column, batch_shape, null_as_empty or _is_coco_mask(field))
            for field in data_type
        }
        return _FieldsLayout(fields, column=column)
    if pa.types.is_map(data_type):
        raise InvalidArgument(f"TensorFlow has no type for the map column {column!r}: exclude it with `columns=`")
    if data_type.num_fields:
        items = _derive_type_layout(data_type.value_type, column, (None,), null_as_empty)
        return _RaggedLayout(column, items, null_as_empty) if batch_shape else items
    return _StringLayout(column, batch_shape, null_as_empty)


def get_padded_layouts(batch: Any, padded_columns: Iterable[str]) -> dict[str, BatchLayout]:
    """Return layouts whose second dimension varies, for each array of `batch` that is as wide as a padded column."""
    columns = batch if isinstance(batch, Mapping) else {}
    arrays = {name: value for name, value in columns.items() if isinstance(value, np.ndarray) and value.ndim > 1}
    widths = {arrays[name].shape[1] for name in padded_columns if name in arrays}
    return {
        name: _DenseLayout(array.dtype, (None, None, *array.shape[2:]))
        for name, array in arrays.items()
        if array.shape[1] in widths
    }


def infer_batch_layout(
    value: Any, batched: bool, column: str = "", known: Mapping[Any, BatchLayout] = {}
) -> BatchLayout:
    """Infer the layout from one batch, assuming that only its first dimension varies.

    `known` gives the layouts of some of its columns.
    """
    if isinstance(value, Mapping | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        fields = {
            name: known.get(name) or infer_batch_layout(item, batched, column or str(name)) for name, item in items
        }
        return _FieldsLayout(fields, isinstance(value, tuple))
    if isinstance(value, str | bytes | memoryview):
        return _StringLayout(column, ())
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.kind in "OUS"):
        sample = max(value, key=lambda row: len(row) if hasattr(row, "__len__") else 0, default="")
        if isinstance(sample, np.ndarray | list | Mapping):
            return _RaggedLayout(column, infer_batch_layout(sample, True, column))
        if not isinstance(sample, int | float | np.number):
            return _StringLayout(column, (None,))
    array = np.asarray(value)
    return _DenseLayout(
        array.dtype, (None, *array.shape[1:]) if array.ndim and (batched or array.ndim == 1) else array.shape
    )
