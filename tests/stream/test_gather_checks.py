"""Nulls in packed documents, and row indices outside their blocks."""

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.stream.loading.strided_gather import ArrayWithAddress, StridedGather


@pytest.mark.parametrize("eos", [None, 1])
@pytest.mark.parametrize("data_type", [pa.list_(pa.int32()), pa.large_list(pa.int32()), pa.list_(pa.int32(), 2)])
@pytest.mark.parametrize("document", [None, [7, None]])
def test_pack_rejects_selected_nulls_only(document, data_type, eos):
    mldpfs.write(pa.table({"id": [0, 1, 2], "tokens": pa.array([[5, 6], document, [8, 9]], data_type)}), "documents")
    pack = mldpfs.Pack("tokens", 6, eos=eos)
    for where in None, "id > 0":
        with pytest.raises(mldpfs.BadData, match=r"'tokens' has a null.*where="):
            list(mldpfs.Stream("documents", 1, pack=pack, where=where))
    [batch] = mldpfs.Stream("documents", 1, pack=pack, where="id != 1")
    assert batch["tokens"].tolist() == [[5, 6, 1, 8, 9, 1] if eos else [5, 6, 8, 9, 0, 0]]


def test_pack_rejects_block_of_only_null_documents():
    mldpfs.write({"tokens": [[5, 6]] * 100 + [None] * 1000}, "documents", block_size=400)
    with pytest.raises(mldpfs.BadData, match="'tokens' has a null"):
        next(iter(mldpfs.Stream("documents", 1, pack=mldpfs.Pack("tokens", 4))))


@pytest.mark.parametrize("row_index", [-1, 3, 1 << 40])
def test_gather_rejects_row_index_outside_its_block(row_index):
    arrays = [ArrayWithAddress(np.arange(10)), ArrayWithAddress(np.arange(3))]
    assert StridedGather(arrays, np.array([0, 1]), np.array([9, 2]))[:].tolist() == [9, 2]
    with pytest.raises(mldpfs.Corrupt, match=f"row index {row_index} is out of bounds for a block of 3 rows"):
        StridedGather(arrays, np.array([0, 1]), np.array([9, row_index]))


def test_gather_rejects_blocks_of_different_widths():
    with pytest.raises(mldpfs.Corrupt, match="different row types"):
        StridedGather(
            [ArrayWithAddress(np.zeros((4, 8))), ArrayWithAddress(np.zeros((4, 2)))], np.array([1]), np.array([3])
        )
