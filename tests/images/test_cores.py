"""The division of a machine's cores among ranks and DataLoader workers."""

import os

import pytest
from torch.utils.data import DataLoader

from mldpfs.images.cores import count_allotted_cores


def set_core_counts(monkeypatch, usable_count):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(usable_count), raising=False)


@pytest.mark.parametrize(
    ("variables", "usable_count", "expected"),
    [
        ({}, 64, 64),
        ({"LOCAL_WORLD_SIZE": "8", "WORLD_SIZE": "32"}, 32, 4),
        ({"LOCAL_WORLD_SIZE": "8"}, 2, 1),
        ({"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "4"}, 64, 16),
        ({"MASTER_ADDR": "node-1", "WORLD_SIZE": "4"}, 64, 64),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 64, 16),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4"}, 6, 6),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4"}, 64, 8),
    ],
)
def test_ranks_divide_cores(monkeypatch, variables, usable_count, expected):
    set_core_counts(monkeypatch, usable_count)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert count_allotted_cores() == expected


def test_workers_divide_their_ranks_cores(monkeypatch):
    set_core_counts(monkeypatch, 64)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    loader = DataLoader([0], num_workers=2, collate_fn=lambda _: count_allotted_cores(), multiprocessing_context="fork")
    assert list(loader) == [8]
