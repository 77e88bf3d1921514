"""Hugging Face datasets, read as they are stored: nothing is decoded, and no `set_transform` is applied."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.arrow.cast import cast_lossless
from mldpfs.errors import BadData
from mldpfs.formats.class_labels import ClassLabelNames
from mldpfs.table.query.view import SPLIT_COLUMN

_BATCH_BYTES = 8 << 20
_STREAMING_BATCH_ROWS = 1000
_MEDIA_BATCH_ROWS = 64  # a cell may hold only a path, so its size is unknown until the file is read
_MEDIA_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def is_typed_dataset(datasets_module: Any, data: Any) -> bool:
    """Return whether `data` is a Hugging Face dataset with known features. Others are read as iterables of dicts."""
    if isinstance(data, datasets_module.DatasetDict | datasets_module.IterableDatasetDict):
        return True
    return isinstance(data, datasets_module.Dataset | datasets_module.IterableDataset) and data.features is not None


def read_dataset(dataset: Any) -> tuple[pa.Schema, Iterator[pa.Table]]:
    """Return the schema and the rows. The splits of a DatasetDict are concatenated and named in a column `split`."""
    if not isinstance(dataset, Mapping):
        schema = _convert_features(dataset.features.arrow_schema.empty_table()).schema
        return schema, (cast_lossless(table, schema) for table in _iter_tables(dataset))
    if not dataset or any(split.features is None or SPLIT_COLUMN in split.features for split in dataset.values()):
        raise BadData(f"a DatasetDict needs splits with known features, and no column {SPLIT_COLUMN!r} of their own")
    splits = {str(name): read_dataset(split) for name, split in dataset.items()}
    class_labels = ClassLabelNames()
    for name, (split_schema, _) in splits.items():
        class_labels.check_schema(split_schema, f"the split {name!r}")
    schema = next(iter(splits.values()))[0]

    def iter_split(name: str) -> Iterator[pa.Table]:
        for table in splits[name][1]:
            yield cast_lossless(table, schema).append_column(SPLIT_COLUMN, pa.repeat(name, len(table)))

    return schema.append(pa.field(SPLIT_COLUMN, pa.string())), chain.from_iterable(map(iter_split, splits))


def _iter_tables(dataset: Any) -> Iterator[pa.Table]:
    """Yield the rows in batches, with the content of referenced media files embedded."""
    from datasets.table import embed_table_storage  # type: ignore[import-untyped]

    schema = dataset.features.arrow_schema
    has_media = any(str(_MEDIA_TYPE) in str(data_type) for data_type in schema.types)
    if has_media:
        batch_size = _MEDIA_BATCH_ROWS
    elif hasattr(dataset, "data"):
        batch_size = max(_BATCH_BYTES * len(dataset.data) // max(dataset.data.nbytes, 1), 1)
    else:
        batch_size = _STREAMING_BATCH_ROWS
    for table in dataset.with_format("arrow").iter(batch_size):
        if has_media:
            table = embed_table_storage(table.replace_schema_metadata(schema.metadata))
        yield _convert_features(table)


def _convert_features(table: pa.Table) -> pa.Table:
    """Replace each image or audio column by its bytes and `NAME_path`, and each ArrayND by fixed-size lists."""
    columns = {}
    for name, column in zip(table.column_names, table.columns):
        if column.type == _MEDIA_TYPE and f"{name}_path" not in table.column_names:
            columns[name] = pc.struct_field(column, "bytes")
            columns[f"{name}_path"] = pc.struct_field(column, "path")
        elif getattr(column.type, "extension_name", "").startswith("datasets."):
            data_type = pa.type_for_alias(column.type.value_type)
            for size in reversed(column.type.shape):
                data_type = pa.list_(data_type, size or -1)
            columns[name] = combine_chunks(column).storage.cast(data_type)
        else:
            columns[name] = column
    return pa.table(columns, metadata=table.schema.metadata)
