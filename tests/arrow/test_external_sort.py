import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from mldpfs.arrow.external_sort import ExternalSorter


@given(st.lists(st.lists(st.none() | st.integers(0, 20), max_size=40), max_size=10), st.integers(1, 2000))
def test_sorting_is_stable_however_often_it_spills(batches, run_bytes):
    sorter, rows = ExternalSorter(["value"], run_bytes), []
    for values in batches:
        batch = [{"value": value, "index": len(rows) + index} for index, value in enumerate(values)]
        sorter.add(pa.Table.from_pylist(batch, pa.schema({"value": pa.int8(), "index": pa.int64()})))
        rows += batch
    actual = [row for table in sorter.iter_sorted() for row in table.to_pylist()]
    assert actual == sorted(rows, key=lambda row: (row["value"] is None, row["value"] or 0))
