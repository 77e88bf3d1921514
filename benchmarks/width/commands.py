"""The commands, each run as a subprocess. They share code with the Python calls, so one shape suffices."""

from __future__ import annotations

import json
import shlex
import signal
import subprocess
import sys
from functools import partial

import pyarrow.parquet as pq

import mldpfs
from benchmarks.width.calls import CALLS, Call, Job, Operation

_PROGRAM = [sys.executable, "-m", "mldpfs"]
_KFP_STEP = {
    "inputs": {"parameterValues": {"source": "rows.parquet", "ref": "new"}},
    "outputs": {
        "outputFile": "step.json",
        "artifacts": {name: {"artifacts": [{"name": name, "uri": name}]} for name in ("dataset", "summary", "metrics")},
    },
}

# A command's arguments, and the call that sets it up. Paths are relative to an empty directory.
_COMMAND_LINES = {
    "import rows.parquet new": None,
    "export data out.parquet": None,
    "ls": None,
    "resolve data": None,
    "show data": None,
    "head data": None,
    "log data": None,
    "search data": None,
    "describe data --tag wide": None,
    "upsert few.parquet data": None,
    "delete data --where label=7": None,
    "add-column data next label+1": None,
    "drop-column data label": None,
    "diff data@1.0.0 data": "upsert, 10",
    "annotate data:grades labels.parquet": None,
    "split data:sides train=9 eval=1": None,
    "package bundle data data:grades": "annotate",
    "query \"SELECT count(*) FROM 'data'\"": None,
    "index data label": None,
    "compact data --sort-by label": None,
    "publish data": "draft, 10 puts and gets",
    "archive data": None,
    "restore data": "archive",
    "purge data@1.0.0 --yes": None,
    "erase data --key 1 --yes --wait 0": None,
    "gc --wait 0": None,
    "terms data --licence CC0-1.0": None,
    "audit data": None,
    "lineage data": None,
    "prefetch data": None,
    "verify data": None,
    "cache info": None,
    "cache clear": None,
    "doctor": None,
    "status": None,
    f"kfp import {shlex.quote(json.dumps(_KFP_STEP))}": None,
    "bench data --seconds 0.02 --no-mount": None,
}


def _run_command(job: Job, line: str) -> None:
    process = subprocess.run(_PROGRAM + shlex.split(line), cwd=job.scratch, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr or process.stdout)


def _prepare_command(line: str, job: Job) -> Operation:
    """Run the set-up call of `line`, write its input files, and return the operation that runs it."""
    if setup_call := _COMMAND_LINES[line]:
        CALLS[setup_call].prepare(job)()
    inputs = {"rows": lambda: job.rows, "few": job.build_new_rows, "labels": job.build_labels}
    for name, build_table in inputs.items():
        if f"{name}.parquet" in line:
            pq.write_table(build_table(), job.scratch / f"{name}.parquet")
    return partial(_run_command, job, line)


def _mount_and_unmount(job: Job) -> None:
    _run_command(job, "mount data mounted")
    job.add_daemon_cpu_time(mldpfs.mounts(job.scratch / "mounted")[0]["pid"])
    _run_command(job, "unmount mounted")


def _serve_until_ready(job: Job) -> None:
    with subprocess.Popen([*_PROGRAM, "serve", "--port", "0"], stdout=subprocess.PIPE) as server:
        url = server.stdout.readline()
        server.send_signal(signal.SIGKILL)
    if not url:
        raise RuntimeError("the server did not start")


def _get_command_name(line: str) -> str:
    return line if line.startswith("cache") else line.split()[0]


_PREPARERS = {
    **{_get_command_name(line): partial(_prepare_command, line) for line in _COMMAND_LINES},
    "mount, unmount": lambda job: partial(_mount_and_unmount, job),
    "serve": lambda job: partial(_serve_until_ready, job),
}
COMMANDS = {f"mldpfs {name}": Call(prepare, ("plain",), writes=True) for name, prepare in _PREPARERS.items()}
