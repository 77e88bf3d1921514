"""Transforms in MapDataset."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import mldpfs
from mldpfs.loaders.torch import MapDataset, StreamingDataset


@pytest.fixture
def photos():
    files = [io.BytesIO() for _ in range(4)]
    for seed, file in enumerate(files):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (20, 30, 3), np.uint8)).save(file, "PNG")
    return mldpfs.write({"id": [0, 1, 2, 3], "data": [file.getvalue() for file in files]}, "photos")


@pytest.mark.parametrize("transform", [mldpfs.Images(size=8), [dict, mldpfs.Images(size=8)]])
def test_images_match_those_of_a_stream(photos, transform):
    [expected] = (batch["data"] for batch in StreamingDataset(photos, 4, transform=transform))
    dataset = MapDataset(photos, transform=transform)
    assert torch.equal(dataset[2]["data"], expected[2])
    assert torch.equal(dataset[[3, 0]]["data"], expected[[3, 0]])
    assert torch.equal(next(iter(DataLoader(dataset, 4)))["data"], expected)


def test_random_crops_follow_the_torch_seed(photos):
    dataset = MapDataset(photos, transform=mldpfs.Images(size=8, crop="random"))
    torch.manual_seed(0)
    first, second = dataset[:]["data"], dataset[:]["data"]
    torch.manual_seed(0)
    assert torch.equal(dataset[:]["data"], first) and not torch.equal(first, second)


def test_transform_gets_stored_row_indices(photos):
    dataset = MapDataset(photos, where="id >= 2", transform=lambda row, rows: (int(row["id"]), rows))
    assert dataset.__getitems__([1, 0]) == [(3, 3), (2, 2)]
