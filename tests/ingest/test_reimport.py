"""What an import reads and stores: a second time, after an interruption, of a huge file, and beside others."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import mldpfs
from mldpfs.arrow.arrays import combine_chunks
from mldpfs.errors import NotFound
from mldpfs.spec.packs import ExtentArrays
from mldpfs.store.local import LocalStore
from mldpfs.table.storage.pack_reader import stream_cell
from tests.support.trees import make_tree, read_file_contents


def measure_store_bytes():
    return sum(path.stat().st_size for path in Path(os.environ["MLDPFS_STORE"]).rglob("*") if path.is_file())


def test_reimport_reads_and_stores_only_changed_files(tmp_path, reads):
    rng = random.Random(0)
    files = {f"{n % 20}/{n}": rng.randbytes(8000) for n in range(2000)}
    source = make_tree(tmp_path / "source", files)
    mldpfs.import_data(source, "tree", block_size="256KiB")
    first = measure_store_bytes()
    for edit in ("change", "add", "remove"):
        sampled_paths, before = rng.sample(sorted(files), 20), measure_store_bytes()
        written = {path + "+" * (edit == "add"): rng.randbytes(8000) for path in sampled_paths if edit != "remove"}
        for path in sampled_paths * (edit == "remove"):
            (source / path).unlink()
            del files[path]
        files |= written
        make_tree(source, written)
        reads.clear()
        ref = mldpfs.import_data(source, "tree", block_size="256KiB")
        assert sorted(reads) == sorted(f"{source}/{path}" for path in written)
        assert measure_store_bytes() - before <= 0.03 * first
        assert read_file_contents(mldpfs.open(ref)) == files


def test_checksum_reads_all_and_stores_nothing(tmp_path, reads):
    source = make_tree(tmp_path / "source", {"a": b"1", "b": b"2"})
    ref, before = mldpfs.import_data(source, "tree"), measure_store_bytes()
    reads.clear()
    assert mldpfs.import_data(source, "tree", checksum=True) == ref
    assert (len(reads), measure_store_bytes()) == (2, before)


def test_change_that_keeps_size_and_mtime_is_seen(tmp_path):
    source = make_tree(tmp_path / "source", {"a": b"0"})
    for content in (b"1", b"2", b"3"):
        (source / "a").write_bytes(content)
        os.utime(source / "a", (0, 0))
        assert read_file_contents(mldpfs.open(mldpfs.import_data(source, "tree"))) == {"a": content}


@pytest.mark.parametrize("hint_state", ["lost", "corrupt", "stale"])
def test_invalid_hints_do_not_change_the_result(tmp_path, hint_state):
    one, two = make_tree(tmp_path / "one", {"a": b"1"}), make_tree(tmp_path / "two", {"a": b"2"})
    hints = Path(os.environ["MLDPFS_STORE"], "hints/tree")
    mldpfs.import_data(one, "tree")
    stale = hints.read_bytes()
    mldpfs.import_data(two, "tree")
    hints.unlink() if hint_state == "lost" else hints.write_bytes(stale if hint_state == "stale" else b"nonsense!")
    assert read_file_contents(mldpfs.open(mldpfs.import_data(one, "tree"))) == {"a": b"1"}


def test_edit_to_a_large_file_stores_one_pack(tmp_path):
    data = bytearray(random.randbytes(2_000_000))
    mldpfs.import_data(make_tree(tmp_path / "source", {"big": data}), "tree", block_size=100_000)
    before, data[1_234_567] = measure_store_bytes(), data[1_234_567] ^ 1
    ref = mldpfs.import_data(make_tree(tmp_path / "source", {"big": data}), "tree", block_size=100_000)
    assert measure_store_bytes() - before < 120_000
    assert read_file_contents(mldpfs.open(ref)) == {"big": data}


def test_after_an_interruption_only_what_is_missing_is_uploaded(tmp_path, monkeypatch):
    files = {str(n): random.randbytes(5000) for n in range(300)}
    source, put, written = make_tree(tmp_path / "source", files), LocalStore.put, []

    def put_or_interrupt(self, path, data):
        if len(written) >= limit:
            raise KeyboardInterrupt
        written.append(path)
        put(self, path, data)

    monkeypatch.setattr(LocalStore, "put", put_or_interrupt)
    limit = 15
    with pytest.raises(KeyboardInterrupt):
        mldpfs.import_data(source, "tree", block_size=50_000)
    with pytest.raises(NotFound):
        mldpfs.open("tree")
    limit = 1000
    assert read_file_contents(mldpfs.open(mldpfs.import_data(source, "tree", block_size=50_000))) == files
    assert len(written) == len(set(written))
    assert measure_store_bytes() < 1.05 * 300 * 5000


def test_file_of_more_than_4_gib_round_trips_in_little_memory(tmp_path):
    size, marks = (4 << 30) + 12_345, {0: b"first", (2 << 30) - 2: b"astride", (4 << 30) + 12_341: b"last"}
    with open(make_tree(tmp_path / "source", {}) / "huge", "wb") as file:  # sparse, so its packs are nearly all one
        for offset, mark in marks.items():
            os.pwrite(file.fileno(), mark, offset)
    script = "import mldpfs; mldpfs.import_data('source', 'tree'); print(open('/proc/self/status').read())"
    status = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert int(status.stdout.partition("VmHWM:")[2].split()[0]) < 1 << 20  # kB
    table = mldpfs.open("tree").pinned.table
    row, offset = table.read(0, 1, ["size", "data"]), 0
    with open(tmp_path / "source/huge", "rb") as file:
        for chunk in stream_cell(table.objects, ExtentArrays(combine_chunks(row["data"])).list_row_extents(0)):
            holds_mark = any(offset - 8 < mark < offset + len(chunk) for mark in marks)
            assert chunk.tobytes() == os.pread(file.fileno(), len(chunk), offset) if holds_mark else not chunk.max()
            offset += len(chunk)
    assert offset == size == row["size"][0].as_py()


def test_concurrent_appends_lose_nothing(tmp_path, store):
    sources = [make_tree(tmp_path / str(n), {f"{n}/file": bytes([n]), f"{n}/void": None}) for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        refs = set(pool.map(lambda source: mldpfs.import_data(source, "tree", append=True), sources))
    assert len(refs) == 8
    assert read_file_contents(dataset := mldpfs.open("tree")) == {f"{n}/file": bytes([n]) for n in range(8)}
    assert len(dataset.pinned.table.read_side_table("tree")) == 8
