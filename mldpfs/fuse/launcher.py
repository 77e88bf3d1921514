"""Starts the mount daemon. This module must stay fast to import."""

import os
import pickle
import subprocess
import sys
import threading
from typing import Any, NamedTuple

from mldpfs.fuse.mount_table import MountError


class MountRequest(NamedTuple):
    """The arguments of one mount, which are pickled for the daemon."""

    ref: str
    directory: str  # absolute, without symbolic links
    settings: dict[str, Any]
    split: str | None = None
    where: str | None = None
    prefetch: bool = False
    allow_other: bool = False


def start_daemon(request: MountRequest) -> str:
    """Start a daemon and return the pinned reference once the view is mounted, by it or by an earlier daemon.

    The daemon is a new interpreter, not a fork, because the caller may hold threads, a GPU and much memory. The request
    is sent through a pipe, because it may contain credentials.
    """
    daemon = subprocess.Popen(
        [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; from mldpfs.fuse.daemon import main; main()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # or importing NumPy starts a thread for each core
    )
    assert daemon.stdin and daemon.stdout
    try:
        with daemon.stdin, daemon.stdout:
            daemon.stdin.write(pickle.dumps(request))
            daemon.stdin.close()
            response = daemon.stdout.read()
    except BaseException:
        daemon.terminate()
        raise
    finally:
        threading.Thread(target=daemon.wait, name="mldpfs-reaper", daemon=True).start()
    result = pickle.loads(response) if response else MountError("the daemon ended before the mount was ready")
    if isinstance(result, Exception):
        raise result
    return str(result)
