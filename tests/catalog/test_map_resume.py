"""`Dataset.map` on worker processes, its checkpoints, and its record of the function."""

import functools
import json
import os
import random
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import mldpfs
from mldpfs.catalog.mapping.function_identity import compute_fingerprint
from mldpfs.cli import main
from mldpfs.store.factory import open_store
from mldpfs.versions.commit import checkpoint_files

ROW_COUNT = 100
BATCH_STARTS = list(range(0, ROW_COUNT, 10))


def write_rows(key="id", offset=0):
    mldpfs.write({"id": range(ROW_COUNT), "value": range(offset, offset + ROW_COUNT)}, "rows", key=key, block_size=300)


def list_checkpoints():
    return checkpoint_files.list_checkpoints(open_store(os.environ["MLDPFS_STORE"]))


def read_results(ref):
    return mldpfs.open(ref).to_arrow()["result"].to_pylist()


class Calls:
    """Records calls and injects failures through files, which are no part of a function's fingerprint."""

    def __init__(self, directory):
        self.log_path, self.failure_path = directory / "calls", directory / "failure"
        self.log_path.touch()
        self.failure_path.touch()

    def make_function(self, factor=2):
        log_path, failure_path = self.log_path, self.failure_path

        def multiply(batch):
            if str(batch["id"][0]) == failure_path.read_text():
                raise ZeroDivisionError("injected")
            with log_path.open("a") as file:
                file.write(f"{batch['id'][0]}\n")
            return {"result": batch["value"] * factor}

        return multiply

    def pop_batch_starts(self):
        starts = sorted(map(int, self.log_path.read_text().split()))
        self.log_path.write_text("")
        return starts

    def run_failing_map(self, row_id=50, batch_size=10, **options):
        self.failure_path.write_text(str(row_id))
        with pytest.raises(ZeroDivisionError, match="injected"):
            mldpfs.open("rows").map(self.make_function(), "rows:results", batch_size=batch_size, **options)
        self.failure_path.write_text("")
        return self.pop_batch_starts()


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path)


@pytest.mark.parametrize("key", ["id", None])
def test_rerun_computes_only_missing_batches(store, calls, key):
    write_rows(key)
    assert calls.run_failing_map() == BATCH_STARTS[:5]
    assert calls.run_failing_map(80) == BATCH_STARTS[5:8]
    ref = mldpfs.open("rows").map(calls.make_function(), "rows:results", batch_size=10)
    assert calls.pop_batch_starts() == BATCH_STARTS[8:]
    assert read_results(ref) == list(range(0, 2 * ROW_COUNT, 2))
    assert not list_checkpoints()


@pytest.mark.parametrize("seed", range(8))
def test_any_lost_or_corrupt_checkpoints_are_recomputed(calls, seed):
    rng = random.Random(seed)
    write_rows()
    modulus, batch_size = rng.randint(2, 5), rng.randint(1, 12)
    selected = [row_id for row_id in range(ROW_COUNT) if row_id % modulus and not 20 < row_id < 60]
    options = {"where": f"id % {modulus} > 0 AND NOT (id > 20 AND id < 60)", "batch_size": batch_size}
    for row_id in sorted(rng.sample(selected[::batch_size], 3)):
        calls.run_failing_map(row_id, **options)
    file = rng.choice(list_checkpoints())
    Path(os.environ["MLDPFS_STORE"], file.path).chmod(0o600)
    Path(os.environ["MLDPFS_STORE"], file.path).write_bytes(rng.randbytes(file.size_bytes))
    ref = mldpfs.open("rows").map(calls.make_function(), "rows:results", **options)
    assert selected[file.first_batch_index * batch_size] in calls.pop_batch_starts()
    assert read_results(ref) == [2 * row_id if row_id in selected else None for row_id in range(ROW_COUNT)]


@pytest.mark.parametrize("change", ["closure", "rows", "batch_size", "resume"])
def test_results_of_another_job_are_not_reused(calls, change):
    write_rows()
    calls.run_failing_map()
    factor, offset, batch_size = 2 + (change == "closure"), 7 * (change == "rows"), 20 if change == "batch_size" else 10
    write_rows(offset=offset)
    function = calls.make_function(factor)
    ref = mldpfs.open("rows").map(function, "rows:results", batch_size=batch_size, resume=change != "resume")
    assert calls.pop_batch_starts() == list(range(0, ROW_COUNT, batch_size))
    assert read_results(ref) == [factor * (row_id + offset) for row_id in range(ROW_COUNT)]


def test_workers_run_closures_and_resume_in_process(calls):
    write_rows()
    computed = calls.run_failing_map(num_workers=2)
    ref = mldpfs.open("rows").map(calls.make_function(), "rows:results", batch_size=10)
    recomputed = calls.pop_batch_starts()
    assert min(recomputed) == 50 and sorted({*computed, *recomputed}) == BATCH_STARTS
    assert read_results(ref) == list(range(0, 2 * ROW_COUNT, 2))


def test_lambda_runs_in_another_process_and_a_crash_is_reported():
    write_rows()
    dataset = mldpfs.open("rows")
    ref = dataset.map(lambda batch: {"result": [os.getpid()] * len(batch["id"])}, "rows:pids", num_workers=1)
    assert os.getpid() not in read_results(ref)
    with pytest.raises(mldpfs.MldpfsError, match="ended unexpectedly"):
        dataset.map(lambda batch: os._exit(3), "rows:pids", num_workers=1)


def test_function_that_cannot_be_pickled_runs_only_in_process():
    write_rows()
    lock = threading.Lock()

    def copy_values(batch):
        with lock:
            return {"result": batch["value"]}

    assert read_results(mldpfs.open("rows").map(copy_values, "rows:results")) == list(range(ROW_COUNT))
    with pytest.raises(mldpfs.InvalidArgument, match="num_workers=2 needs a `function` that can be pickled"):
        mldpfs.open("rows").map(copy_values, "rows:results", num_workers=2)
    with pytest.raises(mldpfs.InvalidArgument, match="num_workers must be"):
        mldpfs.open("rows").map(copy_values, "rows:results", num_workers=-1)


SCRIPT = """
import dataclasses, os, signal, sys, time
import helper, mldpfs

@dataclasses.dataclass
class Model:
    names: set
    def __call__(self, batch):
        print(batch["id"][0], flush=True)
        if batch["id"][0] >= 30 and os.environ["KILL"]:
            time.sleep(0.5)
            os.kill(int(os.environ["PARENT_PID"]), signal.SIGKILL)
            time.sleep(100)
        time.sleep(0.15 if os.environ["KILL"] else 0)
        return {"result": helper.scale(batch["value"])}

os.environ["PARENT_PID"] = str(os.getpid())
mldpfs.open("rows").map(Model(set("abcdefg")), "rows:results", batch_size=10, num_workers=int(sys.argv[1]))
"""


@pytest.mark.parametrize(("num_workers", "new_factor"), [(1, 2), (0, 30)])
def test_new_process_resumes_after_kill_unless_a_helper_changed(tmp_path, num_workers, new_factor):
    def run_script(factor, kill):
        (tmp_path / "helper.py").write_text(f"FACTOR = {factor}\ndef scale(values): return values * FACTOR")
        command = [sys.executable, "-B", tmp_path / "script.py", str(num_workers if kill else 0)]
        # The output ends only when the worker of a killed parent has exited too.
        output = subprocess.run(command, env=os.environ | {"KILL": kill}, stdout=subprocess.PIPE, timeout=60).stdout
        return list(map(int, output.split()))

    write_rows()
    (tmp_path / "script.py").write_text(SCRIPT)
    assert run_script(2, kill="1") == [0, 10, 20, 30]
    assert list_checkpoints()
    recomputed = run_script(new_factor, kill="")
    assert recomputed[-7:] == BATCH_STARTS[3:] and (0 in recomputed) == (new_factor != 2)
    assert read_results("rows:results") == [new_factor * row_id for row_id in range(ROW_COUNT)]
    assert not list_checkpoints()


@pytest.mark.parametrize("operation", ["erase", "purge", "idle"])
def test_checkpoints_are_deleted(store, calls, monkeypatch, operation):
    write_rows()
    calls.run_failing_map()
    mldpfs.gc()
    assert list_checkpoints()
    if operation == "erase":
        mldpfs.erase("rows", [3])
    elif operation == "purge":
        mldpfs.purge("rows@1.0.0")
    else:
        monkeypatch.setattr(checkpoint_files, "MAX_IDLE_SECONDS", 0)
        mldpfs.gc()
    assert not list_checkpoints()


def test_purge_during_a_map_leaves_no_checkpoint():
    def purge_and_copy(batch):
        if batch["id"][0] == 50:
            mldpfs.purge("rows@1.0.0")
            time.sleep(0.2)
        return {"result": batch["value"]}

    write_rows()
    with pytest.raises(mldpfs.NotPermitted):
        mldpfs.open("rows").map(purge_and_copy, "rows:results", batch_size=10)
    assert not list_checkpoints()


def test_log_and_lineage_name_the_function_without_its_secrets():
    def make_function(password):
        return lambda batch, token="literal-secret": {"result": batch["value"] + len(password)}

    write_rows()
    for password in ("captured-secret", "another"):
        mldpfs.open("rows").map(make_function(password), "rows:results")
    for command in ("log", "lineage"):
        assert "make_function.<locals>.<lambda> (code " in CliRunner().invoke(main, [command, "rows:results"]).output
    new, old = json.loads(CliRunner().invoke(main, ["log", "rows:results", "--json"]).output)
    assert new["function"] == old["function"]
    paths = [path for path in Path(os.environ["MLDPFS_STORE"]).rglob("*") if path.is_file()]
    assert not any(b"-secret" in path.read_bytes() for path in paths)


@pytest.mark.parametrize("shape", [(10,), (10, 2)])
def test_function_may_reuse_its_output_array(shape):
    write_rows()
    output = np.zeros(shape, np.int64)

    def fill_output(batch):
        output.T[:] = batch["value"]
        return {"result": output}

    ref = mldpfs.open("rows").map(fill_output, "rows:results", batch_size=10)
    assert read_results(ref) == [np.full(shape[1:], value).tolist() for value in range(ROW_COUNT)]


@pytest.mark.parametrize("change", ["source", "attribute"])
def test_fingerprint_covers_a_module_that_is_passed_as_a_value(tmp_path, change):
    config, path = types.ModuleType("config"), tmp_path / "config.py"
    config.__file__, config.factor = str(path), 2
    path.write_text("weights = [1]")
    function = functools.partial(lambda batch, module: module.factor * module.weights[0], module=config)
    fingerprint = compute_fingerprint(function)
    assert fingerprint and fingerprint == compute_fingerprint(function)
    if change == "source":
        path.write_text("weights = [2]")
    else:
        config.factor = 3
    assert compute_fingerprint(function) not in (None, fingerprint)
