"""The examples, and jobs of several real processes."""

import importlib.util
import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import mldpfs
from tests.support.rows import flatten_lists, list_batch_ids, write_numbered_rows

EXAMPLES = Path(__file__).parents[2] / "examples"
DIGITS = 1797

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name):
        monkeypatch.setattr(sys, "argv", [name, "digits"])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()[-1]

    run("digits.py")
    return run


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_torchrun(world_size, *arguments):
    """Run rank_program.py, and return the finished job and what each rank recorded."""
    launch = [
        "torchrun",
        f"--nproc-per-node={world_size}",
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
    ]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "ACCELERATE_USE_CPU": "true"}
    program = Path(__file__).with_name("rank_program.py")
    job = subprocess.run([*launch, program, *arguments], env=environment, capture_output=True, text=True, check=False)
    files = [Path(f"rank{rank}.jsonl") for rank in range(world_size)]
    assert all(file.exists() for file in files), job.stderr
    records = [list(map(json.loads, file.read_text().splitlines())) for file in files]
    for file in files:
        file.unlink()
    return job, records


def run_concurrently(commands, environments):
    """Run `commands` at the same time, and return the lines that each printed."""
    processes = [
        subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
        for command, variables in zip(commands, environments, strict=True)
    ]
    try:
        return [process.communicate(timeout=300)[0].splitlines() for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_ddp_is_killed_and_resumes_on_another_world_size(example):
    killed, before = run_torchrun(2, "train", "digits", "50")
    resumed, after = run_torchrun(3, "train", "digits", "-1")
    assert killed.returncode != 0 and resumed.returncode == 0, resumed.stderr
    steps = [sorted(flatten_lists(step)) for job in (before, after) for step in zip(*job, strict=True)]
    alone = mldpfs.Stream("digits", 48, True)
    assert len(before[0]) == 50 and steps == [sorted(batch) for _ in range(3) for batch in list_batch_ids(alone)]


def test_accelerate_gets_every_row_or_an_error_and_ranks_agree_on_a_version(example):
    mldpfs.write({"id": [0, 1, 2, 3]}, "moving")
    job, (first, second) = run_torchrun(2, "accelerate", "digits")
    assert f"trained on {3 * DIGITS} rows" in job.stdout, job.stderr
    assert flatten_lists(first[0]["moving"] + second[0]["moving"]) in ([0, 1, 2, 3], [7, 8, 9, 10])
    assert first[1] == second[1] and len(flatten_lists(first[1]["same"])) == DIGITS
    assert ["out of accelerator.prepare()" in record["refused"] for record in first[2:]] == [True, True]


def test_two_tensorflow_workers_share_each_epoch(example):
    cluster = {"worker": [f"127.0.0.1:{find_free_port()}" for _ in range(2)]}
    environments = [
        {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": n}})} for n in (0, 1)
    ]
    printed = run_concurrently([[sys.executable, EXAMPLES / "tensorflow_workers.py", "digits@1.0.0"]] * 2, environments)
    assert printed == [[f"epoch {epoch}: {DIGITS} rows, {DIGITS} different" for epoch in range(2)]] * 2


@pytest.mark.parametrize("name", ["torch_lightning.py", "keras_fit.py"])
def test_trainer_example_learns_digits(example, name):
    assert float(example(name).removeprefix("accuracy ")) > 0.85


def test_torchdata_example_resumes(example):
    assert example("torch_stateful.py") == f"320 rows, then {DIGITS - 320} more"


def test_jax_processes_find_their_ranks_and_agree_on_a_version(tmp_path):
    if not importlib.util.find_spec("jaxlib"):
        pytest.skip("install jax")
    write_numbered_rows(40)
    program, address = Path(__file__).with_name("jax_program.py"), f"127.0.0.1:{find_free_port()}"
    commands = [[sys.executable, program, address, str(rank), tmp_path / "opened"] for rank in range(2)]
    rows = [int(row) for [line] in run_concurrently(commands, [{"JAX_PLATFORMS": "cpu"}] * 2) for row in line.split()]
    assert sorted(rows) in (list(range(40)), list(range(100, 160)))
