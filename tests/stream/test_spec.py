"""The order against a row-by-row implementation of docs/format.md, and how well it mixes classes."""

import re
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import mldpfs
from mldpfs.stream.order.shuffle import ShuffleParameters
from tests.stream.test_order import compute_row_order

SPEC = {}
exec(re.search(r"def permute.*?(?=```)", (Path(__file__).parents[2] / "docs/format.md").read_text(), re.S)[0], SPEC)


def hash_index(index, *parts):
    value = (index * 0x9E3779B97F4A7C15 + xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode())) % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def compute_specified_order(counts, seed, lanes, width, epoch):
    blocks = sorted((b for b, count in enumerate(counts) if count), key=lambda b: hash_index(b, "blocks", seed, epoch))
    rows = iter([(block, sum(counts[:block]) + row) for block in blocks for row in range(counts[block])])
    total, lane_orders, number = sum(counts), [], 0
    ramp = next(2**k - 1 for k in range(32) if 2**k >= width) if epoch == 0 and len(blocks) > 32 else 0
    for lane in range(lanes):
        lane_rows = islice(rows, total // lanes + (lane < total % lanes))
        pieces = [[row for _, row in piece] for _, piece in groupby(lane_rows, lambda entry: entry[0])][
            :: -1 if lane % 2 else 1
        ]
        windows = []
        for n, piece in enumerate(pieces):
            is_boundary = n == ramp or (n - ramp + lane * width // (2 * lanes)) % width == 0
            opens = (n + 1).bit_count() == 1 if n < ramp else is_boundary and len(pieces) - n >= width / 2
            if n == 0 or (opens and len(blocks) > min(width, 32)):
                windows.append([])
            windows[-1] += piece
        lane_orders.append([])
        for window in windows:
            key = hash_index(number, "rows", seed, epoch) % 2**32
            lane_orders[-1] += [window[SPEC["permute"](index, len(window), key)] for index in range(len(window))]
            number += 1
    return [lane_orders[position % lanes][position // lanes] for position in range(total)]


@settings(max_examples=40)
@given(st.sampled_from([3, 32, 33, 90]), st.integers(0, 99), st.integers(1, 7), st.integers(1, 40), st.integers(0, 1))
def test_order_matches_specification(blocks, seed, lanes, width, epoch):
    counts = [1, *np.random.default_rng(seed).integers(seed % 2, 20, blocks - 1).tolist()]
    actual = compute_row_order(counts, ShuffleParameters(seed, lanes, width), epoch).tolist()
    assert actual == compute_specified_order(counts, seed, lanes, width, epoch)


def test_imported_directory_of_1000_classes_mixes_well(tmp_path):
    for label in range(1000):
        (tmp_path / f"{label:03}").mkdir()
        for number in range(13):
            (tmp_path / f"{label:03}" / str(number)).touch()
    ref = mldpfs.import_data(tmp_path, "classes", pattern="{label}/*", block_size=2000)
    ideal = 1000 * (1 - 0.999**64)
    for world_size in 1, 8, 64:
        stream = mldpfs.Stream(ref, 64, True, columns=["label"], rank=world_size - 1, world_size=world_size)
        assert stream.engine.inputs.sources[0].block_count > 100
        assert min(len(set(batch["label"])) for batch in islice(stream, 2)) > 0.8 * ideal


@pytest.mark.parametrize("world_size", [1, 8])
def test_sorted_table_in_hash_order_mixes_well(world_size):
    ref = mldpfs.write({"label": np.arange(8000) // 8, "id": np.arange(8000)}, "t", block_size=1000, hash_order=True)
    batches = islice(mldpfs.Stream(ref, 64, True, rank=0, world_size=world_size), 10)
    assert min(len(set(batch["label"].tolist())) for batch in batches) > 50
