"""A `where` condition in struct syntax selects the same rows from a `json` column as from a struct."""

import pyarrow as pa
import pytest

import mldpfs
from mldpfs.errors import InvalidArgument

ROWS = [
    {"id": 0, "meta": {"lang": "en", "score": 1, "count": 10, "source": {"is_web": True}}, "box": {"width": 1}},
    {"id": 1, "meta": {"score": 0.25, "count": 9, "source": {"is_web": False}}, "box": {"width": 0.25}},
    {"id": 2, "meta": {"lang": "fr", "count": None}, "box": {"width": None}},
    {"id": 3, "meta": None, "box": None},
]
CONDITIONS = {
    "meta.lang = 'en'": [0],
    "'en' != meta.lang": [2],
    "meta.score > 0.5": [0],
    "meta.score = 0": [],
    "meta.count > 9 OR id = 3": [0, 3],
    "meta.count BETWEEN -1 AND 9": [1],
    "meta.lang IS NULL": [1, 3],
    "meta.count IS NOT NULL": [0, 1],
    "meta.lang NOT IN ('en', 'de')": [2],
    "meta.lang LIKE 'e%'": [0],
    "upper(meta.lang) = 'FR'": [2],
    "meta.source.is_web = true": [0],
    "box.width < 0.5": [1],
}


def test_struct_syntax_selects_json_fields(tmp_path):
    json_dataset = mldpfs.open(mldpfs.write(ROWS, f"{tmp_path}/store/json"))
    struct_dataset = mldpfs.open(mldpfs.write(pa.Table.from_pylist(ROWS), f"{tmp_path}/store/struct"))
    assert str(json_dataset.schema.field("meta").type) == "json"
    for where, expected in CONDITIONS.items():
        for dataset in (json_dataset, struct_dataset):
            assert dataset.to_arrow(where=where)["id"].to_pylist() == expected, where


@pytest.mark.parametrize("where", ["len(meta.lang) = 2", "meta.count > meta.score", "meta.count = 9007199254740993"])
def test_field_of_unknown_type_is_rejected(tmp_path, where):
    with pytest.raises(InvalidArgument, match="JSON field meta.*->>"):
        mldpfs.open(mldpfs.write(ROWS, f"{tmp_path}/store/json")).to_arrow(where=where)
