"""Files whose rows or values a lenient reader would lose or change."""

import csv
import io
import json
import tarfile
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mldpfs.errors import BadData
from tests.formats.helpers import read_table, save_file, write_table

WIDE_TIMES = [datetime(9999, 12, 31, 23, 59, 59, 999999), datetime(1, 1, 1), None, datetime(2024, 5, 1)]


def write_int96(path, **columns):
    pq.write_table(pa.table(columns), path, use_deprecated_int96_timestamps=True, store_schema=False)
    return path


def test_int96_outside_the_nanosecond_range(tmp_path):
    recent = [datetime(2024, 5, 1)]
    write_int96(tmp_path / "a.parquet", time=recent, nested=[[{"time": recent[0]}]])
    write_int96(tmp_path / "b.parquet", time=WIDE_TIMES, nested=[[{"time": time}] for time in WIDE_TIMES])
    assert read_table(tmp_path).to_pylist() == [
        {"time": time, "nested": [{"time": time}]} for time in recent + WIDE_TIMES
    ]


def test_int96_keeps_nanoseconds_or_is_rejected(tmp_path):
    precise = pa.array([-1, 1, None, 1_700_000_000_123_456_789], pa.timestamp("ns"))
    assert read_table(write_int96(tmp_path / "a.parquet", time=precise))["time"].combine_chunks() == precise
    with pytest.raises(BadData, match="need nanoseconds"):
        read_table(write_int96(tmp_path / "b.parquet", time=precise, end=WIDE_TIMES))


@pytest.mark.parametrize("file_format", ["csv", "tsv"])
@pytest.mark.parametrize("names", ["a", "abc"])
def test_exported_rows_of_nulls_are_imported(tmp_path, file_format, names):
    table = pa.table({name: [None, 1, None, 3, None] for name in names})
    assert read_table(*write_table(table, file_format, tmp_path / f"a.{file_format}")) == table


def test_lines_of_only_separators(tmp_path, caplog):
    path = save_file(tmp_path, "a.csv", 'a,b\n1,x\n,\n\n"",""\nNA,\n3,z\n')
    assert read_table(path, nulls=["NA"])["a"].to_pylist() == [1, None, None, 3]
    assert "skipped 1 line(s) of only separators, first at line 3; `keep_empty_rows=True`" in caplog.text
    assert read_table(path, nulls=["NA"], keep_empty_rows=True)["a"].to_pylist() == [1, None, None, None, 3]


@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_stray_quotes_do_not_merge_rows(tmp_path, separator, line_end):
    text = 'id,text\n1,a\n2,"b\n3,c\n4,d"\n5,e\n'.replace(",", separator).replace("\n", line_end)
    path = save_file(tmp_path, "a.tsv", text)
    with pytest.raises(BadData, match="line 3: .*line 5.*quote=.none"):
        read_table(path)
    assert read_table(path, quote="none")["id"].to_pylist() == [1, 2, 3, 4, 5]
    assert read_table(path, quote='"')["id"].to_pylist() == [1, 2, 5]


def test_multi_line_tsv_cell_needs_no_option(tmp_path):
    table = pa.table({"id": [1, 2], "text": ["a\nb", "c\td\te\nf"], "count": [3, 4]})
    assert read_table(*write_table(table, "tsv", tmp_path / "a.tsv")) == table


def test_csv_field_size_limit_is_unchanged(tmp_path):
    cell = "x" * 200_000
    assert read_table(save_file(tmp_path, "a.csv", f'a,b\n"{cell}",1\n'), escape="\\")["a"][0].as_py() == cell
    assert csv.field_size_limit() == 131_072


def write_tar(path, names):
    with tarfile.open(path, "w") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    return path


def test_tar_members_of_a_sample_must_be_adjacent(tmp_path):
    with pytest.raises(BadData, match="'0.cls'.*--sort=name"):
        read_table(write_tar(tmp_path / "a.tar", ["0.txt", "1.txt", "0.cls", "1.cls"]))
    repeated_key = write_tar(tmp_path / "b.tar", ["0.txt", "0.cls", "1.txt", "0.txt", "0.cls"])
    assert read_table(repeated_key)["__key__"].to_pylist() == ["0", "1", "0"]


@pytest.mark.parametrize("text", [r"\ud83d", r"\ude00", r"\uD83D\uD83D\uDE00", r"\\\ud83d"])
def test_lone_surrogate_is_named_by_line(tmp_path, text):
    valid_row = r'{"id": 1, "file_name": "\ud83d\ude00 \\ud83d"}'
    rows = f'{valid_row},\n{{"id": 2,\n"file_name": "{text}"}}'
    for content in (f"[{rows}]", rows.replace("},", "}"), f'{{"images": [{rows}]}}'):
        with pytest.raises(BadData, match="line 3: .*surrogate"):
            read_table(save_file(tmp_path, "a.json", content))


def test_coco_category_without_a_name_is_null(tmp_path):
    document = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 1, "category_id": 1}],
        "categories": [{"id": 1, "name": None}],
    }
    assert (
        read_table(save_file(tmp_path, "a.json", json.dumps(document)))["annotations"][0].as_py()[0]["category"] is None
    )


@pytest.mark.parametrize(("name", "template"), [("a.csv", "x\n0.1\n%s\n"), ("a.jsonl", '{"x": 0.1}\n{"x": %s}\n')])
def test_float32_overflow_is_rejected(tmp_path, name, template):
    for options in ({"types": {"x": "float32"}}, {"existing": pa.schema({"x": pa.float32()})}):
        assert read_table(save_file(tmp_path, name, template % "Infinity"), **options)["x"][1].as_py() == float("inf")
        with pytest.raises(BadData, match="row 2"):
            read_table(save_file(tmp_path, name, template % "1e300"), **options)


@pytest.mark.parametrize("incomplete_line", ['{"a": 1', '{"a":', '{"a": [1,', '{"a": "b'])
def test_incomplete_json_line_is_named(tmp_path, incomplete_line):
    with pytest.raises(BadData, match="a.jsonl, line 3: "):
        read_table(save_file(tmp_path, "a.jsonl", '{"a": 1}\n' * 2 + incomplete_line + '\n{"a": 1}' * 9))


@pytest.mark.parametrize(("name", "text"), [("a.csv", "a\nb\nc"), ("a.jsonl", '{"a": 1}\n{"a": 2}\n{"a": "')])
@pytest.mark.parametrize(("encoding", "invalid_bytes"), [("cp1252", b"\x81"), ("utf-16", b"\x41")])
def test_undecodable_bytes_are_named_by_line(tmp_path, name, text, encoding, invalid_bytes):
    with pytest.raises(BadData, match="line 3: .*encoding="):
        read_table(save_file(tmp_path, name, text.encode(encoding) + invalid_bytes), encoding=encoding)
