import pyarrow as pa
import pytest

from mldpfs.arrow.cast import add_missing_columns, cast_lossless
from mldpfs.arrow.types import strip_dictionaries
from mldpfs.errors import BadData


def test_dictionaries_are_stripped_at_any_depth():
    def build_type(leaf):
        return pa.struct({"a": pa.list_(leaf, 2), "b": pa.large_list(pa.map_(pa.string(), pa.list_(leaf)))})

    assert strip_dictionaries(build_type(pa.dictionary(pa.int8(), pa.string()))) == build_type(pa.string())


def test_missing_column_is_null_and_still_fails_a_non_nullable_field():
    table = pa.table({"a": [1]})
    assert add_missing_columns(table, pa.schema({"b": pa.int8()})).to_pydict() == {"a": [1], "b": [None]}
    schema = pa.schema([pa.field("a", pa.int64()), pa.field("b", pa.int8(), nullable=False)])
    with pytest.raises(BadData, match="no nulls"):
        cast_lossless(add_missing_columns(table, schema), schema)
