"""Files written by other projects give the results that those projects state."""

import csv
import gzip
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mldpfs
from mldpfs.external.reader import ExternalFileReader
from mldpfs.formats.tfrecord.framing import read_records
from mldpfs.formats.tfrecord.writer import serialize_examples
from mldpfs.ingest.table_files import find_table_sources
from tests.formats.helpers import run_cli, save_file

CENSUS_NAMES = "age,work,weight,education,years,marital,job,relation,race,sex,gain,loss,hours,country,income"


def import_table(*arguments):
    return mldpfs.open(run_cli("import", *arguments)).to_arrow()


def read_raw_records(directory):
    chunks = [
        chunk for source in find_table_sources([directory], ExternalFileReader()) for chunk in read_records(source)
    ]
    return [chunk.data[start:stop] for chunk in chunks for start, stop in zip(chunk.starts, chunk.stops)]


def test_parquet_matches_pyarrow(shared_data, tmp_path):
    for index, path in enumerate(sorted((shared_data / "parquet").iterdir())):
        expected = pq.read_table(path)
        exported = pq.read_table(mldpfs.export(mldpfs.import_data(path, f"t{index}"), tmp_path / path.name))
        for table in (mldpfs.open(f"t{index}").to_arrow(), exported):
            assert table.schema.types == expected.schema.types, path.name
            assert table.equals(expected) or repr(table.to_pydict()) == repr(expected.to_pydict()), path.name  # NaN


def test_census_matches_pandas(shared_data):
    data, test = shared_data / "adult/adult.data", shared_data / "adult/adult.test"
    assert "--names" in run_cli("import", data, "census", "--format", "csv", expect_failure=True)
    assert "--skip-lines 1" in run_cli("import", test, "census", "--names", CENSUS_NAMES, expect_failure=True)
    for path, skip_lines, row_count in [(data, 0, 32_561), (test, 1, 16_281)]:
        table = import_table(path, "census", "--names", CENSUS_NAMES, "--skip-lines", skip_lines, "--null", "?")
        expected = pd.read_csv(
            path, names=CENSUS_NAMES.split(","), skipinitialspace=True, skiprows=skip_lines, na_values="?"
        )
        assert table.shape == (row_count, 15)
        assert table.to_pydict() == pa.Table.from_pandas(expected).to_pydict()


def test_csv_matches_pandas_and_the_csv_module(shared_data):
    taxi, multi_line = shared_data / "csv/taxi.csv", shared_data / "csv/multi_line.csv"
    table, expected = import_table(taxi, "taxi"), pd.read_csv(taxi)
    assert table.to_pydict() == pa.Table.from_pandas(expected).to_pydict()
    assert table["trip_seconds"].type == pa.int64() and table["trip_seconds"].null_count
    with multi_line.open(newline="") as file:
        assert import_table(multi_line, "lines")["B"].to_pylist() == [row["B"] for row in csv.DictReader(file)]


def test_csv_rows_serialize_as_tfx_records(shared_data):
    records = serialize_examples(import_table(shared_data / "csv/taxi.csv", "taxi")).to_pylist()
    assert set(read_raw_records(shared_data / "tfrecord/taxi_examplegen")) <= set(records)


def test_json_lines_match_the_json_module(shared_data):
    path = shared_data / "jsonl/gsm8k_test.jsonl"
    rows = import_table(path, "maths").to_pylist()
    assert len(rows) == 1319 and rows == list(map(json.loads, path.read_bytes().splitlines()))


def test_examples_and_sequence_examples(shared_data):
    mnist = import_table(shared_data / "tfrecord/mnist/mnist.tfrecord", "mnist")
    assert len(mnist) == 1000 and mnist["image_floats"].type == pa.list_(pa.float32(), 784)
    assert mnist["image_class"][0].as_py() == 9
    sequences = import_table(shared_data / "tfrecord/sequence/*.gz", "sequences")
    assert len(sequences) == 15_000 and sequences["s"][9000].as_py() == [["9000"], ["9001"]]
    parse_message = pytest.importorskip("tensorflow").train.SequenceExample.FromString
    for name, table in {"mnist": mnist, "sequence": sequences}.items():
        expected = read_raw_records(shared_data / "tfrecord" / name)
        assert list(map(parse_message, serialize_examples(table).to_pylist())) == list(map(parse_message, expected))


def test_split_assignment_matches_tfx(shared_data, tmp_path):
    directory = shared_data / "tfrecord/taxi_examplegen"
    assert len(import_table(directory, "taxi", "--format", "tfrecord")) == 15_000
    run_cli("split", "taxi:tfx", "train=2", "eval=1", "--tfx")
    run_cli("package", "examples", "taxi", "taxi:tfx")
    run_cli("export", "examples", tmp_path / "out", "--tfx")
    for split_directory, count in {"Split-train": 9909, "Split-eval": 5091}.items():
        (path,) = (tmp_path / "out" / split_directory).iterdir()
        assert path.name == "data_tfrecord-00000.gz" and gzip.decompress(path.read_bytes())
        assert len(records := read_raw_records(path)) == count and records == read_raw_records(
            directory / split_directory
        )


def test_coco_annotations_match_pycocotools(shared_data, tmp_path):
    coco = pytest.importorskip("pycocotools.coco").COCO(path := shared_data / "coco/instances_val2017.json")
    for name in ["unlisted.jpg", *(image["file_name"] for image in coco.imgs.values())]:
        save_file(tmp_path, f"images/val/{name}", name)
    run_cli("import", tmp_path / "images", "images")
    run_cli("annotate", "images:boxes", path, "--key-prefix", "val/")
    dataset, masks = mldpfs.open(run_cli("package", "detection", "images", "images:boxes")), set()
    assert dataset.get("val/unlisted.jpg")["annotations"] is None
    for image_id, image in coco.imgs.items():
        annotations = dataset.get(f"val/{image['file_name']}")["annotations"]
        for annotation in annotations:
            assert annotation.pop("category") == coco.cats[annotation["category_id"]]["name"]
            mask = annotation["segmentation"]
            annotation["segmentation"] = mask["polygons"] or {"counts": mask["counts"], "size": mask["size"]}
            masks.add(type(annotation["segmentation"]))
        assert annotations == coco.imgToAnns[image_id]
    assert masks == {list, dict}
