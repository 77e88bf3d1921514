"""A fork server that imports a module once and forks for each call, so that measurements exclude import time."""

from __future__ import annotations

import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from tests.support.minio import NO_USAGE_REPORTS

ROOT = Path(__file__).resolve().parent.parent
CALL_TIMEOUT_SECONDS = 900


def build_clean_environment() -> dict[str, str]:
    """Return `os.environ` without the user's stores and credentials, and with usage reporting disabled."""
    # Without bytecode on disk, each start compiles PyTorch anew.
    excluded_prefixes = ("PYTHONDONTWRITEBYTECODE", "AWS_", "MLDPFS_", "FSSPEC_", "RCLONE_", "LIGHTNING_", "SSL_CERT_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}
    return environment | NO_USAGE_REPORTS | {"AWS_EC2_METADATA_DISABLED": "true"}


class ForkServer(AbstractContextManager):
    def __init__(self, python: Path, log: Path) -> None:
        self._log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a") as log_file:
            self._process = subprocess.Popen(
                [python, "-m", "benchmarks.processes"],
                cwd=ROOT,
                env=build_clean_environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                text=True,
                bufsize=1,
            )

    def call(self, function: str, env: dict[str, str], arguments: dict[str, Any]) -> Any:
        with suppress(BrokenPipeError):
            print(json.dumps([function, env, arguments], default=str), file=self._process.stdin)
        response = json.loads(self._process.stdout.readline() or "{}")
        if "result" not in response:
            raise RuntimeError(response.get("error", f"the process died or timed out; see {self._log}"))
        return response["result"]

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.communicate()


def _serve_requests() -> None:
    """Read JSON requests from stdin, run each in a forked child, and write the responses to stdout."""
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what libraries print goes to the log
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for line in sys.stdin:
        function, env, arguments = json.loads(line)
        module_name, name = function.split(":")
        try:
            target = getattr(importlib.import_module(module_name), name)
        except Exception:
            print(json.dumps({"error": traceback.format_exc()}), file=responses)
            continue
        gc.freeze()  # prevents the first garbage collection in each child from copying every page
        read_fd, write_fd = os.pipe()
        child_pid = os.fork()
        if child_pid == 0:
            _run_in_child(target, env, arguments, write_fd)
        os.close(write_fd)
        try:
            os.waitpid(child_pid, 0)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child_pid, signal.SIGKILL)  # includes its workers, which would slow the next side
        with os.fdopen(read_fd) as pipe:
            print(pipe.read() or "{}", file=responses)


def _run_in_child(target: Callable[..., Any], env: dict[str, str], arguments: dict[str, Any], pipe: int) -> None:
    """Call `target`, write its result or traceback to `pipe` as JSON, and exit the process."""
    try:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.alarm(CALL_TIMEOUT_SECONDS)
        os.environ.update(env)
        os.write(pipe, json.dumps({"result": target(**arguments)}).encode())
    except BaseException:
        os.write(pipe, json.dumps({"error": traceback.format_exc()[-3000:]}).encode())
    finally:
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _serve_requests()
