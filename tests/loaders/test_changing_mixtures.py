"""Mixtures that continue and change, in a DataLoader's workers."""

from itertools import islice

import pytest
from torch.utils.data import DataLoader

from mldpfs import Mix, Stream
from mldpfs.loaders.torch import StreamingDataLoader, StreamingDataset
from tests.support.rows import list_batch_ids, write_numbered_rows


def test_persistent_workers_follow_a_resume_with_changes():
    first, second = write_numbered_rows(200, "a"), write_numbered_rows(200, "b", start=1000)
    earlier = Stream(Mix({first: 1}, endless=True), 8, True)
    list(islice(earlier, 5))
    mix = Mix({second: 1, first: 2}, schedule={9: {second: 1}}, endless=True)
    expected = Stream(mix, 8, True)
    expected.load_state_dict(earlier.state_dict(), allow_changes=True)
    loader = StreamingDataLoader(
        StreamingDataset(mix, 8, True, source_column="source"), num_workers=2, persistent_workers=True
    )
    next(iter(loader))
    loader.load_state_dict(earlier.state_dict(), allow_changes=True)
    batches = [*islice(loader, 3), *islice(loader, 4)]
    assert list_batch_ids(batches) == list_batch_ids(islice(expected, 7))
    assert batches[-1]["source"] == ["b"] * 8 and loader.state_dict() == expected.state_dict()


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_endless_mixture_continues_in_a_plain_data_loader(persistent_workers):
    mix = Mix({write_numbered_rows(200, "a"): 1}, endless=True)
    loader = DataLoader(StreamingDataset(mix, 8, True), None, num_workers=2, persistent_workers=persistent_workers)
    batches = [batch for _ in range(3) for batch in islice(loader, 3)]
    assert list_batch_ids(batches) == list_batch_ids(islice(Stream(mix, 8, True), 9))
