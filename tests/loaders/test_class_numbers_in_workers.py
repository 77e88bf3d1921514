"""Class numbers in DataLoader workers and in MapDataset."""

from itertools import islice

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import mldpfs
from mldpfs.loaders.torch import MapDataset, StreamingDataLoader, StreamingDataset

pytestmark = pytest.mark.filterwarnings("ignore")


def read_labels(loader):
    return [batch["label"].tolist() for batch in loader]


@pytest.mark.parametrize("loader_class", [StreamingDataLoader, DataLoader])
def test_persistent_workers_adopt_class_numbers_of_loaded_state(loader_class):
    mldpfs.write({"label": ["dog", "cat"]}, "pets")
    state = mldpfs.Stream("pets", 2, encode={"label": ["dog", "cat"]}).state_dict()
    mldpfs.write({"label": ["ant"]}, "pets", append=True)
    dataset = StreamingDataset("pets", 2, encode="label")
    loader = loader_class(dataset, None, num_workers=1, persistent_workers=True)
    assert read_labels(loader) == [[1, 0], [2]]
    dataset.load_state_dict(state)
    assert read_labels(loader) == [[0, 1]]


@pytest.mark.parametrize("persistent", [False, True])
def test_class_numbers_restored_in_workers_last_beyond_the_epoch(persistent):
    mldpfs.write({"label": ["dog", "cat", "dog", "dog"]}, "pets")

    def make_loader(encode):
        dataset = StreamingDataset("pets", 1, encode=encode)
        return StatefulDataLoader(dataset, batch_size=None, num_workers=1, persistent_workers=persistent)

    saved, resumed = make_loader({"label": ["dog", "cat"]}), make_loader("label")
    list(islice(saved, 1))
    resumed.load_state_dict(saved.state_dict())
    assert read_labels(resumed) == [[1], [0], [0]]
    assert read_labels(resumed) == [[0], [1], [0], [0]]


def test_worker_state_has_pinned_keys():
    mldpfs.write({"label": [1, 2, 3, 4]}, "pets")
    loader = StatefulDataLoader(StreamingDataset("pets", 2), batch_size=None, num_workers=1)
    list(islice(loader, 1))
    state = loader.state_dict()["_snapshot"]["_worker_snapshots"]["worker_0"]["dataset_state"]
    assert state == mldpfs.Stream("pets", 2).state_dict() | {"taken": 1, "turn": "1 workers, 1 x 2 of 2"}


def test_map_dataset_keeps_class_numbers_after_append_and_filter():
    mldpfs.write({"label": ["dog", "cat"]}, "pets")
    mldpfs.write({"label": ["ant"]}, "pets", append=True)
    assert MapDataset("pets", encode="label")[:]["label"].tolist() == [1, 0, 2]
    assert MapDataset("pets", encode="label", where="label != 'cat'")[:]["label"].tolist() == [1, 2]
    assert MapDataset("pets", encode={"label": ["ant", "dog", "cat"]})[:]["label"].tolist() == [1, 2, 0]
