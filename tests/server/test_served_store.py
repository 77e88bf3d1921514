"""A server's URL as a read-only store."""

import multiprocessing
import os
import random
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

import mldpfs
from mldpfs.cache.disk import DiskCache
from mldpfs.cli import main
from mldpfs.errors import AccessDenied, Corrupt, NotFound, NotPermitted, StoreUnavailable
from mldpfs.store.factory import open_store
from mldpfs.table.inspect.reachability import iter_all_objects
from tests.support.minio import find_free_port

ROWS = [{"id": row, "text": f"row {row} " * 20, "blob": random.Random(row).randbytes(30_000)} for row in range(60)]


def publish_blobs(name="blobs", rows=ROWS):
    return mldpfs.write(rows, name, key="id", block_size="200kB")


def get_manifest_path(ref):
    return "/v1/store/" + mldpfs.open(ref).pinned.record.manifest_id.path


@pytest.fixture
def device(tmp_path):
    """The settings of a machine with an empty cache."""
    device_ids = iter(range(100))
    return lambda **settings: {"cache_dir": str(tmp_path / f"device-{next(device_ids)}"), **settings}


def test_server_url_reads_like_its_store(store, serve, device):
    publish_blobs()
    url = serve().url
    dataset = mldpfs.open(f"{url}/blobs", **device())
    assert str(dataset.ref) == f"{url}/blobs@1.0.0"
    assert dataset.get(41) == ROWS[41]
    assert dataset.to_arrow().to_pylist() == ROWS
    publish_blobs(rows=ROWS[:5])
    assert len(mldpfs.open("blobs", **device(store=url))) == 5
    assert [result["name"] for result in mldpfs.search("text", **device(store=url))] == ["blobs"]
    stream = mldpfs.Stream(f"{url}/blobs@1.0", batch_size=7, shuffle=True, **device())
    assert sorted(row for batch in stream for row in batch["id"]) == list(range(60))


def test_a_client_may_share_its_servers_cache_directory(s3_store, serve, tmp_path, monkeypatch):
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "0")
    publish_blobs(f"{s3_store}/blobs")
    for cache, setting_name in {"one": "store", "other": "cache_servers"}.items():
        settings = {"store": s3_store, "cache_dir": str(tmp_path / cache)}
        settings[setting_name] = serve(request_seconds=10, **settings).url
        dataset = mldpfs.open("blobs", **settings)
        assert dataset.to_arrow().to_pylist() == ROWS
    assert dataset.view.table.objects.traffic["store_bytes"] == 0
    mldpfs.purge("blobs@1.0.0", **settings)
    assert DiskCache(settings["cache_dir"]).measure_usage()[1] < 30_000  # the server's entries go too


def test_search_lists_restricted_datasets_without_auditing_a_read(serve, capsys):
    publish_blobs()
    mldpfs.terms("blobs", purposes="research")
    url = serve().url
    assert [result["ref"] for result in mldpfs.search("column:text", store=url)] == [f"{url}/blobs@1.0.0"]
    assert capsys.readouterr().err == ""


def test_package_grants_no_object_that_its_dataset_denies(serve, always_fresh):
    """Its objects hold the rows that its filter leaves out, so it must never be the easier way to them."""
    package = mldpfs.open(mldpfs.package("few", publish_blobs(), where="id = 3"))
    shared_objects = {reference.object for reference in iter_all_objects(package.view.table)}
    shared_objects &= {reference.object for reference in iter_all_objects(mldpfs.open("blobs").view.table)}
    assert sum(object_id.size for object_id in shared_objects) > 5 * len(ROWS[3]["blob"])
    server = serve()

    def get_statuses(**fields):
        hints = ({}, {"Mldpfs-Ref": "few@1.0.0"}, {"Mldpfs-Ref": "blobs@1.0.0"})
        return {
            server.get(f"/v1/store/{object_id.path}", hint, "HEAD", **fields).status
            for object_id in shared_objects
            for hint in hints
        }

    assert get_statuses() == {200}
    mldpfs.terms("blobs", purposes="research")
    mldpfs.terms("few", purposes=["research", "ads"])
    assert (get_statuses(), get_statuses(purpose="ads"), get_statuses(purpose="research")) == ({403}, {403}, {200})
    mldpfs.purge("blobs@1.0.0", cascade=True)
    assert get_statuses(purpose="research") == {403, 404}


@pytest.mark.fuse
def test_a_device_without_credentials_mounts(s3_store, spawn, tmp_path, monkeypatch):
    (tmp_path / "source" / "sub").mkdir(parents=True)
    files = {"a.txt": b"alpha", "sub/b.bin": random.Random(0).randbytes(700_000)}
    for name, data in files.items():
        (tmp_path / "source" / name).write_bytes(data)
    mldpfs.import_data(str(tmp_path / "source"), f"{s3_store}/files", cache_dir=str(tmp_path / "importer"))
    monkeypatch.setenv("MLDPFS_TOKEN", "a-token-for-the-tests")
    url = spawn(s3_store).url
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not the bucket's")
    with mldpfs.mount(f"{url}/files", tmp_path / "mounted") as path:
        assert {name: (Path(path) / name).read_bytes() for name in files} == files


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_makes_its_own_connections(serve, device):
    publish_blobs()
    dataset = mldpfs.open(f"{serve().url}/blobs", **device())
    dataset.get(0)
    worker = multiprocessing.get_context("fork").Process(target=lambda: os._exit(dataset.get(59) != ROWS[59]))
    worker.start()
    assert dataset.get(30) == ROWS[30]
    worker.join(30)
    assert worker.exitcode == 0


def test_served_store_is_read_only(serve):
    publish_blobs()
    server = serve()
    with pytest.raises(AccessDenied, match="read-only"):
        publish_blobs(f"{server.url}/blobs")
    assert {server.get(get_manifest_path("blobs"), method=method).status for method in ("PUT", "POST", "DELETE")} == {
        405
    }


def test_client_errors_name_their_cause(serve, monkeypatch):
    publish_blobs()
    url = serve(token="right").url
    with pytest.raises(AccessDenied, match="MLDPFS_TOKEN"):
        mldpfs.open(f"{url}/blobs")
    monkeypatch.setenv("MLDPFS_TOKEN", "right")
    with pytest.raises(NotFound, match="there is no other"):
        mldpfs.open(f"{url}/other")
    with pytest.raises(NotFound, match="not an mldpfs server"):
        mldpfs.open(f"{url}/some/directory/blobs")
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "0")
    with pytest.raises(StoreUnavailable, match="did not answer"):
        mldpfs.open(f"http://127.0.0.1:{find_free_port()}/blobs")
    assert "blobs" in CliRunner().invoke(main, ["ls", url]).stdout


def test_only_logs_and_objects_of_live_versions_are_served(serve, always_fresh):
    first = get_manifest_path(publish_blobs())
    store, server = open_store(), serve()
    orphan = f"objects/ab/{'ab' * 32}"
    for path in (orphan, "drafts/secret", "reads/blobs/note", "logs/blobs/note"):
        store.put(path, b"secret")
        assert server.get(f"/v1/store/{path}").status in (400, 404)
    for directory in ("", "objects", "objects/ab", "drafts", "logs/../drafts", "logs/..", "/etc"):
        assert server.get_json("/v1/store", directory=directory) == []
    for path in ("logs/../drafts/secret", "logs/%2e%2e/0000000001", "objects/ab/..%2f..%2fdrafts%2fsecret"):
        assert server.get(f"/v1/store/{path}").status in (400, 404)

    publish_blobs("other", ROWS[:1])
    assert server.get(first, {"Mldpfs-Ref": "other"}).status == 404
    assert server.get(first, {"Mldpfs-Ref": f"{store.url}/blobs"}).status == 400
    publish_blobs(rows=ROWS[:2])
    mldpfs.archive("blobs@1.0.0")
    assert server.get(first).status == 200
    mldpfs.purge("blobs@1.0.0")
    assert server.get(first).status == 404
    assert server.get(first, {"Mldpfs-Ref": "blobs@1.0.0"}).status == 403


def test_a_purge_by_another_process_stops_a_client_that_does_not_check(spawn, device):
    publish_blobs()
    server = spawn(os.environ["MLDPFS_STORE"])
    view = mldpfs.open(f"{server.url}/blobs", **device()).view
    view.read_block(0)
    mldpfs.purge("blobs@1.0.0", reason="a court order")
    deadline = time.monotonic() + 20
    while server.get("/v1/datasets/blobs@1.0.0/rows").status == 200:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    with pytest.raises(NotPermitted, match="a court order"):
        view.read_block(view.list_blocks()[-1])


def test_terms_apply_to_client_purpose_and_reads_are_audited(serve, always_fresh, device, monkeypatch, capsys):
    path = get_manifest_path(publish_blobs())
    mldpfs.terms("blobs", purposes=["étude"])
    monkeypatch.setenv("MLDPFS_PURPOSE", "étude")  # the server's own purpose must not stand in for a client's
    monkeypatch.setenv("MLDPFS_AUTHOR", "camera-7")
    server = serve()
    for route in (path, "/v1/datasets/blobs/rows", "/v1/datasets/blobs/profile", "/v1/datasets/blobs/cells/0/blob"):
        assert [server.get(route).status, server.get(route, purpose="ads").status] == [403, 403]
    assert "étude" in server.get_json("/v1/datasets/blobs")["refusal"]
    assert mldpfs.open(f"{server.url}/blobs", **device()).to_arrow().to_pylist() == ROWS

    deadline = time.monotonic() + 20
    while not (reads := [event for event in mldpfs.audit("blobs") if event.get("via") == "server"]):
        assert time.monotonic() < deadline
    assert [(event["author"], event["host"], event["purpose"], event["version"]) for event in reads] == [
        ("camera-7", "127.0.0.1", "étude", "1.0.0")
    ]
    assert capsys.readouterr().err.count('{"read":"blobs@1.0.0","author":"camera-7"') == 1
    mldpfs.terms("blobs", expires="2020-01-01")
    assert "expired" in server.get(path, purpose="étude").json()["message"]


def test_objects_are_immutable_and_public_only_if_anyone_may_read_them(serve, always_fresh):
    path = get_manifest_path(publish_blobs())
    server = serve()
    response = server.get(path)
    assert response.headers["Cache-Control"] == "public, max-age=31536000, immutable"
    assert server.get(path, {"If-None-Match": response.headers["ETag"]}).status == 304
    assert server.get(path, {"Range": "bytes=2-5"}).data == response.data[2:6]
    assert open_store(server.url).get_size(path.removeprefix("/v1/store/")) == len(response.data)
    assert serve(token="t").get(path, {"Authorization": "Bearer t"}).headers["Cache-Control"].startswith("private")
    mldpfs.terms("blobs", licence="MIT")
    assert server.get(path).headers["Cache-Control"].startswith("private")


def test_corrupt_object_raises_without_retry(serve, device):
    publish_blobs()
    for path in Path(os.environ["MLDPFS_STORE"]).glob("objects/*/*"):
        if path.stat().st_size > 50_000:
            path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(Corrupt, match="corrupt in the store"):
        mldpfs.open(f"{serve().url}/blobs", **device()).to_arrow()
