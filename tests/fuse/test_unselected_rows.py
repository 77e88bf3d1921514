"""A mount exposes no value of a filtered or deleted row."""

import numpy as np
import pyarrow as pa
import pytest

import mldpfs


@pytest.mark.parametrize("is_deleted", [False, True])
def test_part_files_hold_only_selected_dictionary_values(mount, is_deleted):
    ids = np.arange(300)
    emails = pa.array([f"user{index}@x" if index % 3 else f"secret{index}@x" for index in ids]).dictionary_encode()
    table = pa.table({"id": ids, "email": emails, "nested": pa.ListArray.from_arrays(range(301), emails)})
    ref = mldpfs.write(table, "data", key="id", block_size=4000)
    mount_point = mount(mldpfs.delete("data", keys=ids[::3])) if is_deleted else mount(ref, where="id % 3 > 0")
    part_files = [path.read_bytes() for path in sorted(mount_point.glob("*.arrow"))]
    assert not any(b"secret" in data for data in part_files)
    rows = [row for data in part_files for row in pa.ipc.open_file(data).read_all().to_pylist()]
    assert rows == table.filter(ids % 3 > 0).to_pylist()
