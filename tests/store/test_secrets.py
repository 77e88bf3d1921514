"""Secrets stay out of pickles, and a store's options go only to its own endpoint."""

import pickle

import fsspec.config
import pytest

import mldpfs
from mldpfs.external.urls import select_storage_options
from tests.support.minio import ACCESS_KEY, SECRET_KEY
from tests.support.scripted_s3 import ScriptedS3

OPTIONS = {"headers": {"Authorization": "store-secret"}}


def test_pickle_and_repr_hold_no_secret_from_the_environment(s3_store, minio, monkeypatch):
    monkeypatch.setenv("MLDPFS_TOKEN", "environment-token")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": ACCESS_KEY, "secret": SECRET_KEY})  # as FSSPEC_S3_SECRET does
    minio.create_client().put_object(Bucket=minio.bucket, Key=f"{s3_store.rpartition('/')[2]}-source/a", Body=b"data")
    ref = mldpfs.import_data(f"{s3_store}-source", f"{s3_store}/t", link=True)
    dataset = mldpfs.open(ref, allow_links=f"{s3_store}-source")
    stream = mldpfs.Stream(ref, allow_links=f"{s3_store}-source")
    assert dataset.get("a")["data"] == b"data"
    assert len(list(stream)) == 1
    for reader in (dataset, stream):
        for secret in (SECRET_KEY, "environment-token"):
            assert secret.encode() not in pickle.dumps(reader) + repr(reader).encode()
    assert pickle.loads(pickle.dumps(dataset)).get("a")["data"] == b"data"


@pytest.mark.parametrize(
    ("store_url", "file_url", "is_sent"),
    [
        ("s3://a/ml", "s3://b/file", True),
        ("s3a://a/ml", "s3://a/file", True),
        ("gs://a/ml", "gcs://b/file", True),
        ("/local", "s3://b/file", True),
        ("sftp://host/ml", "sftp://host/file", True),
        ("sftp://host/ml", "sftp://other/file", False),
        ("https://host:1", "https://host:2/file", False),
        ("https://host", "http://host/file", False),
        ("abfs://a@one.dfs.example/ml", "abfs://a@two.dfs.example/file", False),
        ("s3://a/ml", "https://a/file", False),
        ("s3://a/ml", "gs://a/file", False),
    ],
)
def test_options_are_selected_by_endpoint(store_url, file_url, is_sent):
    assert select_storage_options(file_url, store_url, OPTIONS) == (OPTIONS if is_sent else {})


def test_link_host_never_receives_the_store_options(tmp_path):
    with ScriptedS3() as host:
        host.objects["a.bin"] = b"data"
        ref = f"memory://{tmp_path.name}/t"
        ref = mldpfs.import_data(f"{host.url}/files/a.bin", ref, link=True, storage_options=OPTIONS)
        assert mldpfs.open(ref, allow_links=host.url, storage_options=OPTIONS).get("a.bin")["data"] == b"data"
    assert {request.headers["Authorization"] for request in host.requests} == {None}
