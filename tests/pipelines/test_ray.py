"""Reading, writing, importing and mapping on a local Ray cluster."""

import os
import signal

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.errors import BadData, InvalidArgument, NotFound
from tests.formats.helpers import run_cli, save_file
from tests.support.minio import ACCESS_KEY, REGION, SECRET_KEY

on_ray = pytest.importorskip("mldpfs.pipelines.ray")
pytestmark = pytest.mark.usefixtures("ray")

TABLE = pa.table({"id": range(600), "label": ["b", "a", "c"] * 200})


def make_worker_killer(marker):
    """Return a function that kills the first worker that calls it."""

    def kill_once():
        try:
            marker.touch(exist_ok=False)
        except FileExistsError:
            return
        os.kill(os.getpid(), signal.SIGKILL)

    return kill_once


def list_versions(name):
    return list(mldpfs.open(name).pinned.history.records)


def test_pinned_selection_is_copied_between_s3_datasets(s3_store, minio):
    options = {
        "key": ACCESS_KEY,
        "secret": SECRET_KEY,
        "client_kwargs": {"endpoint_url": minio.endpoint, "region_name": REGION},
    }
    mldpfs.write(TABLE, f"{s3_store}/t", block_size=512)
    data = on_ray.read(f"{s3_store}/t", ["id"], where="label = 'a'", storage_options=options)
    mldpfs.write(TABLE[:1], f"{s3_store}/t")
    assert data.count() == 200
    ref = on_ray.write(data, f"{s3_store}/copy", key="id", storage_options=options)
    assert sorted(mldpfs.open(ref).to_arrow()["id"].to_pylist()) == list(range(1, 600, 3))
    path = mldpfs.export(ref, f"{s3_store}-out/rows.csv")
    assert len(mldpfs.open(on_ray.import_data(path, f"{s3_store}/back", storage_options=options))) == 200


def test_sink_survives_a_worker_killed_after_it_wrote(ray, tmp_path):
    kill_once = make_worker_killer(tmp_path / "killed")

    class CrashingSink(on_ray.Sink):
        def write(self, blocks, ctx):
            result = super().write(blocks, ctx)
            kill_once()
            return result

    sink = CrashingSink("t", key="id", block_size=512)
    ray.data.from_arrow([TABLE[start : start + 200] for start in (0, 200, 400)]).write_datasink(sink)
    dataset = mldpfs.open(sink.ref)
    assert (tmp_path / "killed").exists() and len(list_versions("t")) == 1
    assert dataset.to_arrow().sort_by("id").equals(TABLE)
    assert dataset.get(599) == {"id": 599, "label": "c"} and dataset.classes("label") == ["a", "b", "c"]
    run_cli("verify", "t")


def test_sink_unifies_block_types_and_converts_tensors(ray):
    blocks = [pa.table({"x": [1], "s": [None]}), pa.table({"x": [0.5], "s": [None]}), pa.table({"x": [2], "s": ["a"]})]
    table = mldpfs.open(on_ray.write(ray.data.from_arrow(blocks), "t")).to_arrow().sort_by("x")
    assert table.to_pydict() == {"x": [0.5, 1, 2], "s": [None, None, "a"]}
    grids = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    table = mldpfs.open(on_ray.write(ray.data.from_numpy(grids), "grids")).to_arrow()
    assert table["data"].type == pa.list_(pa.list_(pa.float32(), 3), 2) and table["data"].to_pylist() == grids.tolist()


def test_duplicate_key_across_tasks_publishes_nothing(ray, isolation):
    with pytest.raises(BadData, match="must be unique"):
        on_ray.write(ray.data.from_arrow([TABLE[:5], TABLE[4:9]]), "t", key="id")
    with pytest.raises(NotFound):
        mldpfs.open("t")
    assert not list((isolation / "store/gc/claims").iterdir())


def test_table_import_matches_a_single_machine_import(tmp_path):
    for index in range(3):
        rows = "".join(f"{index * 50 + n},{n}\n" for n in range(50))
        save_file(tmp_path, f"{index}.csv", "id,code\n" + rows + ("999,007\n" if index == 2 else ""))
    ref = on_ray.import_data(tmp_path / "*.csv", "t", key="id", task_size=1)
    assert mldpfs.open(ref).get(1) == {"id": 1, "code": "1"}
    assert mldpfs.import_data(tmp_path / "*.csv", "t", key="id") == ref  # the same rows make no new version
    save_file(tmp_path, "3.csv", "id,code\n1000,5\n")
    appended = [on_ray.import_data(tmp_path / "*.csv", "t", append=True) for _ in range(2)]
    assert appended[0] == appended[1] and len(mldpfs.open("t")) == 152
    save_file(tmp_path, "4.csv", "id,code\n1001,5\n1002")
    with pytest.raises(BadData, match="4.csv, line 3"):
        on_ray.import_data(tmp_path / "*.csv", "t", append=True)
    with pytest.raises(InvalidArgument, match="cannot order"):
        on_ray.import_data(tmp_path / "*.csv", "t", sort_by="id")


def test_file_import_matches_a_single_machine_import(tmp_path):
    for index in range(30):
        save_file(tmp_path, f"{index % 2}/{index}.bin", os.urandom(5000))
    ref = on_ray.import_data(tmp_path, "files", pattern="{label}/*", task_size="40kB")
    assert mldpfs.open(ref).get("1/7.bin")["data"] == (tmp_path / "1/7.bin").read_bytes()
    assert mldpfs.import_data(tmp_path, "files", pattern="{label}/*", checksum=True) == ref


def test_map_survives_a_killed_worker(tmp_path):
    mldpfs.write(TABLE, "t", key="id", block_size=512)
    kill_once = make_worker_killer(tmp_path / "killed")

    def compute_score(batch):
        kill_once()
        return {"double": batch["id"] * 2}

    ref = on_ray.map("t", compute_score, "t:scores", blocks_per_task=4, columns=["id"])
    assert (tmp_path / "killed").exists() and len(list_versions("t:scores")) == 1
    assert mldpfs.open(ref).to_arrow()["double"].to_pylist() == list(range(0, 1200, 2))


def test_worker_that_sees_another_store_is_rejected(tmp_path, isolation):
    mldpfs.write(TABLE, "t", key="id", block_size=512)

    def delete_claims(batch):
        for claim in (isolation / "store/gc/claims").iterdir():
            claim.unlink(missing_ok=True)
        return {"x": batch["id"]}

    with pytest.raises(InvalidArgument, match="does not see the driver's"):
        on_ray.map("t", delete_claims, "t:x", blocks_per_task=1)
