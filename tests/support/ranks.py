"""Running a program as the ranks of a gloo job on the loopback interface."""

import os
import subprocess
import sys
from contextlib import contextmanager

from tests.support.minio import find_free_port


@contextmanager
def start_ranks(world_size, *arguments):
    """Start `python *arguments` once for each rank, and kill the processes that remain at the end of the block."""
    environment = os.environ | {
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    processes = [
        subprocess.Popen([sys.executable, *arguments], env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(world_size)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()
