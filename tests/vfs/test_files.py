"""A tree of files against a local directory, without the kernel."""

import json
import os
import random
import stat
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

import mldpfs
from mldpfs.errors import Corrupt
from mldpfs.vfs.files import path_index as paths
from mldpfs.vfs.files.directory import _to_os_name
from mldpfs.vfs.nodes import ROOT_INODE
from mldpfs.vfs.nonblocking import WouldBlock, forbid_blocking
from tests.vfs.model import (
    FILE_SIZES,
    NAMES,
    add_random_files,
    open_tree,
    read_directory_snapshot,
    read_tree_file,
    read_tree_snapshot,
    walk_tree,
    write_files,
)


def assert_tree_matches(tree, model):
    assert read_tree_snapshot(tree) == model
    entries = list(walk_tree(tree))
    assert len({ROOT_INODE, *(node[0] for _, _, node in entries)}) == len(entries) + 1
    assert {node[0] for _, _, node in entries} <= {inode for inode, _ in tree.iter_known_inodes()}
    assert {path for path in model if b"/" not in path} | {b".mldpfs"} == {n for _, n in tree.iter_known_inodes() if n}
    for path, parent, node in entries:
        assert tree.find(path) == tree.get_node(node[0]) == node
        if stat.S_ISDIR(node[1]):
            assert tree.get_parent(node[0]) == parent
            for name in NAMES:
                assert (tree.lookup(node[0], name) is not None) == (path + b"/" + name in model)
    for directory in [ROOT_INODE, *(node[0] for _, _, node in entries if stat.S_ISDIR(node[1]))]:
        listing = list(tree.list(directory))
        for index, (_, cursor, _) in enumerate(listing):
            assert list(tree.list(directory, cursor)) == listing[index + 1 :]


@pytest.mark.parametrize("seed", range(5))
def test_random_tree_matches_its_source(tmp_path, seed):
    source = add_random_files(tmp_path / "source", seed, 400)
    tree = open_tree(mldpfs.import_data(source, "data", block_size=8192))
    assert tree._data._paths.shard_count > 1
    assert_tree_matches(tree, read_directory_snapshot(source))


def test_appended_paths_are_merged_in_order(tmp_path):
    first = add_random_files(tmp_path / "first", 0, 500)
    mldpfs.import_data(first, "data", block_size=8192)
    added = tmp_path / "added"
    model = read_directory_snapshot(first)
    for directory in [b".", *(path for path, (mode, _) in model.items() if stat.S_ISDIR(mode))][:8]:
        (added / os.fsdecode(directory)).mkdir(parents=True, exist_ok=True)
        for name in ("\x01first", "~last"):
            (added / os.fsdecode(directory) / name).write_bytes(directory)
    tree = open_tree(mldpfs.import_data(added, "data", append=True))
    assert len(tree.view.table.manifest.indexes["path"]) == 2
    assert_tree_matches(tree, model | read_directory_snapshot(added))


@pytest.mark.parametrize("where", ["size = 30", "size > 0", "size > 1e9", "path LIKE '1-2%'"])
def test_selection_is_exactly_its_rows(tmp_path, where):
    source = add_random_files(tmp_path / "source", 1, 400)
    ref = mldpfs.import_data(source, "data", block_size=8192)
    predicate = {
        "size = 30": lambda path, data: len(data) == 30,
        "size > 0": lambda path, data: data,
        "size > 1e9": lambda path, data: False,
        "path LIKE '1-2%'": lambda path, data: path.startswith(b"1-2"),
    }[where]
    all_entries = read_directory_snapshot(source)
    files = [path for path, (_, data) in all_entries.items() if data is not None and predicate(path, data)]
    model = {
        path: entry
        for path, entry in all_entries.items()
        if any((file + b"/").startswith(path + b"/") for file in files)
    }
    assert_tree_matches(open_tree(ref, where), model)


def test_tree_without_files_lists_empty_directories(tmp_path):
    (tmp_path / "source/a/b").mkdir(parents=True)
    (tmp_path / "source/deleted").touch()
    mldpfs.import_data(tmp_path / "source", "data")
    (tmp_path / "source/deleted").unlink()
    tree = open_tree(mldpfs.delete("data", keys=["deleted"]))
    assert_tree_matches(tree, read_directory_snapshot(tmp_path / "source"))
    assert len(pa.ipc.open_file(read_tree_file(tree, ".mldpfs/rows/part-00000.arrow")).read_all()) == 0


def test_inode_numbers_survive_eviction(tmp_path, monkeypatch):
    ref = mldpfs.import_data(add_random_files(tmp_path / "source", 2, 250), "data", block_size=8192)
    expected = list(walk_tree(open_tree(ref)))
    monkeypatch.setattr(paths, "MAX_INDEX_BYTES", 1)
    tree = open_tree(ref)
    assert list(walk_tree(tree)) == expected
    assert len(tree._data._paths._shards._values) == 1


@pytest.mark.parametrize("cache_size", ["1GB", "1MB", "0"])
def test_concurrent_random_range_reads_match_the_source(tmp_path, store, cache_size):
    source = add_random_files(tmp_path / "source", 3, 25, [*FILE_SIZES, 3_000_000])
    ref = mldpfs.import_data(source, "data", block_size=700_000, cache_dir=tmp_path / "writer")
    tree = open_tree(ref, cache_size=cache_size)
    files = [
        (tree.find(path)[0], data) for path, (_, data) in read_directory_snapshot(source).items() if data is not None
    ]
    assert max(len(data) for _, data in files) == 3_000_000

    def read_at_random(seed):
        rng = random.Random(seed)
        for inode, data in rng.choices(files, k=25):
            offset = rng.randrange(len(data) + 10)
            for size in rng.choices([0, 1, 4096, 131072, 400_000], k=rng.choice([1, 1, 8])):
                assert tree.read(inode, offset, size).tobytes() == data[offset : offset + size]
                offset += size

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read_at_random, range(4)))


def test_tree_of_linked_files_matches_its_source(tmp_path):
    source = add_random_files(tmp_path / "source", 4, 30, FILE_SIZES)
    ref = mldpfs.import_data(source, "data", link=True)
    assert read_tree_snapshot(open_tree(ref, allow_links=[str(source)])) == read_directory_snapshot(source)


def test_metadata_directory_describes_the_view(tmp_path):
    names = write_files(tmp_path / "source", 30, 10, directory_count=3)
    ref = mldpfs.import_data(tmp_path / "source", "data", pattern="{split}/*")
    tree = open_tree(ref, split="class1")
    assert [name for name, _, _ in tree.list(ROOT_INODE)] == [b"class1"]
    description = json.loads(read_tree_file(tree, ".mldpfs/version.json"))
    assert (description["ref"], description["rows"], description["split"]) == (str(ref), 10, "class1")
    hidden = [path for path, _, _ in walk_tree(tree, tree.find(b".mldpfs")[0])]
    assert hidden == [b"version.json", b"rows", b"rows/part-00000.arrow"]
    rows = pa.ipc.open_file(read_tree_file(tree, ".mldpfs/rows/part-00000.arrow")).read_all().sort_by("path")
    assert rows.to_pylist() == [{"path": name, "size": 10, "split": "class1"} for name in names[1::3]]


def test_imported_mldpfs_directory_hides_the_metadata(tmp_path):
    (tmp_path / "source/.mldpfs").mkdir(parents=True)
    (tmp_path / "source/.mldpfs/mine").write_text("mine")
    tree = open_tree(mldpfs.import_data(tmp_path / "source", "data"))
    assert read_tree_snapshot(tree) == read_directory_snapshot(tmp_path / "source")
    assert tree.find(b".mldpfs/version.json") is None


def test_times_differ_by_whole_seconds_between_versions():
    refs = [mldpfs.write({"n": [number]}, "data") for number in range(3)]
    times = [open_tree(ref).mtime for ref in refs]
    assert times == sorted(set(times)) == [open_tree(ref).mtime for ref in refs]


@pytest.mark.parametrize("name", [b"..", b".", b"", b"a\0b"])
def test_invalid_path_component_is_corrupt(name):
    with pytest.raises(Corrupt):
        _to_os_name(name)


def test_nonblocking_thread_reads_only_from_memory(tmp_path):
    (name,) = write_files(tmp_path / "source", 1, 100)
    tree = open_tree(mldpfs.import_data(tmp_path / "source", "data"))
    with ThreadPoolExecutor(1, initializer=forbid_blocking) as nonblocking_pool:
        for call in (lambda: tree.find(name.encode()), lambda: read_tree_file(tree, name)):
            assert isinstance(nonblocking_pool.submit(call).exception(), WouldBlock)
            assert call() == nonblocking_pool.submit(call).result()
