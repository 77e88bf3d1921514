"""What a stream downloads, and how it handles faults of the store."""

from itertools import islice

import pytest

from mldpfs import Stream
from mldpfs.cache.disk import DiskCache
from mldpfs.errors import Corrupt
from tests.support.rows import flatten_lists, list_batch_ids, make_blob, write_blob_rows

SIZE = 5000


def verify_batches(batches):
    for batch in batches:
        assert batch["data"] == [make_blob(row) for row in batch["id"]]
        yield batch


def test_second_epoch_fetches_nothing_and_works_offline(s3_store, proxy):
    ref = write_blob_rows(200, f"{s3_store}/blobs")
    stream = Stream(ref, 16, True)
    assert sorted(flatten_lists(list_batch_ids(verify_batches(stream)))) == list(range(200))
    assert stream.stats()["fetched_over_share"] == pytest.approx(1, abs=0.05)
    proxy.clear_requests()
    assert len(list(stream)) == len(stream) and not proxy.requests
    proxy.start_outage()
    offline = Stream(ref, 16, True)
    assert sorted(flatten_lists(list_batch_ids(verify_batches(offline)))) == list(range(200))
    stats = offline.stats()
    assert (stats["hit_rate"], stats["rows"], stats["bytes"]["store"]) == (1, 200, 0) and stats["waited_seconds"] > 0


def test_stream_fetches_only_required_objects(s3_store, tmp_path):
    ref, total = write_blob_rows(1400, f"{s3_store}/blobs"), 1400 * SIZE

    def make_cold_stream(name, **options):
        return Stream(ref, 8, True, cache_dir=tmp_path / name, **{"rank": 1, "world_size": 4, **options})

    def measure_fetched_bytes(stream):
        list(stream)
        return stream.stats()["bytes"]["store"]

    assert total / 4 < measure_fetched_bytes(make_cold_stream("share")) < 1.25 * total / 4
    assert measure_fetched_bytes(make_cold_stream("labels", columns=["id"])) < total / 100
    assert measure_fetched_bytes(make_cold_stream("few", where="id % 20 = 0", rank=0, world_size=1)) < 1.4 * total / 20
    late = make_cold_stream("late", rank=0, world_size=1)
    late.load_state_dict({**late.state_dict(), "position": 1320})
    assert measure_fetched_bytes(late) < total / 3


@pytest.mark.parametrize("cache_size", [200 * SIZE // 2, 0])
def test_stream_respects_small_cache_limit(s3_store, cache_size):
    ref, cache = write_blob_rows(1000, f"{s3_store}/blobs"), DiskCache()
    cache.clear()
    train, evaluation = (Stream(ref, 20, shuffle, cache_size=cache_size) for shuffle in (True, False))
    yielded_ids = []
    for step, batch in enumerate(verify_batches(train)):
        yielded_ids += batch["id"].tolist()
        if step == 20:
            assert flatten_lists(list_batch_ids(verify_batches(islice(evaluation, 3)))) == list(range(60))
        # A listing made during a rename can count that file twice.
        assert min(cache.measure_usage()[1] for _ in range(3)) <= cache_size
    assert sorted(yielded_ids) == list(range(1000))


def test_stream_retries_network_faults_in_mid_epoch(s3_store, proxy):
    stream = Stream(write_blob_rows(600, f"{s3_store}/blobs"), 10, True, lanes=1, window=4)
    batches = verify_batches(stream)
    yielded_ids = list_batch_ids(islice(batches, 2))
    faults = [
        fault(method="GET", times=4) for fault in (proxy.inject_reset, proxy.inject_truncation, proxy.inject_error)
    ]
    assert sorted(flatten_lists(yielded_ids + list_batch_ids(batches))) == list(range(600))
    assert [fault.hits for fault in faults] == [4, 4, 4]


def test_overwritten_dataset_is_not_read_from_stale_cache(store):
    list(Stream(write_blob_rows(20), 20))
    write_blob_rows(20, size=SIZE + 1)
    assert {len(cell) for batch in Stream("blobs", 20) for cell in batch["data"]} == {SIZE + 1}


def test_corruption_error_names_object_and_rows(isolation):
    ref = write_blob_rows(60)
    pack = max((isolation / "store" / "objects").glob("*/*"), key=lambda path: path.stat().st_size)
    pack.write_bytes(pack.read_bytes()[:-1] + b"?")
    with pytest.raises(Corrupt, match=f"{pack.name}.*rows [0-9]+ to"):
        list(verify_batches(Stream(ref, 4)))
