"""A `json` column keeps its type and values through a query."""

import pyarrow as pa
import pytest

import mldpfs

VALUES = [{"lang": "en", "tags": [1, "a"]}, "text", 3, None, [1.5, {"lang": None}]]


@pytest.fixture
def dataset():
    return mldpfs.open(mldpfs.write([{"id": index, "meta": value} for index, value in enumerate(VALUES)], "docs"))


def test_json_column_is_returned_and_published_as_json(dataset):
    expected = dataset.to_arrow()
    assert str(expected.schema.field("meta").type) == "json"
    assert mldpfs.query("SELECT * FROM docs ORDER BY id") == expected
    assert mldpfs.query("SELECT * FROM t ORDER BY id", tables={"t": expected}) == expected
    assert mldpfs.open(mldpfs.query("SELECT * FROM docs ORDER BY id", into="copy")).to_arrow() == expected


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("[meta]", [VALUES[0]]),
        ("array_value(meta)", [VALUES[0]]),
        ("{'inner': meta, 'id': id}", {"inner": VALUES[0], "id": 0}),
        ("map {'key': meta}", [("key", VALUES[0])]),
        ("meta->'tags'", [1, "a"]),
        ("meta->>'lang'", "en"),
        ("meta.lang", "en"),
    ],
)
def test_expressions_keep_json_at_any_depth(dataset, expression, expected):
    result = mldpfs.query(f"SELECT {expression} AS value FROM docs WHERE id = 0")
    assert result["value"].to_pylist() == [expected]
    assert mldpfs.query("SELECT * FROM t", tables={"t": result}) == result


@pytest.mark.parametrize(
    ("condition", "expected_ids"),
    [("meta IS NULL", [3]), ("meta = '3'", [2]), ("meta LIKE '%text%'", [1]), ("meta->>'lang' = 'en'", [0])],
)
def test_conditions_on_json_column(dataset, condition, expected_ids):
    assert mldpfs.query(f"SELECT id FROM docs WHERE {condition}")["id"].to_pylist() == expected_ids
    tables = {"t": dataset.to_arrow()}
    assert mldpfs.query(f"SELECT id FROM t WHERE {condition}", tables=tables)["id"].to_pylist() == expected_ids
    assert dataset.to_arrow(where=condition)["id"].to_pylist() == expected_ids


def test_json_function_returns_text_without_json_input():
    assert mldpfs.query("SELECT to_json([1]) AS value") == pa.table({"value": ["[1]"]})
