"""The rank of this process, and the key-value store of its job. Uses only frameworks that are already imported."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mldpfs.errors import InvalidArgument

# SLURM_NTASKS is also set in a batch script's single process, which must read everything. Slurm's variables
# come last, because another launcher may use `srun` to start one agent on each machine.
_RANK_AND_SIZE_VARIABLES = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PALS_RANKID", "PMI_SIZE"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]
_RANK_ONLY_VARIABLES = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID")  # their launchers may export no world size
_POLL_SECONDS = 0.02
_JAX_POLL_MS = 500
_JAX_TIMEOUT_MS = 60_000


class RankInfo(NamedTuple):
    """A process's data-parallel rank, and the number of ranks."""

    rank: int
    world_size: int


def detect_rank() -> RankInfo:
    """Return the rank from torch.distributed, JAX or a launcher's variables; rank 0 of 1 if there is none."""
    if distributed := _get_torch_distributed():
        return RankInfo(distributed.get_rank(), distributed.get_world_size())
    if _get_jax_client():
        return RankInfo(sys.modules["jax"].process_index(), sys.modules["jax"].process_count())
    for names in _RANK_AND_SIZE_VARIABLES:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank and size:
            if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
                raise InvalidArgument(
                    f"{names[0]}={rank} and {names[1]}={size} are invalid: set them to integers with 0 <= rank < size"
                )
            return RankInfo(int(rank), int(size))
    for name in _RANK_ONLY_VARIABLES:
        if os.environ.get(name, "") not in ("", "0"):
            raise InvalidArgument(
                f"{name}={os.environ[name]} is set, but no variable gives the number of ranks: "
                "pass rank and world_size, or set RANK and WORLD_SIZE"
            )
    return RankInfo(0, 1)


def has_several_ranks() -> bool:
    """Return whether a launcher started this process as one of several, even if their number is unknown."""
    try:
        return detect_rank().world_size > 1
    except InvalidArgument:
        return True


def has_key_value_store() -> bool:
    """Return whether the ranks share a key-value store, through torch.distributed or JAX."""
    return bool(_get_torch_distributed() or _get_jax_client())


def set_if_absent(key: str, value: str) -> str:
    """Set `key` unless another rank has, and return its value. This does not wait for other ranks."""
    key = f"mldpfs/{key}"
    if distributed := _get_torch_distributed():
        return str(distributed.distributed_c10d._get_default_store().compare_set(key, "", value).decode())
    with suppress(RuntimeError):  # another rank was first
        _get_jax_client().key_value_set(key, value)
    return str(_get_jax_client().blocking_key_value_get(key, _JAX_TIMEOUT_MS))


def wait_for_keys(keys: Sequence[str], timeout_seconds: float, cancel_key: str | None = None) -> bool:
    """Return whether all `keys` get a value within `timeout_seconds`. Stop waiting once `cancel_key` has one."""
    deadline = time.monotonic() + timeout_seconds
    while not _has_keys(keys):
        if time.monotonic() > deadline or (cancel_key and _has_keys([cancel_key])):
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _has_keys(keys: Sequence[str]) -> bool:
    keys = [f"mldpfs/{key}" for key in keys]
    if distributed := _get_torch_distributed():
        return bool(distributed.distributed_c10d._get_default_store().check(keys))
    try:
        for key in keys:
            _get_jax_client().blocking_key_value_get(key, _JAX_POLL_MS)
    except RuntimeError:  # the deadline has passed
        return False
    return True


def _get_jax_client() -> Any:
    """Return the client, or None before `jax.distributed.initialize()`. JAX's public API would claim the GPUs."""
    module = sys.modules.get("jax._src.distributed")
    return module and module.global_state.client


def _get_torch_distributed() -> Any:
    """Return `torch.distributed` if a process group is initialized, or else None."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None
