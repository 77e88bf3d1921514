"""The mappings of a mixture with many sources are bounded."""

from pathlib import Path

import numpy as np
import pytest

import mldpfs

SOURCE_COUNT = 40
BLOCK_ROW_COUNT = 8192
MAPS_PATH = Path("/proc/self/maps")


@pytest.mark.skipif(not MAPS_PATH.exists(), reason="needs /proc/self/maps")
def test_consumed_blocks_of_a_mixture_are_unmapped(tmp_path):
    store = str(tmp_path / "store")
    values = np.random.default_rng(0).integers(0, 1 << 63, 12 * BLOCK_ROW_COUNT)
    refs = [mldpfs.write({"x": values}, "data", block_size=8 * BLOCK_ROW_COUNT, store=store)]
    refs += [mldpfs.describe("data", f"copy {index}", store=store) for index in range(1, SOURCE_COUNT)]
    mix = mldpfs.Mix(dict.fromkeys(map(str, refs), 1), endless=True)
    stream = mldpfs.Stream(mix, 4 * BLOCK_ROW_COUNT, store=store, cache_dir=str(tmp_path / "cache"))
    mapping_counts = []
    for _ in zip(range(50), stream):
        mapping_counts.append(MAPS_PATH.read_text().count(str(tmp_path)))
    # By batch 30, each source has loaded enough segments to fill its table's cache of 4.
    assert SOURCE_COUNT <= np.median(mapping_counts[30:]) <= 3 * SOURCE_COUNT
