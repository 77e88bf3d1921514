"""Arrow parses JSON Lines whose objects fit a struct, and Python only what would change the types."""

import json

import pytest

from mldpfs.formats.json.jsonl import JsonReader
from tests.formats.helpers import read_table, save_file

ROWS = [
    {"id": index, "meta": {"lang": "en" if index % 3 else None, "score": index / 2}, "boxes": [{"score": 1.0}]}
    for index in range(5000)
]


def save_rows(directory, rows):
    return save_file(directory, "a.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def test_nulls_and_whole_floats_take_the_arrow_parser(tmp_path, monkeypatch):
    python_rows = []
    convert_objects = JsonReader.convert_objects

    def record_rows(reader, source, rows):
        python_rows.extend(rows)
        return convert_objects(reader, source, rows)

    monkeypatch.setattr(JsonReader, "convert_objects", record_rows)
    assert read_table(save_rows(tmp_path, ROWS)).to_pylist() == ROWS
    assert 0 < len(python_rows) < len(ROWS) / 10  # the first chunk


@pytest.mark.parametrize("meta", [{"score": 0.5}, {"lang": None, "score": 2}, {"lang": '"score":'}])
def test_absent_key_or_integer_in_a_late_chunk_is_preserved(tmp_path, meta):
    rows = [*ROWS, {"id": -1, "meta": meta, "boxes": []}]
    assert json.dumps(read_table(save_rows(tmp_path, rows)).to_pylist()) == json.dumps(rows)


def test_column_named_args_is_a_struct(tmp_path):
    schema = read_table(save_rows(tmp_path, [{"args": {"rate": 1}, "call": {"args": {"x": 1}}}])).schema
    assert list(map(str, schema.types)) == ["struct<rate: int64>", "struct<args: extension<mldpfs.json<JsonType>>>"]
