import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mldpfs.runtime.bounded_cache import BoundedCache
from mldpfs.runtime.single_flight import SingleFlight


def test_concurrent_callers_share_one_load():
    cache, loaded_keys, barrier = BoundedCache(100), [], threading.Barrier(8)

    def load(key):
        loaded_keys.append(key)
        threading.Event().wait(0.005)
        return str(key)

    def read_all(_):
        barrier.wait()
        return [cache.get_or_load(key, load) for key in range(20)]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(read_all, range(8))) == [list(map(str, range(20)))] * 8
    assert loaded_keys == list(range(20))


def test_failed_load_is_not_cached():
    loads = SingleFlight()
    with pytest.raises(ZeroDivisionError):
        loads.run("key", lambda: 1 / 0)
    assert "key" not in loads
    assert loads.run("key", lambda: 1) == 1


def test_cache_evicts_oldest_and_retains_newest_even_if_oversized():
    cache = BoundedCache(5, len)
    for text in ("aa", "bb", "cc"):
        cache.put(text, text)
    assert [cache.peek(text) for text in ("aa", "bb", "cc")] == [None, "bb", "cc"]
    cache.put("large", "x" * 9)
    assert (cache.peek("cc"), cache.total_size) == (None, 9)
