"""A server sends only the bytes of a pack that a live, permitted version lists."""

import os
import random
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest

import mldpfs
from mldpfs.arrow.arrays import as_bytes
from mldpfs.errors import Corrupt
from mldpfs.spec.objects import decode_object
from mldpfs.spec.redaction import merge_ranges, redact_range
from mldpfs.table.inspect.pack_extents import iterate_pack_extents
from mldpfs.table.inspect.reachability import iter_all_objects
from tests.server.nginx import NGINX_BINARY, run_nginx
from tests.support.needs import require_program

SECRET = b"SECRET-KEY-MATERIAL"

pytestmark = pytest.mark.usefixtures("always_fresh")


@pytest.fixture
def dataset(tmp_path):
    """Version 1.0.0 has secret files at the start, middle and end of a pack. The latest version shares that pack."""
    source = tmp_path / "source"
    source.mkdir()
    files = {f"{index:02}.bin": random.Random(index).randbytes(2000 + 300_000 * (index == 7)) for index in range(30)}
    secret_names = ["00.bin", "12.bin", "29.bin"]
    for name, data in files.items():
        (source / name).write_bytes(SECRET + name.encode() if name in secret_names else data)
    mldpfs.import_data(str(source), "files")
    for name in secret_names:
        (source / name).unlink()
        del files[name]
    table = mldpfs.open(mldpfs.import_data(str(source), "files")).view.table
    packs = {pack for pack, _, _ in iterate_pack_extents(table)}
    pack_files = {pack: Path(os.environ["MLDPFS_STORE"], pack.path) for pack in packs}
    [pack] = [pack for pack in packs if SECRET in pack_files[pack].read_bytes()]
    return SimpleNamespace(files=files, pack=pack, pack_file=pack_files[pack])


def read_files(ref, **options):
    batches = mldpfs.Stream(ref, batch_size=4, drop_last=False, **options)
    return {path: bytes(data) for batch in batches for path, data in zip(batch["path"], batch["data"])}


def contains_secret(directory):
    return any(SECRET in path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_pack_is_sent_whole_only_while_live_versions_list_all_of_it(dataset, serve):
    server, pack = serve(), dataset.pack
    hints = [{}, {"Mldpfs-Ref": "files"}]
    for hint in hints:
        assert server.get(f"/v1/store/{pack.path}", hint).data == dataset.pack_file.read_bytes()
    mldpfs.purge("files@1.0.0")
    expected = dataset.pack_file.read_bytes()
    secret_offset = expected.index(SECRET + b"12.bin")
    for name in (b"00.bin", b"12.bin", b"29.bin"):
        expected = expected.replace(SECRET + name, bytes(len(SECRET + name)))
    byte_range = {"Range": f"bytes={secret_offset - 5}-{secret_offset + 40}"}
    for hint in hints:
        for route in (f"/v1/store/{pack.path}", f"/v1/permits/{pack.name}"):
            assert [server.get(route, hint | extra).status for extra in ({}, byte_range)] == [403, 403]
        whole = server.get(f"/v1/store/redacted/{pack.name}", hint)
        assert (whole.data, whole.headers["Cache-Control"]) == (expected, "no-store")
        partial = server.get(f"/v1/store/redacted/{pack.name}", hint | byte_range)
        assert partial.data == expected[secret_offset - 5 : secret_offset + 41]
    assert server.get(f"/v1/store/redacted/{pack.name}", {"Mldpfs-Ref": "files@1.0.0"}).status == 403
    mldpfs.terms("files", purposes="research")
    assert server.get(f"/v1/store/redacted/{pack.name}").status == 403


@pytest.mark.parametrize("cache_size", [None, 0])
def test_live_version_is_read_without_purged_bytes(dataset, serve, tmp_path, cache_size):
    mldpfs.purge("files@1.0.0")
    server = serve()
    ref, options = f"{server.url}/files", {"cache_dir": str(tmp_path / "client"), "cache_size": cache_size}
    assert mldpfs.open(ref, **options).get("13.bin")["data"] == dataset.files["13.bin"]
    assert read_files(ref, shuffle=True, **options) == dataset.files
    mldpfs.export(ref, str(tmp_path / "exported"), **options)
    assert {path.name: path.read_bytes() for path in (tmp_path / "exported").iterdir()} == dataset.files
    assert mldpfs.verify(ref, **options)["problems"] == []
    assert not contains_secret(tmp_path / "client")
    assert server.get("/v1/datasets/files/files/11.bin", {"Range": "bytes=0-99999"}).data == dataset.files["11.bin"]
    assert server.get("/v1/datasets/files/files/12.bin").status == 404


def test_prefetched_redacted_pack_is_downloaded_once(dataset, serve, tmp_path):
    mldpfs.purge("files@1.0.0")
    server = serve()
    ref = mldpfs.prefetch(f"{server.url}/files", cache_dir=str(tmp_path / "client"))["ref"]
    assert read_files(ref, cache_dir=str(tmp_path / "client")) == dataset.files
    assert server.get_metric("mldpfs_requests_total", route="read_redacted_pack") == 1


@pytest.mark.fuse
def test_live_version_mounts_without_purged_bytes(dataset, serve, tmp_path):
    mldpfs.purge("files@1.0.0")
    with mldpfs.mount(f"{serve().url}/files", tmp_path / "mounted", cache_dir=str(tmp_path / "client")) as mountpoint:
        assert {path.name: path.read_bytes() for path in Path(mountpoint).iterdir()} == dataset.files
    assert not contains_secret(tmp_path / "client")


def test_client_detects_corrupt_redacted_pack(dataset, serve, tmp_path, monkeypatch):
    mldpfs.purge("files@1.0.0")
    monkeypatch.setattr("mldpfs.server.routes.store.redact_range", lambda *arguments: redact_range(*arguments) ^ 1)
    ref, cache_dir = f"{serve().url}/files", str(tmp_path / "client")
    with pytest.raises(Corrupt):
        read_files(ref, cache_dir=cache_dir)
    assert dataset.pack.path in mldpfs.verify(ref, cache_dir=cache_dir)["problems"][0]
    monkeypatch.setattr("mldpfs.server.routes.store.redact_range", redact_range)
    assert read_files(ref, cache_dir=cache_dir) == dataset.files  # the corrupt cached copy is bypassed


def test_shared_cache_does_not_send_purged_bytes(dataset, serve, tmp_path):
    mldpfs.purge("files@1.0.0")
    ref, cache_server = f"{serve().url}/files", serve()
    assert read_files(ref, cache_dir=str(tmp_path / "client"), cache_servers=cache_server.url) == dataset.files
    assert cache_server.get_metric("mldpfs_requests_total", route="read_object", status="403")
    assert not contains_secret(tmp_path / "client")


def test_nginx_does_not_send_a_pack_cached_before_the_purge(dataset, serve, tmp_path):
    require_program(NGINX_BINARY, "install the nginx package")
    with run_nginx(tmp_path / "nginx", serve(token="test-token").port) as url:
        assert read_files(f"{url}/files", token="test-token", cache_dir=str(tmp_path / "before")) == dataset.files
        assert contains_secret(tmp_path / "before")
        mldpfs.purge("files@1.0.0")
        assert read_files(f"{url}/files", token="test-token", cache_dir=str(tmp_path / "after")) == dataset.files
    assert not contains_secret(tmp_path / "after")


@pytest.mark.parametrize("seed", range(20))
def test_redaction_keeps_exactly_the_listed_bytes(seed):
    rng = random.Random(seed)
    data = bytes(range(1, 101))
    byte_ranges = [tuple(sorted(rng.sample(range(101), 2))) for _ in range(rng.randrange(5))]
    listed_offsets = {offset for byte_range in byte_ranges for offset in range(*byte_range)}
    start, stop = sorted(rng.sample(range(101), 2))
    expected = bytes(data[offset] if offset in listed_offsets else 0 for offset in range(start, stop))
    assert redact_range(as_bytes(data), merge_ranges(byte_ranges), start, stop).tobytes() == expected


@pytest.mark.parametrize("change", ["delete", "upsert", "drop column"])
def test_no_served_object_contains_a_value_that_only_a_purged_version_lists(change, serve):
    def create_rows(keys, secret_key=None):
        texts = [SECRET.decode() if key == secret_key else f"text {key % 3}" for key in keys]
        blobs = [text.encode() + random.Random(key).randbytes(30_000) for key, text in zip(keys, texts)]
        return pa.table({"id": keys, "text": texts, "blob": blobs})

    mldpfs.write(create_rows(range(20), secret_key=7).append_column("score", [range(20)]), "table", key="id")
    if change == "delete":
        mldpfs.delete("table", keys=[7])
    elif change == "upsert":
        mldpfs.upsert(create_rows([7]).append_column("score", [[7]]), "table")
    else:
        mldpfs.drop_column("table", "text", "blob")
    mldpfs.purge("table@1.0.0")
    server, pinned = serve(), mldpfs.open("table").pinned
    for object_id in (pinned.record.manifest_id, *(needed.object for needed in iter_all_objects(pinned.table))):
        response = server.get(f"/v1/store/redacted/{object_id.name}")
        assert response.status == 200
        is_compressed = object_id.is_compressed
        assert SECRET not in (
            decode_object(object_id, as_bytes(response.data)).tobytes() if is_compressed else response.data
        )
