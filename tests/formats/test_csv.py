"""Reading and writing CSV and TSV."""

import csv
import gzip
import io
from datetime import date, datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mldpfs.errors import BadData, InvalidArgument
from mldpfs.formats.csv import parser as csv_parser
from mldpfs.formats.csv import reader as csv_reader
from tests.formats.helpers import read_table, save_file, write_table

CLEAN_CSV = 'id,name,score\n1,"Lee, Ann",1.5\n2,Bo,\n3,Cy,-4\n'
ROWS = {"id": [1, 2, 3], "name": ["Lee, Ann", "Bo", "Cy"], "score": [1.5, None, -4.0]}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(csv_parser, "CHUNK_BYTES", 50)
    monkeypatch.setattr(csv_reader, "_SAMPLE_CHARACTERS", 100)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        CLEAN_CSV.rstrip(),
        "\ufeff" + CLEAN_CSV,
        CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r"),
        "\n\n" + CLEAN_CSV.replace("\n", "\n\n") + "   \n",
        CLEAN_CSV.replace("\n", "\n,,\n"),
        CLEAN_CSV.replace("\n", ",\n"),
        "id,name,score\n" + CLEAN_CSV.partition("\n")[2].replace("\n", ",\n"),
        "id;name;score\n1;Lee, Ann;1.5\n2;Bo;\n3;Cy;-4\n",
        "sep=;\nid;name;score\n1;Lee, Ann;1.5\n2;Bo;\n3;Cy;-4\n",
        "id\tname\tscore\n1\tLee, Ann\t1.5\n2\tBo\t\n3\tCy\t-4\n",
        "id|name|score\n1|Lee, Ann|1.5\n2|Bo|\n3|Cy|-4\n",
        'id, name, score\n1, "Lee, Ann", 1.5\n2, Bo, \n3, Cy, -4\n',
        'id, name, score\n1,"Lee, Ann", 1.5\n2, Bo, \n3, Cy, -4\n',
        '"id","name","score"\n"1","Lee, Ann","1.5"\n"2","Bo",""\n"3","Cy","-4"\n',
        ' id , name ,score \n1,"Lee, Ann",1.5 \n2,Bo, \n3,Cy, -4\n',
    ],
)
def test_common_file_variants_give_the_same_rows(tmp_path, text):
    assert read_table(save_file(tmp_path, "a.csv", text)).equals(pa.table(ROWS))


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        ("Scores 2025\n" + CLEAN_CSV, "line 1: .*skip_lines=1", {"skip_lines": 1}),
        ("Scores,,\n,,\n" + CLEAN_CSV, "skip_lines=1", {"skip_lines": 1}),
        ("Scores\nMade on,Monday\n\n" + CLEAN_CSV, "skip_lines=2", {"skip_lines": 2}),
        ("Scores\nid;name;score\n1;Lee, Ann;1.5\n2;Bo;\n3;Cy;-4\n", "skip_lines=1", {"skip_lines": 1}),
        (CLEAN_CSV.partition("\n")[2], "looks like data.*names=", {"names": list(ROWS)}),
        (CLEAN_CSV.encode("utf-16"), "encoding=", {"encoding": "utf-16"}),
        (CLEAN_CSV.encode("utf-16-le"), "encoding=", {"encoding": "utf-16-le"}),
    ],
)
def test_ambiguous_file_error_names_the_required_option(tmp_path, content, message, options):
    path = save_file(tmp_path, "a.csv", content)
    with pytest.raises(BadData, match=message):
        read_table(path)
    assert read_table(path, **options).to_pydict() == ROWS


def test_names_and_headers(tmp_path):
    path = save_file(tmp_path, "a.csv", CLEAN_CSV)
    assert read_table(path, names="id,name,score").to_pydict() == ROWS
    with pytest.raises(BadData, match="looks like a header"):
        read_table(path, names="a,b,c")
    assert read_table(path, names="a,b,c", header=True)["a"].to_pylist() == [1, 2, 3]
    assert read_table(path, names="a,b,c", header=False)["a"].to_pylist() == ["id", "1", "2", "3"]
    assert read_table(save_file(tmp_path, "b.csv", "2019,2020\n1,2\n"), header=True).column_names == ["2019", "2020"]
    assert read_table(save_file(tmp_path, "c.csv", ",x\n0,a\n1,b\n")).to_pydict() == {"index": [0, 1], "x": ["a", "b"]}
    assert read_table(save_file(tmp_path, "d.csv", "a,b\n")).to_pydict() == {"a": [], "b": []}


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("tags\na|b\nc\nd|e\n", ["a|b", "c", "d|e"]),
        ("id,word\n1, the\n2, of\n", [" the", " of"]),
        ('id,size\n1,5" disk\n2,3" disk\n', ['5" disk', '3" disk']),
        ('id,text\r\n1,"a\r\n\r\nb"\r\n', ["a\r\n\r\nb"]),
        ("id,country\n1,NA\n2,null\n", ["NA", "null"]),
    ],
)
def test_text_cells_are_unchanged(tmp_path, text, cells):
    assert read_table(save_file(tmp_path, "a.csv", text)).columns[-1].to_pylist() == cells


@pytest.mark.parametrize(
    ("last", "first", "expected"),
    [
        ("007", "1", "007"),
        ("-01.5", "1", "-01.5"),
        ("0x1F", "1", "0x1F"),
        ("+4412345678", "1", "+4412345678"),
        ("12345678901234567890", "1", "12345678901234567890"),
        ("9007199254740993", "1", 9007199254740993),
        ("9007199254740993", "1.50", "9007199254740993"),
        ("1.50", "9007199254740993", "1.50"),
        ("12e999", "1", "12e999"),
        ("n/a", "1.50", "n/a"),
        ("true", "1", "true"),
        ("2025-01-31", "", "2025-01-31"),
        ("0.5", "1", 0.5),
        ("1e300", "0", 1e300),
        ("TRUE", "false", True),
        ("7", "", 7),
    ],
)
@pytest.mark.parametrize("in_last_file", [False, True])
def test_last_row_widens_the_column_type(tmp_path, small_chunks, last, first, expected, in_last_file):
    save_file(tmp_path, "a.csv", "k,v\n" + f"x,{first}\n" * 100 + f"x,{last}\n" * (not in_last_file))
    save_file(tmp_path, "b.csv", "v,k\n" + f"{last},x\n" * in_last_file)
    cells = read_table(tmp_path)["v"].to_pylist()
    assert (len(cells), cells[-1], type(cells[-1])) == (101, expected, type(expected))
    assert not isinstance(expected, str) or set(cells[:-1]) == {first or None}


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (b"1,a", "line 202: 2 cells where 3"),
        (b"1,a,b,c\n1,a,b\n", "line 202: 4 cells where 3"),
        (b'1,a,"cut sh', "line 202: a quoted cell does not end"),
        (b'1,"a"b,c\n', "line 202: .*quote=.none"),
        (b"1,caf\xe9,c\n", "line 202: .*encoding="),
    ],
)
def test_malformed_file_error_names_the_line(tmp_path, small_chunks, end, message):
    with pytest.raises(BadData, match=f"bad.csv, {message}"):
        read_table(save_file(tmp_path, "bad.csv", b"a,b,c\n" + b'1,"two\nlines",c\n' * 100 + end))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,a\n1,2,3\n", "more than one column is named 'a'"),
        ("a,,c\n1,2,3\n", "column 2 has values but no name"),
        ("a,b;c\n1,2;3\n", "pass `separator="),
        ("", "no rows"),
    ],
)
def test_invalid_header_is_rejected(tmp_path, content, message):
    with pytest.raises(BadData, match=message):
        read_table(save_file(tmp_path, "a.csv", content))


def test_truncated_compressed_file_is_rejected(tmp_path):
    content = gzip.compress((CLEAN_CSV + "4,x,1\n" * 1000).encode())
    assert len(read_table(save_file(tmp_path, "a.csv.gz", content))) == 1003
    with pytest.raises(BadData, match="b.csv.gz.*truncated"):
        read_table(save_file(tmp_path, "b.csv.gz", content[:-4]))


@pytest.mark.parametrize(
    ("cells", "decimal", "expected"),
    [
        (["1.560", "7"], ",", [1560, 7]),
        (["1.560", "7"], ".", [1.56, 7]),
        (["1.234,5", "-1\xa0234\xa0567,25", "0,125"], ",", [1234.5, -1234567.25, 0.125]),
        (["1,234.5", "12'000"], ".", [1234.5, 12000]),
        (["1.5", "2,5"], ",", ["1.5", "2,5"]),
        (["1,23", "2"], ".", ["1,23", "2"]),
        (["1.560", "0.125"], None, [1.56, 0.125]),
    ],
)
def test_decimal_option_allows_thousands_separators(tmp_path, cells, decimal, expected):
    path = save_file(tmp_path, "a.csv", "id;x\n" + "".join(f"1;{cell}\n" for cell in cells))
    assert read_table(path, decimal=decimal)["x"].to_pylist() == expected


def test_ambiguous_point_in_semicolon_file_is_rejected(tmp_path):
    with pytest.raises(BadData, match="line 3: the point in '1.560' .*decimal="):
        read_table(save_file(tmp_path, "a.csv", "fare;seconds\n12,45;840\n5,5;1.560\n"))


def test_dates_and_addresses_cause_no_number_warning(tmp_path, caplog):
    read_table(save_file(tmp_path, "a.csv", "day,host\n15.01.2024,10.0.0.1\n"))
    assert not caplog.text


def test_null_decimal_type_quote_and_escape_options(tmp_path, caplog):
    path = save_file(tmp_path, "a.csv", "n;x;day;zip\n1;1,5;2025-01-31;007\n?;2;2025-02-01;12\n".encode("cp1252"))
    assert set(read_table(path).schema.types) == {pa.string()}
    assert "'?'" in caplog.text and "nulls=" in caplog.text and "decimal=" in caplog.text
    table = read_table(path, nulls=["?"], decimal=",", types={"day": "date", "zip": "int16"})
    assert table.to_pydict() == {
        "n": [1, None],
        "x": [1.5, 2],
        "day": [date(2025, 1, 31), date(2025, 2, 1)],
        "zip": [7, 12],
    }
    with pytest.raises(BadData, match=r"a.csv, line 3, row 2: .*'n'.*'\?'"):
        read_table(path, types={"n": "int"})
    with pytest.raises(InvalidArgument, match="'m'"):
        read_table(path, types={"m": "int"})
    assert (
        read_table(save_file(tmp_path, "b.tsv", 'a\tb\n"Hi" there\t1\n'), quote="none")["a"][0].as_py() == '"Hi" there'
    )
    assert read_table(save_file(tmp_path, "c.csv", 'a,b\n"x \\"y\\"",1\n'), escape="\\")["a"][0].as_py() == 'x "y"'


@pytest.mark.parametrize(
    "options", [{"separator": "ab"}, {"encoding": "hex"}, {"types": {"a": "x"}}, {"header": False}]
)
def test_invalid_options_are_rejected(tmp_path, options):
    with pytest.raises(InvalidArgument):
        read_table(save_file(tmp_path, "a.csv", CLEAN_CSV), **options)


def test_append_uses_the_existing_types_or_fails(tmp_path):
    existing = pa.schema({"code": pa.string(), "x": pa.float32(), "n": pa.int8(), "at": pa.timestamp("s")})
    table = read_table(save_file(tmp_path, "a.csv", "code,x,n,at\n1.50,0.1,3,2025-01-31 10:00:00\n"), existing=existing)
    assert table.schema == existing and table["code"][0].as_py() == "1.50"
    for cell in ("007", "300", "1.5"):
        with pytest.raises(BadData, match="row 2: the column 'n'"):
            read_table(save_file(tmp_path, "b.csv", f"n,k\n1,a\n{cell},a\n"), existing=existing)


@settings(max_examples=60)
@given(st.lists(st.tuples(*[st.text('ab ,;|\t"\n\r', max_size=6)] * 2), min_size=1, max_size=30))
def test_round_trip_matches_the_csv_module(tmp_path_factory, rows):
    directory, text = tmp_path_factory.mktemp("csv"), io.StringIO()
    rows = [["k", "a", "b"], *(["k", "x" + a, b] for a, b in rows)]
    csv.writer(text).writerows(rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_parser, "CHUNK_BYTES", 20)
        table = read_table(save_file(directory, "a.csv", text.getvalue()))
    assert [[cell or "" for cell in row.values()] for row in table.to_pylist()] == rows[1:]
    write_table(table, "csv", directory / "b.csv")
    with open(directory / "b.csv", newline="") as file:
        assert list(csv.reader(file)) == rows


@pytest.mark.parametrize("format", ["csv", "tsv"])
def test_export_is_readable_by_pandas_and_import(tmp_path, format):
    scalar_table = pa.table({"n": [1, None], "x": [2.0, 3.0], "s": ["007", ' a\t"b",\n'], "b": [True, False]})
    write_table(scalar_table, format, tmp_path / f"a.{format}.gz")
    assert read_table(tmp_path / f"a.{format}.gz").equals(scalar_table)
    nested_columns = {
        "l": [[1, None]],
        "o": [{"a": "é"}],
        "raw": [b"\xff"],
        "at": [datetime(2025, 1, 31)],
        "d": [Decimal("1.50")],
    }
    (path,) = write_table(pa.table(nested_columns), format, tmp_path / "rich")
    cells = pd.read_csv(path, sep="," if format == "csv" else "\t", dtype=str).iloc[0].tolist()
    assert cells == ["[1,null]", '{"a":"é"}', "/w==", "2025-01-31 00:00:00.000000", "1.50"]


def test_formula_export_requires_an_option(tmp_path):
    cells = ["=1+1", "@SUM(A1)", "-5", "plain"]
    table = pa.table({"s": cells, "n": [-1] * 4})
    with pytest.raises(BadData, match="formulas="):
        write_table(table, "csv", tmp_path / "out")
    assert not list(tmp_path.iterdir())
    assert read_table(*write_table(table, "csv", tmp_path / "a", formulas="keep")).equals(table)
    escaped = read_table(*write_table(table, "csv", tmp_path / "b", formulas="escape"))
    assert escaped.to_pydict() == {"s": ["'=1+1", "'@SUM(A1)", "'-5", "plain"], "n": [-1] * 4}
