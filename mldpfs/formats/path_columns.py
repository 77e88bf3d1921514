"""Columns that come from a file's path: a pattern's captures, and partition directories such as `year=2025/`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from urllib.parse import unquote

import pyarrow as pa

from mldpfs.arrow.types import get_decoded_type
from mldpfs.errors import BadData
from mldpfs.formats.input_file import InputFile

_PARTITION = re.compile(r"(?:^|(?<=/))([^/=]+)=([^/]*)(?=/)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_CANONICAL_INTEGER = re.compile("0|-?[1-9][0-9]{0,17}")

PathColumns = dict[str, list[str | None]]  # one value for each source


def get_captures(sources: Sequence[InputFile]) -> PathColumns:
    """Return the columns that the import pattern captured."""
    return _transpose_rows([source.columns for source in sources])


def get_partitions(sources: Sequence[InputFile]) -> PathColumns:
    """Return the columns that Spark and Hive leave out of their files and put in directory names."""
    matches = (
        _PARTITION.findall(str(source) if source.given_path is None else source.given_path) for source in sources
    )
    return _transpose_rows(
        [{name: None if text == _NULL_PARTITION else unquote(text) for name, text in pairs} for pairs in matches]
    )


def infer_partition_type(texts: Sequence[str | None]) -> pa.DataType:
    """Return int64 if that keeps the spelling of every value, else string."""
    non_null_texts = [text for text in texts if text is not None]
    if not non_null_texts:
        return pa.null()
    return pa.int64() if all(map(_CANONICAL_INTEGER.fullmatch, non_null_texts)) else pa.string()


def with_path_columns(
    sources: Sequence[InputFile], columns: PathColumns, fields: Sequence[pa.Field]
) -> list[InputFile]:
    """Return `sources`, each with its value for every one of `fields` as an Arrow scalar."""
    return [
        replace(
            source,
            columns={field.name: _parse_path_value(columns[field.name][index], field, source) for field in fields},
        )
        for index, source in enumerate(sources)
    ]


def _parse_path_value(text: str | None, field: pa.Field, source: InputFile) -> pa.Scalar:
    value_type = get_decoded_type(field.type)
    try:
        return pa.scalar(None, value_type) if text is None else pa.array([text]).cast(value_type)[0]
    except pa.ArrowException:
        raise BadData(
            f"the path {source} gives the column {field.name!r} the value {text!r}, which its type {field.type} "
            f'cannot hold: rename the directory, or replace the dataset with `types={{"{field.name}": "string"}}`'
        ) from None


def _transpose_rows(rows: Sequence[Mapping[str, str | None]]) -> PathColumns:
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(chain.from_iterable(rows))}
