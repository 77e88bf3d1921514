"""`split --tfx` hashes the Example that CsvExampleGen makes of a CSV row."""

from hashlib import sha256

import pytest

import mldpfs
from mldpfs.catalog import splits
from tests.formats.helpers import run_cli, save_file

ROWS = [(n, n + 0.5 if n % 2 else None, n if n % 3 else None, f"t{n}" if n % 5 else None) for n in range(60)]
LIST_FIELDS = {"id": "int64_list", "fare": "float_list", "count": "int64_list", "text": "bytes_list"}


def compute_expected_splits(uses_empty_lists, by=None):
    example_pb2 = pytest.importorskip("tensorflow.core.example.example_pb2")
    for row in ROWS:
        example = example_pb2.Example()
        example.features.feature["unused"].Clear()
        for (name, list_field), value in zip(LIST_FIELDS.items(), row):
            values = getattr(example.features.feature[name], list_field)
            if value is not None:
                values.value.append(value.encode() if name == "text" else value)
            elif uses_empty_lists:
                values.SetInParent()
        data = (example.features.feature[by] if by else example).SerializeToString(deterministic=True)
        yield "train" if int(sha256(data).hexdigest(), 16) % 3 < 2 else "eval"


def import_rows(tmp_path, row_count):
    lines = [",".join("" if value is None else str(value) for value in row) + ",\n" for row in ROWS[:row_count]]
    path = save_file(tmp_path, f"{row_count}.csv", "id,fare,count,text,unused\n" + "".join(lines))
    run_cli("import", path, f"{tmp_path}/store/trips", "--key", "id")
    return f"{tmp_path}/store/trips"


def read_splits(reference):
    package = mldpfs.package(f"{reference}-package", reference, f"{reference}:split")
    return mldpfs.open(package).to_arrow()["split"].to_pylist()


@pytest.mark.parametrize("by", [None, "text"])
def test_empty_cell_is_hashed_as_an_empty_list(tmp_path, by):
    reference = import_rows(tmp_path, 60)
    mldpfs.split(f"{reference}:split", by=by, tfx=True)
    assert read_splits(reference) == list(compute_expected_splits(True, by))


def test_stored_rule_keeps_its_encoding_on_new_versions(tmp_path, monkeypatch):
    reference = import_rows(tmp_path, 30)
    with monkeypatch.context() as patch:
        stored_rule = {"sides": [["train", 2.0], ["eval", 1.0]], "by": None, "tfx": True}
        patch.setattr("mldpfs.api.annotations.make_split_rule", lambda *arguments: stored_rule)
        mldpfs.split(f"{reference}:split", tfx=True)
    assert stored_rule != splits.make_split_rule({}, None, True)
    assert read_splits(import_rows(tmp_path, 60)) == list(compute_expected_splits(False))
