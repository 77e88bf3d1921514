"""The option `pad`: ragged columns as arrays that are as wide as a batch's longest row."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.to_numpy import Ragged, convert_array, is_dense, make_null_error
from mldpfs.arrow.types import is_ragged
from mldpfs.errors import InvalidArgument, format_values
from mldpfs.stream.packing.sequences import convert_fill_value
from mldpfs.stream.packing.transformers_layout import INPUT_IDS

ATTENTION_MASK = "attention_mask"


def resolve_pad_values(pad: Mapping[str, Any], schema: pa.Schema) -> dict[str, Any]:
    """Return the value for each column to pad: those of `pad`, and 0 for a stored attention mask."""
    return ({ATTENTION_MASK: 0} if ATTENTION_MASK in schema.names else {}) | dict(pad)


def check_pad_values(pad: Mapping[str, Any], schema: pa.Schema) -> None:
    """Raise InvalidArgument unless `pad` names ragged numeric columns of `schema`, with values that fit them."""
    for name, value in resolve_pad_values(pad, schema).items():
        if name not in schema.names:
            raise InvalidArgument(f"pad names {name!r}, but the columns are {format_values(schema.names, 20)}")
        data_type = schema.field(name).type
        is_array_list = is_ragged(data_type) and is_dense(data_type.value_type)
        dtype = convert_array(pa.nulls(0, data_type.value_type), name).dtype if is_array_list else None
        if dtype is None or dtype.kind not in "biuf":
            raise InvalidArgument(f"pad needs variable-length lists of numbers, and the column {name!r} is {data_type}")
        if not isinstance(value, Real):
            raise InvalidArgument(f"pad must give a number for the column {name!r}, got {value!r}")
        convert_fill_value("pad", value, name, dtype)  # type: ignore[arg-type]


def pad_columns(batch: dict[str, Any], pad_values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `batch` with each `Ragged` of `pad_values` padded on the right, and with an attention mask.

    The mask describes `input_ids` if that is padded, and otherwise the first column of `pad_values`.
    """
    padded, masks = dict(batch), {}
    for name, pad_value in pad_values.items():
        rows: Ragged = batch[name]
        if rows.null_mask is not None and rows.null_mask.any():
            raise make_null_error(name)
        lengths = np.diff(rows.offsets)
        masks[name] = mask = np.arange(lengths.max()) < lengths[:, None]
        padded[name] = np.full((*mask.shape, *rows.values.shape[1:]), pad_value, rows.values.dtype)
        padded[name][mask] = rows.values
    if ATTENTION_MASK not in padded:
        padded[ATTENTION_MASK] = masks[INPUT_IDS if INPUT_IDS in masks else next(iter(masks))].astype(np.int64)
    return padded
