"""`Read` and `VersionTarget`, run by `gokart.build`."""

import json
import pickle

import pandas as pd
import pytest

import mldpfs
from tests.formats.helpers import run_cli

gokart = pytest.importorskip("gokart")
luigi = pytest.importorskip("luigi")

from mldpfs.pipelines.gokart import Read, VersionTarget  # noqa: E402

EXECUTED_REFS = []


class Scale(gokart.TaskOnKart):
    source = gokart.SerializableParameter(object_type=Read)
    factor = luigi.IntParameter(default=2)

    def output(self):
        return VersionTarget(self, "scaled", key="id")

    def run(self):
        EXECUTED_REFS.append(self.source.ref.rpartition("/")[2])
        frame = self.source.to_pandas()
        self.dump(frame.assign(x=frame.x * self.factor))


class Total(gokart.TaskOnKart):
    scaled = gokart.TaskInstanceParameter()

    def output(self):
        return VersionTarget(self, "total")

    def run(self):
        self.dump({"sum": [sum(self.load("scaled").to_arrow()["x"].to_pylist())]})


@pytest.fixture(autouse=True)
def raw_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    EXECUTED_REFS.clear()
    luigi.task_register.Register.clear_instance_cache()
    mldpfs.write(pd.DataFrame({"id": [1, 2], "x": [10, 20]}), "raw")


def build_task(task):
    """Run `task`, and return the version number and the last column of its output."""
    dataset = gokart.build(task, reset_register=False)
    return dataset.ref.version, dataset.to_arrow().columns[-1].to_pylist()


def test_read_equality_and_serialization_ignore_settings(tmp_path):
    default_read = Read("raw@latest", ["x"], "x > 10")
    configured_read = Read("raw@1", ("x",), "x > 10", cache_dir=tmp_path, storage_options={"secret": "hush"})
    assert (
        default_read
        == configured_read
        == Read.gokart_deserialize(default_read.gokart_serialize())
        == pickle.loads(pickle.dumps(default_read))
    )
    assert (
        len({default_read, configured_read}) == 1
        and default_read.gokart_serialize() == configured_read.gokart_serialize()
    )
    assert "hush" not in repr(configured_read) and default_read != Read("raw") == Read.gokart_deserialize("raw")
    assert configured_read.to_arrow().to_pydict() == {"x": [20]}
    assert [
        batch["x"].tolist() for batch in mldpfs.Stream(configured_read.ref, batch_size=4, **configured_read.options)
    ] == [[20]]
    with pytest.raises(AttributeError):
        default_read.where = None


def test_new_version_reruns_the_task_and_another_cache_does_not(tmp_path):
    first = Read("raw@latest")
    assert build_task(Scale(source=first)) == ((1, 0, 0), [20, 40])
    luigi.task_register.Register.clear_instance_cache()
    assert build_task(Scale(source=Read("raw", cache_dir=tmp_path / "other"))) == ((1, 0, 0), [20, 40])
    mldpfs.write({"id": [3], "x": [30]}, "raw", append=True)
    assert build_task(Scale(source=Read("raw@latest"))) == ((1, 1, 0), [20, 40, 60])
    assert build_task(Scale(source=first)) == ((1, 0, 0), [20, 40])
    assert EXECUTED_REFS == ["raw@1.0.0", "raw@1.1.0"]


def test_parameters_and_inputs_are_recorded_as_lineage():
    assert build_task(Total(scaled=Scale(source=Read("raw"), factor=3)))[1] == [90]
    task = mldpfs.open("scaled").pinned.record.entry["task"]
    assert (task["name"], task["parameters"]["factor"]) == ("Scale", "3")
    lineage_json = json.dumps(mldpfs.lineage("total"))
    assert "scaled@1.0.0" in lineage_json and "raw@1.0.0" in lineage_json


def test_rerun_purges_nothing_and_purge_causes_a_rerun():
    build_task(Scale(source=Read("raw")))
    build_task(Scale(source=Read("raw"), factor=5))
    assert build_task(Scale(source=Read("raw"), rerun=True)) == ((1, 2, 0), [20, 40])
    assert mldpfs.open("scaled@1.0.0").get(1)["x"] == 20 and len(EXECUTED_REFS) == 3
    run_cli("purge", "scaled@1.1.0", "--yes")
    assert build_task(Scale(source=Read("raw"), factor=5)) == ((1, 3, 0), [50, 100])
