"""A generator may overwrite one buffer for each item that it yields."""

import numpy as np
import pyarrow as pa

import mldpfs


def test_rows_that_share_an_array_and_a_dict_keep_their_values():
    def generate_rows():
        row = {"vector": np.zeros(2, np.int64), "nested": {"items": [0]}}
        for index in range(40):
            row["vector"][:] = row["nested"]["items"][0] = index
            yield row

    rows = mldpfs.open(mldpfs.write(generate_rows(), "rows")).to_arrow().to_pylist()
    assert rows == [{"vector": [index, index], "nested": {"items": [index]}} for index in range(40)]


def test_tables_that_share_an_array_keep_their_values():
    def generate_tables():
        values = np.zeros(2, np.int64)
        for index in range(5):
            values[:] = index
            yield pa.table({"value": values})

    table = mldpfs.open(mldpfs.write(generate_tables(), "tables")).to_arrow()
    assert table["value"].to_pylist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
