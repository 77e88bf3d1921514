"""Ray imports support the same sources and options as single-machine imports."""

import shutil

import pytest

import mldpfs
from tests.support.trees import make_tree

on_ray = pytest.importorskip("mldpfs.pipelines.ray")
pytestmark = pytest.mark.usefixtures("ray")


def test_tasks_read_an_archive_with_exclusions_and_partitions(tmp_path):
    files = {"m=01/a.csv": b"n\n1\n", "m=12/a.csv": b"n\n2\n", "m=12/old.csv": b"n\n3\n", "m=12/._a.csv": b"\0"}
    url = "zip://::" + shutil.make_archive(tmp_path / "a", "zip", make_tree(tmp_path / "source", files))
    table_ref = on_ray.import_data(url, "t", format="csv", exclude="old.*", types={"m": "int32"}, task_size=1)
    assert mldpfs.open(table_ref).to_arrow().to_pydict() == {"n": [1, 2], "m": [1, 12]}
    rows = mldpfs.open(on_ray.import_data(url, "tree", exclude="old.*")).to_arrow().to_pydict()
    assert dict(zip(rows["path"], rows["data"])) == {path: files[path] for path in ("m=01/a.csv", "m=12/a.csv")}
