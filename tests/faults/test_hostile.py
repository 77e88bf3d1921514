"""Readers reject a version whose hashes are valid but whose contents are malicious."""

import base64
import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.arrow.ipc import serialize_table
from mldpfs.spec.objects import ObjectId, compute_digest
from mldpfs.spec.packs import compute_chunk_checksums
from tests.faults.forging import Forgery, run_all_readers, run_with_limits, with_column
from tests.faults.sample_store import make_rows

ATTACKS = {}
HUGE = 1 << 50


def register_attack(name, *readers):
    """Register a change to the newest version of `name`, which `readers` must reject."""
    return lambda change: ATTACKS.setdefault(change.__name__, (name, change, readers or ("scan", "stream", "export")))


def make_zeros_frame(size_bytes):
    """Return a Zstandard frame of run-length blocks, without allocating its decompressed contents."""
    block = (128 << 10 << 3 | 2).to_bytes(3, "little") + b"\0"
    return b"\x28\xb5\x2f\xfd\x00\x58" + block * (size_bytes // (128 << 10)) + b"\x01\0\0"


def put_bomb(forgery, size_bytes, declared_bytes):
    stored = make_zeros_frame(size_bytes)
    object_id = ObjectId(compute_digest(stored), 0, len(stored), declared_bytes, 0)
    forgery.objects.store.put(object_id.path, stored)
    return str(object_id)


def set_first_segment(forgery, column, object_id):
    def replace_first_entry(entries):
        return with_column(entries, "object", [object_id] + entries["object"].to_pylist()[1:])

    forgery.rewrite_page(forgery.find_group(column)["pages"], replace_first_entry)


def rewrite_extents(forgery, change):
    def rewrite_cells(segment):
        cells = segment["data"].to_pylist()
        return with_column(segment, "data", [cell | {"extents": change(cell["extents"][0])} for cell in cells])

    forgery.rewrite_segment(forgery.find_group("data"), rewrite_cells)


def rename_first_file(forgery, path):
    def make_renamer(column):
        return lambda segment: with_column(segment, column, [path, *segment[column].to_pylist()[1:]])

    forgery.rewrite_segment(forgery.find_group("path"), make_renamer("path"))
    forgery.rewrite_segment(forgery.manifest["indexes"]["path"][0]["group"], make_renamer("value"))


@register_attack("files", "export", "tree")
def inject_parent_directory_path(forgery):
    rename_first_file(forgery, "../escaped")


@register_attack("files", "export", "tree")
def inject_absolute_path(forgery):
    rename_first_file(forgery, f"{forgery.objects.store.url}/../escaped")


@register_attack("files", "export", "tree")
def inject_parent_directory_entry(forgery):
    tree = pa.table({"path": ["../escaped"], "mode": pa.array([0o040755], pa.int32())})
    forgery.manifest["tables"]["tree"] = [{"rows": 1, "entries": 1, "object": forgery.put(tree), "inline": None}]


@register_attack("table")
def inject_object_outside_store(forgery):
    set_first_segment(forgery, "id", "../../../etc/passwd:10:10:0000000000000000")


@register_attack("table")
def inject_link_to_local_file(forgery):
    rewrite_extents(forgery, lambda extent: [extent | {"pack": "link:9999\0stat:1:1:1\0/etc/passwd", "offset": 0}])


def set_row_count(forgery, row_count):
    manifest = forgery.manifest
    extra = row_count - manifest["rows"]
    manifest["rows"] = row_count
    for pages in [manifest["blocks"], *(group["pages"] for group in manifest["groups"])]:
        forgery.rewrite_page(
            pages,
            lambda page: with_column(page, "rows", [page["rows"][0].as_py() + extra, *page["rows"].to_pylist()[1:]]),
        )
        pages[0]["rows"] += extra


@register_attack("table")
def inject_huge_row_count(forgery):
    set_row_count(forgery, HUGE)


@register_attack("table")
def inject_row_count_of_small_segment(forgery):
    set_row_count(forgery, 2_000_000_000)


@register_attack("table")
def inject_extent_beyond_pack(forgery):
    rewrite_extents(forgery, lambda extent: [extent | {"length": HUGE}])


@register_attack("table")
def inject_overflowing_extent(forgery):
    rewrite_extents(forgery, lambda extent: [extent | {"offset": 2**63 - 1}])


@register_attack("table")
def inject_pack_size(forgery):
    def set_huge_pack_size(extent):
        pack = ObjectId.parse(extent["pack"])._replace(size=2**31 - 1, uncompressed_size=2**31 - 1)
        return [extent | {"pack": str(pack), "length": 2**30}]

    rewrite_extents(forgery, set_huge_pack_size)


@register_attack("table")
def inject_bomb_with_large_declared_size(forgery):
    set_first_segment(forgery, "id", put_bomb(forgery, 20 << 30, 2**31 - 1))


@register_attack("table")
def inject_bomb_with_small_declared_size(forgery):
    set_first_segment(forgery, "id", put_bomb(forgery, 20 << 30, 1 << 20))


@register_attack("table")
def inject_bomb_in_many_pages(forgery):
    page = {"rows": 1, "entries": 1, "object": put_bomb(forgery, 200 << 20, 200 << 20), "inline": None}
    forgery.manifest["tables"]["tree"] = [page] * 1000


@register_attack("table")
def inject_bomb_in_arrow_file(forgery):
    def compress_with_false_size(segment):
        file = io.BytesIO()
        with pa.ipc.new_file(file, segment.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(segment)
        data, frame = file.getvalue(), b"\x28\xb5\x2f\xfd"
        return data[: data.index(frame) - 8] + (1 << 30).to_bytes(8, "little") + data[data.index(frame) :]

    forgery.rewrite_segment(forgery.find_group("id"), compress_with_false_size)


@register_attack("table")
def inject_out_of_bounds_offsets(forgery):
    def corrupt_offsets(segment):
        offsets = np.array([0, 5, 10], np.int32).tobytes()
        return serialize_table(segment).tobytes().replace(offsets, np.array([0, 2**30, 10], np.int32).tobytes())

    forgery.rewrite_segment(forgery.find_group("text"), corrupt_offsets)


@register_attack("table")
def inject_segment_without_column(forgery):
    forgery.rewrite_segment(forgery.find_group("text"), lambda segment: segment.drop_columns("text"))


@register_attack("table")
def inject_manifest_with_millions_of_lists(forgery):
    return json.dumps(forgery.manifest).encode().replace(b'"meta": {', b'"meta": {"x": [%s[]]' % (b"[]," * 15_000_000))


@register_attack("table")
def inject_deeply_nested_manifest(forgery):
    return b"[" * 500_000


@register_attack("table")
def inject_schema_length(forgery):
    forgery.manifest["schema"] = base64.b64encode(b"\xff" * 4 + (2**31 - 1).to_bytes(4, "little")).decode()


@register_attack("table")
def inject_purge_of_unknown_version(forgery):
    forgery.entries.append(forgery.entry | {"op": "purge", "versions": ["7.0.0"]})


@pytest.mark.parametrize("attack", ATTACKS)
def test_malicious_version_is_rejected_within_resource_limits(attack, sample_store, tmp_path):
    name, change, readers = ATTACKS[attack]
    forgery = Forgery(name)
    forgery.publish(change(forgery))
    errors = run_with_limits(lambda: run_all_readers("forged", tmp_path))
    assert errors.keys() >= set(readers)
    assert not [*tmp_path.glob("escaped"), *sample_store.parent.glob("escaped")]


def test_unmodified_forgery_is_readable(sample_store, tmp_path):
    forgery = Forgery("table")
    forgery.rewrite_segment(forgery.find_group("data"), lambda segment: segment)
    forgery.publish()
    assert run_with_limits(lambda: run_all_readers("forged", tmp_path)) == {}


def test_bomb_is_a_valid_zstandard_frame():
    assert not any(pa.decompress(make_zeros_frame(1 << 20), 1 << 20, "zstd").to_pybytes())


@pytest.mark.parametrize("path", ["logs/table/0000000002", "gc/claims/huge", "gc/condemned/huge"])
def test_terabyte_metadata_file_is_rejected_unread(path, sample_store):
    (sample_store / path).parent.mkdir(exist_ok=True)
    with (sample_store / path).open("ab") as file:
        file.truncate(1 << 40)

    def run_writers():
        with pytest.raises(mldpfs.MldpfsError, match=path):
            mldpfs.compact("table", sort_by="text")
            mldpfs.gc()

    run_with_limits(run_writers)


def test_hostile_store_cannot_poison_the_cache(sample_store, isolation, monkeypatch):
    monkeypatch.setenv("MLDPFS_CACHE_LOCAL", "1")
    honest = shutil.copytree(sample_store, isolation / "honest")
    forgery, planted = Forgery("table"), bytes(4200)

    def replace_pack(extent):
        pack = ObjectId.parse(extent["pack"])
        forgery.objects.store.put(pack.path, bytes(pack.size))
        return [extent | {"checksums": compute_chunk_checksums(planted)}]

    rewrite_extents(forgery, replace_pack)
    forgery.publish()
    assert mldpfs.open("forged").get(0)["data"] == planted
    assert mldpfs.open(f"{honest}/table").get(0)["data"] == make_rows([0])["data"][0].as_py()
