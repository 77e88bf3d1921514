"""Skipped rows and steps through PyTorch's workers and tf.data, and the state of a tf.data stream."""

from itertools import islice

import pytest
from torch.utils.data import DataLoader

import mldpfs
from mldpfs.loaders.tensorflow import make_dataset
from mldpfs.loaders.torch import StreamingDataLoader, StreamingDataset
from tests.stream.test_skipping import SKIP, make_rejecting_transform
from tests.support.rows import list_batch_ids, write_numbered_rows

pytestmark = pytest.mark.filterwarnings("ignore")

BAD_IDS = [1, 4, 5, 6, 7, 30]


def list_tensorflow_ids(dataset):
    return [batch["id"].numpy().tolist() for batch in dataset]


def list_skipped_indices(stream):
    return sorted(row["row_index"] for row in stream.get_skipped_rows())


def test_every_loader_skips_and_records_the_same_rows():
    ref, options = write_numbered_rows(40), {"transform": make_rejecting_transform(BAD_IDS), **SKIP}
    expected = list_batch_ids(mldpfs.Stream(ref, 4, **options))
    for make_loader in StreamingDataLoader, DataLoader:
        dataset = StreamingDataset(ref, 4, **options)
        loader = make_loader(dataset, batch_size=None, num_workers=2, persistent_workers=True)
        assert [list_batch_ids(loader), list_batch_ids(loader)] == [expected] * 2
        assert list_skipped_indices(dataset) == BAD_IDS
        assert (dataset.stats()["skipped_rows"], dataset.stats()["repeated_rows"]) == (12, 2)
    dataset = make_dataset(ref, 4, **options)
    assert list_tensorflow_ids(dataset) == expected
    assert list_skipped_indices(dataset.stream) == BAD_IDS and dataset.stream.stats()["skipped_rows"] == 6


def test_loader_counts_only_yielded_batches_and_limits_the_rate_of_all_workers():
    transform = make_rejecting_transform({0, 4, 8})
    dataset = StreamingDataset(write_numbered_rows(40), 4, transform=transform, on_error="skip", max_error_rate=0.05)
    loader = StreamingDataLoader(dataset, num_workers=2)
    batches = iter(loader)
    next(batches)
    assert list_skipped_indices(loader) == [0]
    with pytest.raises(mldpfs.BadData, match="3 of 40 rows"):
        list(batches)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_running_loader_follows_skip_steps(options):
    ref = write_numbered_rows(40)
    expected = list_batch_ids(mldpfs.Stream(ref, 4, shuffle=True))
    loader = StreamingDataLoader(StreamingDataset(ref, 4, shuffle=True), **options)
    batches = iter(loader)
    first_ids = list_batch_ids(islice(batches, 2))
    loader.skip_steps(5)
    assert first_ids + list_batch_ids(batches) == expected[:2] + expected[7:]


def test_tensorflow_state_counts_the_steps_of_the_whole_run():
    ref = write_numbered_rows(43)
    stream = mldpfs.Stream(ref, 8, shuffle=True)
    expected = [ids for _ in range(4) for ids in list_batch_ids(stream)]
    first = make_dataset(ref, 8, shuffle=True, epochs=None)
    list_tensorflow_ids(first.prefetch(4).take(3))
    second = make_dataset(ref, 8, shuffle=True, state=first.get_state(3), skip_steps=1)
    assert len(second) == 2 and list_tensorflow_ids(second) + list_tensorflow_ids(second) == expected[4:12]
    stream.load_state_dict(second.get_state(7))
    assert list_batch_ids(stream) == expected[8:12]
    third = make_dataset(ref, 8, shuffle=True, state=stream.state_dict())
    assert list_tensorflow_ids(third) == expected[12:18]
    assert third.get_state(14) == first.get_state(14)
    with pytest.raises(mldpfs.InvalidArgument, match="step=2 precedes step 3"):
        second.get_state(2)
    with pytest.raises(mldpfs.InvalidArgument, match="omit epoch=0 and step=1"):
        make_dataset(ref, 8, shuffle=True, state=first.get_state(3), step=1)


def test_loaders_resume_on_appended_rows_only_with_allow_changes():
    state = make_dataset(write_numbered_rows(40), 4, shuffle=True).get_state(3)
    seen = [id for ids in list_batch_ids(mldpfs.Stream("rows", 4, shuffle=True))[:3] for id in ids]
    ref = write_numbered_rows(20, start=40, append=True)
    with pytest.raises(mldpfs.InvalidArgument):
        make_dataset(ref, 4, shuffle=True, state=state)
    expected = list_tensorflow_ids(make_dataset(ref, 4, shuffle=True, state=state, allow_changes=True))
    assert sorted(seen + [id for ids in expected for id in ids]) == list(range(60))
    loader = StreamingDataLoader(StreamingDataset(ref, 4, shuffle=True), num_workers=2)
    loader.load_state_dict(state, allow_changes=True)
    assert list_batch_ids(loader) == expected
