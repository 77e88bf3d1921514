"""A new iteration of an endless mixture continues after the last batch that the loader yielded."""

from itertools import islice

import pytest
from torch.utils.data import DataLoader

import mldpfs
from mldpfs.loaders.tensorflow import make_dataset
from mldpfs.loaders.torch import StreamingDataLoader, StreamingDataset
from tests.support.rows import write_numbered_rows

pytestmark = pytest.mark.filterwarnings("ignore")

LOADERS = {
    "streaming": lambda mixture: StreamingDataLoader(StreamingDataset(mixture, 4), num_workers=2),
    "plain": lambda mixture: DataLoader(StreamingDataset(mixture, 4), None, num_workers=2),
    "persistent": lambda mixture: DataLoader(
        StreamingDataset(mixture, 4), None, num_workers=2, persistent_workers=True
    ),
    "tensorflow": lambda mixture: make_dataset(mixture, 4),
}


@pytest.mark.parametrize("loader_name", LOADERS)
def test_new_iteration_continues(loader_name):
    mixture = mldpfs.Mix({write_numbered_rows(100): 1}, endless=True)
    loader = LOADERS[loader_name](mixture)
    ids = [id for _ in range(3) for batch in islice(loader, 3) for id in batch["id"].numpy().tolist()]
    assert ids == list(range(36))
