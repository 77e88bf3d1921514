"""The number of CPU cores that this process may use, and its fraction of those that it shares."""

import os
import sys

# The number of ranks on this machine, from launchers that usually bind each rank to cores of its own.
_BINDING_LAUNCHER_VARIABLES = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "HOROVOD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def count_usable_cores() -> int:
    """Return the number of cores on which this process may run."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_allotted_cores() -> int:
    """Return the usable cores divided among this machine's ranks and this rank's DataLoader workers; at least 1."""
    core_count = count_usable_cores()
    if rank_count := _count_unbound_local_ranks():
        core_count //= rank_count
    elif rank_count := next(filter(None, map(_read_count, _BINDING_LAUNCHER_VARIABLES)), 0):
        core_count = min(core_count, (os.cpu_count() or 1) // rank_count)  # the affinity may already be divided
    torch_data = sys.modules.get("torch.utils.data")
    worker_info = torch_data and torch_data.get_worker_info()
    return max(1, core_count // (int(worker_info.num_workers) if worker_info else 1))


def _count_unbound_local_ranks() -> int:
    """Return the number of ranks that torchrun, Lightning or `spawn` started on this machine, or 0 if unknown."""
    if rank_count := _read_count("LOCAL_WORLD_SIZE"):
        return rank_count
    if os.environ.get("MASTER_ADDR") not in _LOOPBACK_HOSTS or any(map(_read_count, _BINDING_LAUNCHER_VARIABLES)):
        return 0
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    return _read_count("WORLD_SIZE")


def _read_count(name: str) -> int:
    """Return the first count in the variable `name`, or 0. Slurm writes counts as in `8(x2),4`."""
    text = os.environ.get(name, "").partition(",")[0].partition("(")[0]
    return int(text) if text.isdecimal() else 0
