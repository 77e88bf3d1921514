"""DataLoader workers that cannot allocate shared memory."""

import resource

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import mldpfs
from mldpfs.loaders.torch import MapDataset, StreamingDataLoader, StreamingDataset

VALUES = np.arange(4 * 100_000, dtype=np.float32).reshape(4, -1)


def set_file_size_limit(worker_id):
    """Make large allocations in /dev/shm fail, as they do when it is full."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def extract_bfloat16(batch):
    return batch["x"].bfloat16()


@pytest.mark.parametrize("loader_name", ["streaming", "plain", "map"])
def test_batches_arrive_without_shared_memory(loader_name):
    ref = mldpfs.write({"x": VALUES}, "wide")
    options = {"num_workers": 1, "worker_init_fn": set_file_size_limit, "timeout": 30}
    if loader_name == "map":
        loader = DataLoader(MapDataset(ref, transform=extract_bfloat16), None, sampler=[[0, 1], [2, 3]], **options)
    else:
        loader_class = StreamingDataLoader if loader_name == "streaming" else DataLoader
        loader = loader_class(StreamingDataset(ref, 2, transform=extract_bfloat16), None, **options)
    assert torch.equal(torch.cat(list(loader)), torch.from_numpy(VALUES).bfloat16())
