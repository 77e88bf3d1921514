"""Nested JSON values keep their keys and number types from JSON Lines and Python rows to reads and exports."""

import json
import random

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mldpfs
from mldpfs.errors import BadData
from mldpfs.formats.json import jsonl
from tests.formats.helpers import read_table, run_cli, save_file, write_table


def create_chat_row(row_index, arguments):
    call = {"type": "function", "function": {"name": "tool", "arguments": arguments}}
    messages = [{"role": "user", "content": "é?"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    return {"id": row_index, "messages": messages, "call": call, "meta": {}}


ARGUMENTS = [{"x": 1}] * 40 + [{"x": 2.5}, {"city": "Oslo", "x": None}, {}, {"values": [1, 2.0, 2**70]}]
CHAT_ROWS = [create_chat_row(*entry) for entry in enumerate(ARGUMENTS)]


def dump_rows(rows):
    """Return JSON Lines, in which 1 and 1.0 differ."""
    return "".join(json.dumps(row, sort_keys=True) + "\n" for row in rows)


@pytest.fixture(params=["jsonl", "rows", "pandas"])
def publish_rows(request, tmp_path):
    def publish(rows, **options):
        reference = f"{tmp_path}/store/chat"
        if request.param == "jsonl":
            flags = ["--append"] if options.get("append") else []
            run_cli(
                "import",
                save_file(tmp_path, f"{rows[0]['id']}.jsonl", dump_rows(rows)),
                reference,
                "--key",
                "id",
                *flags,
            )
        else:
            mldpfs.write(rows if request.param == "rows" else pd.DataFrame(rows), reference, key="id", **options)
        return reference

    return publish


def test_tool_arguments_survive_reads_and_exports(publish_rows, tmp_path):
    reference = publish_rows(CHAT_ROWS)
    dataset = mldpfs.open(reference)
    assert dump_rows(dataset.to_arrow().to_pylist()) == dump_rows(CHAT_ROWS)
    assert dump_rows([dataset.get(41)]) == dump_rows([CHAT_ROWS[41]])
    assert dataset.take([43, 0]).to_pylist() == [CHAT_ROWS[43], CHAT_ROWS[0]]
    for suffix in ("jsonl", "parquet", "arrow"):
        run_cli("export", reference, tmp_path / f"out.{suffix}")
        assert dump_rows(read_table(tmp_path / f"out.{suffix}").to_pylist()) == dump_rows(CHAT_ROWS)
    assert dump_rows(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == dump_rows(CHAT_ROWS)


def test_append_with_other_tool_arguments(publish_rows):
    publish_rows(CHAT_ROWS[:40])
    reference = publish_rows(CHAT_ROWS[40:], append=True)
    assert dump_rows(mldpfs.open(reference).to_arrow().to_pylist()) == dump_rows(CHAT_ROWS)


def test_sql_reads_json_fields(publish_rows):
    dataset = mldpfs.open(publish_rows(CHAT_ROWS))
    assert dataset.to_arrow(where="(call.function.arguments->>'city') = 'Oslo'")["id"].to_pylist() == [41]


def test_uniform_objects_and_vectors_keep_columnar_types(publish_rows):
    rows = [{"id": n, "object": {"label": "cat", "box": [n, 0.5]}} for n in range(40)]
    data_type = mldpfs.open(publish_rows(rows)).schema.field("object").type
    assert (data_type.field("label").type, data_type.field("box").type) == (pa.string(), pa.list_(pa.float64()))


def generate_value(generator, depth):
    choice = generator.randrange(8 if depth else 6)
    if choice < 6:
        return [None, True, 1, 2.5, 3.0, "1"][choice]
    keys = generator.sample("abc", generator.randrange(3))
    objects = [{key: generate_value(generator, depth - 1) for key in keys} for _ in range(2)]
    return objects[0] if choice == 6 else objects


@pytest.mark.parametrize("seed", range(12))
def test_random_objects_are_unchanged(publish_rows, monkeypatch, seed):
    monkeypatch.setattr(jsonl, "_FIRST_CHUNK_BYTES", 30)
    monkeypatch.setattr(jsonl, "CHUNK_BYTES", 200)
    generator = random.Random(seed)
    values = [{key: generate_value(generator, 2) for key in "uvwxyz"} for _ in range(3)]
    rows = [{"id": n, "value": values[(n >= 16) + (n >= 80)]} for n in range(90)]
    assert dump_rows(mldpfs.open(publish_rows(rows)).to_arrow().to_pylist()) == dump_rows(rows)


def test_struct_without_fields_is_exported_to_parquet(tmp_path):
    table = pa.table({"a": [{}, None], "b": [[{"c": {}, "d": b"x"}], []]})
    write_table(table, "parquet", tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet").to_pylist() == table.to_pylist()


def test_stream_yields_parsed_values(publish_rows):
    rows = {}
    for batch in mldpfs.Stream(publish_rows(CHAT_ROWS), batch_size=4):
        rows.update(zip(batch["id"].tolist(), batch["messages"]))
    assert rows == {row["id"]: row["messages"] for row in CHAT_ROWS}


@pytest.mark.parametrize(
    ("appended", "expected"),
    [
        ({"lang": "fr"}, {"lang": "fr", "score": None}),
        ({"lang": "fr", "score": 2}, {"lang": "fr", "score": 2.0}),
        ({}, {"lang": None, "score": None}),
    ],
)
def test_append_keeps_an_existing_struct(publish_rows, appended, expected):
    first_row = {"id": 0, "meta": {"lang": "en", "score": 0.5}}
    publish_rows([first_row])
    second_row = first_row | {"id": 1}
    reference = publish_rows([second_row, {"id": 2, "meta": appended}], append=True)
    rows = mldpfs.open(reference).to_arrow().to_pylist()
    assert dump_rows(rows) == dump_rows([first_row, second_row, {"id": 2, "meta": expected}])


@pytest.mark.parametrize("appended", [{"a": 2}, {"c": [1, "x"]}, [1, 2], None])
def test_append_keeps_an_existing_json_column(publish_rows, appended):
    rows = [{"id": 0, "meta": {"a": 1}}, {"id": 1, "meta": {"b": 2}}, {"id": 2, "meta": appended}]
    publish_rows(rows[:2])
    assert dump_rows(mldpfs.open(publish_rows(rows[2:], append=True)).to_arrow().to_pylist()) == dump_rows(rows)


def test_append_of_a_new_key_to_a_struct_is_rejected(tmp_path):
    reference = f"{tmp_path}/store/rows"
    mldpfs.write([{"meta": {"a": 1}}], reference)
    with pytest.raises(BadData, match="meta"):
        mldpfs.write([{"meta": {"a": 1, "b": 2}}], reference, append=True)
    with pytest.raises(BadData, match="line 1.*meta"):
        mldpfs.import_data(save_file(tmp_path, "a.jsonl", '{"meta": {"a": 1, "b": 2}}'), reference, append=True)
