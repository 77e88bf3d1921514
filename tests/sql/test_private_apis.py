"""Undocumented behaviour of DuckDB and pyarrow that `VersionSource` depends on."""

import duckdb
import pyarrow as pa
import pyarrow.dataset


def test_duckdb_passes_columns_and_filter_to_a_dataset_subclass():
    table = pa.table({"id": [1, 2], "name": ["a", "b"], "unused": [0, 0]})
    calls = []

    class RecordingDataset(pyarrow.dataset.Dataset):
        schema = table.schema

        def __init__(self):
            """Skip the base class's constructor, which raises."""

        def scanner(self, columns=None, filter=None, **_):
            calls.append((columns, filter))
            return pyarrow.dataset.dataset(table).scanner(columns=columns, filter=filter)

    with duckdb.connect() as connection:
        connection.register("t", RecordingDataset())
        assert connection.sql("SELECT name FROM t WHERE id = 2").fetchall() == [("b",)]
    columns, condition = calls[-1]
    assert "unused" not in columns
    assert table.filter(condition)["id"].to_pylist() == [2]
