"""Reading and writing JSON Lines, and reading COCO."""

import json
import math

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mldpfs.errors import BadData
from mldpfs.formats.json import jsonl, stream_parser
from tests.formats.helpers import read_table, save_file, write_table

ROWS = [{"id": n, "text": f"é {n}\u2028", "day": "2025-01-31", "tags": [{"w": 0.5}] * (n % 3)} for n in range(40)]


def dump_lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


@pytest.fixture(autouse=True, scope="module")
def small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsonl, "_FIRST_CHUNK_BYTES", 30)
        patch.setattr(jsonl, "CHUNK_BYTES", 200)
        patch.setattr(stream_parser, "_READ_BYTES", 7)
        yield


@pytest.mark.parametrize(
    "text",
    [
        dump_lines(ROWS),
        dump_lines(ROWS, ensure_ascii=False).rstrip(),
        "\ufeff" + dump_lines(ROWS).replace("\n", "\r\n"),
        "\n \n" + dump_lines(ROWS).replace("\n", "\n\n") + " " * 500,
        dump_lines(ROWS, indent=2),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
    ],
    ids=range(7),
)
def test_common_file_variants_give_the_same_rows(tmp_path, text):
    assert read_table(save_file(tmp_path, "a.json", text)).to_pylist() == ROWS


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        (None, "007", [None, "007"]),
        (1, 0.5, [1.0, 0.5]),
        (1, 2**53 + 1, [1, 2**53 + 1]),
        (0.5, 2**53 + 1, ["0.5", str(2**53 + 1)]),
        (2**53 + 1, 0.5, [str(2**53 + 1), "0.5"]),
        (1, 12345678901234567890, ["1", "12345678901234567890"]),
        (1, "a", ["1", "a"]),
        (True, 1, ["true", "1"]),
        ([], [[1]], [[], [[1]]]),
        ({"a": 1}, {"b": "x"}, [{"a": 1}, {"b": "x"}]),
        ({}, {"b": "x"}, [{}, {"b": "x"}]),
        ([{"c": "hi"}], [{"c": [{"t": 1}]}], [[{"c": "hi"}], [{"c": [{"t": 1}]}]]),
    ],
)
@pytest.mark.parametrize("in_last_file", [False, True])
def test_last_row_widens_the_column_type(tmp_path, first, last, expected, in_last_file):
    save_file(tmp_path, "a.jsonl", dump_lines([{"v": first}] * 100 + [{"v": last}] * (not in_last_file)))
    save_file(tmp_path, "b.jsonl", dump_lines([{"v": last}] * in_last_file))
    assert repr(read_table(tmp_path)["v"].to_pylist()) == repr([expected[0]] * 100 + [expected[1]])


def test_encoding_and_skip_lines_options(tmp_path):
    path = save_file(tmp_path, "a.jsonl", ("// made today\n" + dump_lines(ROWS, ensure_ascii=False)).encode("utf-16"))
    with pytest.raises(BadData, match="line 1: .*encoding="):
        read_table(path)
    assert read_table(path, encoding="utf-16", skip_lines=1).to_pylist() == ROWS


def test_missing_row_keys_are_null(tmp_path):
    table = read_table(save_file(tmp_path, "a.jsonl", dump_lines([{}] * 50 + [{"a": 1}] * 50 + [{"b": 2}])))
    assert table.to_pydict() == {"a": [None] * 50 + [1] * 50 + [None], "b": [None] * 100 + [2]}


def test_lookup_table_object_becomes_json(tmp_path):
    rows = [{"seen": {f"user{n}-{k}": k for k in range(200)}} for n in range(7)]
    assert read_table(save_file(tmp_path, "a.jsonl", dump_lines(rows))).to_pylist() == rows


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (b'{"id": 1, "text": "cut', "line 41: truncated"),
        (b'{"id": 1,}\n{"id": 2}\n' + b" " * 99, "line 41: truncated or malformed"),
        (b'{"id": 1, "id": 2}\n', "line 41: the key 'id' occurs twice"),
        (b"[1]\n", "line 41: each row must be an object"),
        (b"null\n", "line 41: each row must be an object"),
        (b'{"text": "caf\xe9"}\n', "line 41: .*encoding="),
        (b'{"text": "\\ud83d"}\n', "line 41: .*surrogate"),
        (b'{"x": ' + b"[" * 40 + b"]" * 40 + b"}", "line 41: .*nested more than 32 deep"),
        (b'{"x": ' + b"[" * 100_000, "line 41: nested too deep"),
    ],
    ids=range(9),
)
def test_malformed_file_error_names_the_line(tmp_path, end, message):
    with pytest.raises(BadData, match=f"bad.jsonl.*{message}"):
        read_table(save_file(tmp_path, "bad.jsonl", dump_lines(ROWS).encode() + end))


def test_declared_and_existing_types_are_applied(tmp_path):
    path = save_file(tmp_path, "a.jsonl", dump_lines([{"id": 5, "v": [0.1, 1], "day": "2025-01-31", "code": "007"}]))
    existing = pa.schema({"id": pa.string(), "v": pa.list_(pa.float32(), 2), "day": pa.date32(), "code": pa.string()})
    assert read_table(path, existing=existing).schema == existing
    assert read_table(path, types={"id": "string", "v": "list<float32>[2]", "day": "date"}).schema == existing
    with pytest.raises(BadData, match="row 1: the column 'code'"):
        read_table(path, existing=pa.schema({"code": pa.int64()}))


FLOATS = st.floats(allow_nan=False)
ROW = st.fixed_dictionaries(
    {
        "n": st.none() | st.integers(-(2**63), 2**63 - 1),
        'a "b"': st.none() | st.text(),
        "x": st.none() | st.lists(st.none() | st.lists(FLOATS, max_size=2), max_size=2),
        "o": st.none() | st.fixed_dictionaries({"b": st.none() | st.booleans(), "f": FLOATS}),
    }
)


@settings(max_examples=60)
@given(st.lists(ROW, min_size=1, max_size=12))
def test_round_trip_matches_the_json_module(tmp_path_factory, rows):
    (path,) = write_table(pa.Table.from_pylist(rows), "jsonl", tmp_path_factory.mktemp("json"))
    with open(path, "rb") as file:
        assert repr([sorted(json.loads(line).items()) for line in file]) == repr(
            [sorted(row.items()) for row in pa.Table.from_pylist(rows).to_pylist()]
        )
    assert read_table(path).to_pylist() == rows


def test_export_of_types_without_a_json_form(tmp_path):
    columns = {
        "nan": [math.nan],
        "raw": [b"\xff"],
        "map": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
        "class": pa.array(["cat"]).dictionary_encode(),
        "half": pa.array([1.5], pa.float16()),
    }
    write_table(pa.table(columns), "jsonl", tmp_path / "a.jsonl")
    expected = '{"nan":NaN,"raw":"/w==","map":[{"key":"k","value":1}],"class":"cat","half":1.5}\n'
    assert (tmp_path / "a.jsonl").read_text() == expected


COCO = {
    "annotations": [
        {"id": 1, "image_id": 9, "category_id": 2, "bbox": [1, 2, 3, 4], "segmentation": [[1, 2.5, 3, 4, 5, 6]]},
        {
            "id": 2,
            "image_id": 7,
            "category_id": 1,
            "bbox": [1, 2, 3, 4],
            "segmentation": {"size": [2, 2], "counts": [1, 3]},
        },
        {
            "id": 3,
            "image_id": 9,
            "category_id": 1,
            "bbox": [0.5, 2, 3, 4],
            "segmentation": {"size": [2, 2], "counts": "13"},
        },
    ],
    "images": [{"id": n, "file_name": f"{n}.jpg", "width": 2} for n in (7, 8, 9)],
    "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
}


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_coco_gives_one_row_per_image(tmp_path, monkeypatch, indent):
    monkeypatch.setattr("mldpfs.formats.json.coco._CHUNK_ITEMS", 2)
    table = read_table(save_file(tmp_path, "a.json", json.dumps(COCO, indent=indent)))
    assert table["path"].to_pylist() == ["7.jpg", "8.jpg", "9.jpg"]
    (run_lengths,), no_annotations, (polygon, compressed) = table["annotations"].to_pylist()
    assert no_annotations == [] and [annotation["category"] for annotation in (run_lengths, polygon, compressed)] == [
        "cat",
        "dog",
        "cat",
    ]
    assert polygon["segmentation"]["polygons"] == [[1, 2.5, 3, 4, 5, 6]]
    assert (run_lengths["segmentation"]["size"], run_lengths["segmentation"]["counts"]) == ([2, 2], [1, 3])
    assert compressed["segmentation"]["compressed_counts"] == "13" and compressed["bbox"] == [0.5, 2, 3, 4]
    assert json.loads(table.schema.metadata[b"coco"])["categories"] == COCO["categories"]


def test_coco_files_with_and_without_annotations(tmp_path):
    save_file(tmp_path, "a.json", json.dumps({"images": [{"id": 1, "file_name": "test.jpg"}]}))
    save_file(tmp_path, "b.json", json.dumps(COCO))
    assert [len(annotations) for annotations in read_table(tmp_path)["annotations"].to_pylist()] == [0, 1, 0, 2]


def test_coco_with_numbers_and_text_as_ids(tmp_path, monkeypatch):
    monkeypatch.setattr("mldpfs.formats.json.coco._CHUNK_ITEMS", 1)
    images = [{"id": image_id, "file_name": "a.jpg"} for image_id in (1, "b")]
    annotations = [{"image_id": 1, "extra": {"a": 1}}, {"image_id": "b", "extra": "x"}]
    table = read_table(save_file(tmp_path, "a.json", json.dumps({"images": images, "annotations": annotations})))
    assert [[annotation["extra"] for annotation in row] for row in table["annotations"].to_pylist()] == [
        [{"a": 1}],
        ["x"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(COCO | {"images": COCO["images"][1:]}), "the image 7 is annotated, but not listed"),
        (json.dumps(COCO | {"images": COCO["images"] * 2}), "same id"),
        (json.dumps(COCO | {"images": [{"id": 1}]}), "file_name"),
        (json.dumps(COCO, indent=1)[:-1], r"line \d+: truncated"),
    ],
    ids=range(4),
)
def test_malformed_coco_is_rejected(tmp_path, text, message):
    with pytest.raises(BadData, match=f"a.json.*{message}"):
        read_table(save_file(tmp_path, "a.json", text))


def test_jsonl_with_an_images_key_is_not_coco(tmp_path):
    rows = [{"images": ["a.jpg"], "text": "x"}] * 2
    assert read_table(save_file(tmp_path, "a.json", dump_lines(rows))).to_pylist() == rows


def test_coco_annotation_with_a_nested_json_value(tmp_path):
    document = {"images": COCO["images"], "annotations": [{"image_id": 8, "bbox": [0, {"id": 5}]}]}
    table = read_table(save_file(tmp_path, "a.json", json.dumps(document)))
    assert table["annotations"].to_pylist() == [[], document["annotations"], []]
