"""Every operation that takes keys converts them alike."""

from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner

import mldpfs
from mldpfs import InvalidArgument
from mldpfs.cli import main


def call_draft(method, keys):
    with mldpfs.draft("t") as draft:
        return getattr(draft, method)(keys)


BULK_OPERATIONS = [
    lambda keys: mldpfs.delete("t", keys=keys),
    lambda keys: mldpfs.erase("t", keys),
    lambda keys: call_draft("delete", keys),
]
LOOKUPS = [lambda key: mldpfs.open("t").get(key), lambda key: call_draft("get", key)]


@pytest.mark.parametrize(
    ("column", "keys"),
    [
        ([0, 1], [False, True]),
        ([0, 1], np.array([False, True])),
        ([0, 1], pd.Series([False, True])),
        ([0, 1], pa.array([False, True])),
        ([0, 1], [True, 0]),
        ([0, 1], [1.0]),
        ([0, 1], [None]),
        ([0, 1], ["0x1"]),
        ([0, 1], [date(1970, 1, 2)]),
        (["1", "true"], [1]),
        (["1", "true"], [True]),
        (["1", "true"], [b"1"]),
        ([date(1970, 1, 2)], [1]),
        ([date(2020, 1, 1)], [datetime(2020, 1, 1, 12)]),
        ([datetime(2020, 1, 1)], [datetime(2020, 1, 1, tzinfo=UTC)]),
    ],
)
def test_key_of_another_type_is_rejected_everywhere(column, keys):
    ref = mldpfs.write({"id": column}, "t", key="id")
    for operation, argument in [
        *((change, keys) for change in BULK_OPERATIONS),
        *((lookup, keys[0]) for lookup in LOOKUPS),
    ]:
        with pytest.raises(InvalidArgument, match="key"):
            operation(argument)
    assert mldpfs.open("t").ref == ref == mldpfs.publish("t")


@pytest.mark.parametrize("keys", [pd.DataFrame({"id": ["a"]}), pa.table({"id": ["a"]}), {"id": "a"}])
def test_column_names_are_not_taken_as_keys(keys):
    mldpfs.write({"id": ["id", "a"]}, "t", key="id")
    for operation in BULK_OPERATIONS:
        with pytest.raises(InvalidArgument, match="1-D sequence"):
            operation(keys)


@pytest.mark.parametrize(
    "column",
    [
        pa.array([2**64 - 1 - index for index in range(5)], pa.uint64()),
        pa.array(range(5), pa.int8()),
        pa.array([10**18 + index for index in range(5)], pa.timestamp("ns")),
        pa.array(range(5), pa.date32()),
        pa.array([Decimal(index) / 4 for index in range(5)], pa.decimal128(9, 2)),
        pa.array(list("abcde")).dictionary_encode(),
    ],
    ids=lambda column: str(column.type),
)
def test_key_selects_exactly_its_row_everywhere(column):
    mldpfs.write({"id": column, "index": range(5)}, "t", key="id")
    keys, numpy_keys = column.to_pylist(), column.to_numpy(zero_copy_only=False)
    for lookup in LOOKUPS:
        assert [lookup(key)["index"] for key in (keys[1], numpy_keys[2], column[3])] == [1, 2, 3]
    mldpfs.delete("t", keys=keys[:1])
    mldpfs.erase("t", numpy_keys[1:2])
    call_draft("delete", column[2:3])
    mldpfs.publish("t")
    assert CliRunner().invoke(main, ["erase", "t", "--key", str(keys[3]), "--yes"]).exit_code == 0
    assert mldpfs.open("t").to_arrow()["index"].to_pylist() == [4]


def test_key_out_of_range_is_absent_for_lookups_and_rejected_for_changes():
    mldpfs.write({"id": pa.array([255], pa.uint8())}, "t", key="id")
    for lookup in LOOKUPS:
        with pytest.raises(KeyError):
            lookup(-1)
    for operation in BULK_OPERATIONS:
        with pytest.raises(InvalidArgument, match="outside its range"):
            operation(np.array([-1]))
