"""Tables as Arrow files."""

import datetime
import decimal
import random

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from tests.vfs.model import open_tree, read_tree_file, walk_tree, write_files

ROW_COUNT = 3000
rng = random.Random(0)


def make_column(data_type, make_value):
    return pa.array([None if rng.random() < 0.1 else make_value() for _ in range(ROW_COUNT)], data_type)


def make_list_factory(make_value, max_length=20):
    return lambda: [None if rng.random() < 0.1 else make_value() for _ in range(rng.randrange(max_length))]


def make_word():
    return "x" * rng.randrange(3)


COLUMNS = {
    "bool": make_column(pa.bool_(), lambda: True),
    "null": pa.nulls(ROW_COUNT),
    "time": make_column(pa.timestamp("ms"), lambda: datetime.datetime(2020, 1, 1)),
    "decimal": make_column(pa.decimal128(9, 2), lambda: decimal.Decimal("1.5")),
    "text": make_column(pa.large_string(), make_word),
    "packed": make_column(pa.large_binary(), lambda: rng.randbytes(6000)),
    "bytes_in_lists": make_column(pa.list_(pa.int8()), make_list_factory(lambda: 1, 200)),
    "text_in_lists": make_column(pa.large_list(pa.large_string()), make_list_factory(make_word, 100)),
    "lists_in_lists": make_column(
        pa.list_(pa.large_list(pa.bool_())), make_list_factory(make_list_factory(lambda: True, 2))
    ),
    "fixed": make_column(pa.list_(pa.large_string(), 7), lambda: [make_word()] * 7),
    "grid": pa.array([[[n, 1, 2], [3, 4, -n]] for n in range(ROW_COUNT)], pa.list_(pa.list_(pa.int16(), 3), 2)),
    "struct": make_column(
        pa.list_(pa.struct({"a": pa.int8(), "b": pa.large_string()})), make_list_factory(lambda: {"a": 1})
    ),
    "map": make_column(
        pa.map_(pa.large_string(), pa.int8()), lambda: [(str(n), None) for n in range(rng.randrange(30))]
    ),
    "dictionary": make_column(pa.string(), lambda: str(rng.randrange(500)) * 30).dictionary_encode(),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((ROW_COUNT, 3, 2), np.float32)),
}


def read_part_files(tree):
    return [pa.ipc.open_file(read_tree_file(tree, path)).read_all() for path, _, _ in walk_tree(tree)]


@pytest.mark.parametrize("name", COLUMNS)
def test_part_files_contain_exactly_the_selected_rows(name):
    table = pa.table({"n": np.arange(ROW_COUNT), name: COLUMNS[name]}, metadata={"note": "kept"})
    ref = mldpfs.write(table, "data", block_size=2_000_000 if name == "packed" else 100_000)
    for where, expected in [(None, table), ("n % 3 = 1", table.take(np.arange(1, ROW_COUNT, 3)))]:
        actual = pa.concat_tables(read_part_files(open_tree(ref, where)))
        actual.validate(full=True)
        assert actual.schema.equals(table.schema, check_metadata=True)
        assert actual.to_pylist() == expected.to_pylist()


def test_narrow_column_whose_segment_spans_several_blocks():
    table = pa.table({"n": np.arange(ROW_COUNT), "grid": COLUMNS["grid"], "wide": COLUMNS["packed"]})
    tree = open_tree(mldpfs.write(table, "data", block_size=2_000_000), "n % 3 = 1")
    assert pa.concat_tables(read_part_files(tree))["grid"].to_pylist() == COLUMNS["grid"].to_pylist()[1::3]


def test_rows_directory_applies_a_selection_that_skips_segments(tmp_path):
    names = write_files(tmp_path / "source", 600, 1)
    ref = mldpfs.import_data(tmp_path / "source", "data", block_size=4000, sort_by="path")
    tree = open_tree(ref, f"path >= '{names[590]}'")
    paths = [path for path, _, _ in walk_tree(tree, tree.find(b".mldpfs/rows")[0], b".mldpfs/rows/")]
    parts = [pa.ipc.open_file(read_tree_file(tree, path)).read_all() for path in paths]
    assert len(parts) > 1
    assert pa.concat_tables(parts)["path"].to_pylist() == names[590:]


def test_part_files_fit_a_package_with_a_wide_annotation():
    mldpfs.write({"id": np.arange(ROW_COUNT)}, "data", key="id", block_size=8000)
    notes = pa.table({"id": np.arange(ROW_COUNT), "note": ["long " * 200] * ROW_COUNT})
    mldpfs.annotate("data:notes", notes)
    ref = mldpfs.package("both", "data", ["data:notes"], where="id >= 1000")
    assert pa.concat_tables(read_part_files(open_tree(ref))).to_pylist() == notes.slice(1000).to_pylist()


def test_part_files_include_an_added_column():
    mldpfs.write({"id": np.arange(ROW_COUNT)}, "data", key="id", block_size=8000)
    ref = mldpfs.add_column("data", "wide", "repeat('x', 500)")
    assert pa.concat_tables(read_part_files(open_tree(ref))) == mldpfs.open(ref).to_arrow()


def test_random_ranges_match_the_whole_part_file():
    tree = open_tree(mldpfs.write({"text": ["a" * 50] * 500}, "data"), "text > ''")
    whole, (inode, _, size) = read_tree_file(tree, "part-00000.arrow"), tree.find(b"part-00000.arrow")
    assert len(whole) == size
    for _ in range(500):
        offset, length = size + 20 - rng.randrange(3000), rng.randrange(2000)
        assert tree.read(inode, offset, length).tobytes() == whole[offset : offset + length]


def test_part_file_names_and_empty_selection():
    ref = mldpfs.write({"n": np.arange(ROW_COUNT)}, "data", block_size=4000)
    tree = open_tree(ref, "n >= 2000")
    names = [path for path, _, _ in walk_tree(tree)]
    assert names == [b"part-%05d.arrow" % number for number in range(len(tree.view.list_blocks()))]
    assert not any(map(tree.find, [b"part-000000.arrow", b"part-%05d.arrow" % len(names), b".mldpfs/rows"]))
    (nothing,) = read_part_files(open_tree(ref, "n < 0"))
    assert (len(nothing), nothing.column_names) == (0, ["n"])


def test_listing_reads_no_data_and_padding_is_small(s3_store, proxy, tmp_path):
    table = pa.table({"x": np.random.default_rng(0).random(500_000)})
    tree = open_tree(mldpfs.write(table, f"{s3_store}/data", block_size="1MB", cache_dir=tmp_path))
    proxy.clear_requests()
    assert table.nbytes < sum(node[2] for _, _, node in walk_tree(tree)) < 1.02 * table.nbytes
    assert not proxy.list_requests("GET", "objects/")
