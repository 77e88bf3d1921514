"""A temporary PostgreSQL server on a private Unix socket."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.support.waiting import wait_until


class Postgres(NamedTuple):
    url: str
    data_directory: Path


def find_programs():
    """Return the directory of `initdb` and `postgres`, which Debian does not put on PATH, or None."""
    candidates = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
    return next((Path(path).resolve().parent for path in candidates if path), None)


@contextmanager
def run_postgres():
    """Yield the URL and data directory of a new, empty server."""
    programs = find_programs()
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    with tempfile.TemporaryDirectory(prefix="mldpfs-pg-") as directory:
        if user:
            shutil.chown(directory, user)
        data = Path(directory, "data")

        options = {"user": user, "cwd": directory, "stdout": subprocess.DEVNULL}
        initdb = [programs / "initdb", "-D", data, "--no-sync", "--auth=trust", "--username=mldpfs", "--no-locale"]
        subprocess.run([*initdb, "--encoding=UTF8"], check=True, **options)
        command = [programs / "postgres", "-D", data, "-k", directory, "-c", "listen_addresses="]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as server:
            try:
                wait_until(
                    lambda: subprocess.run([programs / "pg_isready", "-h", directory], **options).returncode == 0
                )
                yield Postgres(f"postgresql://mldpfs@/postgres?host={directory}", data)
            finally:
                server.send_signal(signal.SIGQUIT)
