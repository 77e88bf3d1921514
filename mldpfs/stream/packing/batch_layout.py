"""The options that shape a whole batch: their validation, and the step that applies `pad` or Pack's `layout`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa

from mldpfs.errors import InvalidArgument
from mldpfs.stream.config.options import StreamOptions
from mldpfs.stream.packing.buckets import check_bucket_column
from mldpfs.stream.packing.padding import check_pad_values, pad_columns, resolve_pad_values

BatchFunction = Callable[[dict[str, Any]], dict[str, Any]]


def check_batch_layout(options: StreamOptions, schema: pa.Schema) -> None:
    """Raise InvalidArgument unless `pad`, `bucket_by` and Pack's `layout` suit the other options and `schema`."""
    for name in "pad", "bucket_by":
        if (value := getattr(options, name)) and options.pack:
            raise InvalidArgument(f"{name}={value!r} has no effect on sequences of one length: omit it, or omit pack")
        if value and options.batch_size is None:
            raise InvalidArgument(f"{name}={value!r} applies to batches: pass a batch_size")
    if has_transformers_layout(options) and options.batch_size is None:
        raise InvalidArgument("Pack's layout='transformers' applies to batches: pass a batch_size")
    if options.pad:
        check_pad_values(options.pad, schema)
    if options.bucket_by:
        check_bucket_column(options.bucket_by, schema)


def has_transformers_layout(options: StreamOptions) -> bool:
    return options.pack is not None and options.pack.layout == "transformers"


def make_padder(options: StreamOptions, schema: pa.Schema) -> BatchFunction | None:
    """Return the function that pads a batch whose list columns are `Ragged`, or None without `pad`."""
    return partial(pad_columns, pad_values=resolve_pad_values(options.pad, schema)) if options.pad else None
