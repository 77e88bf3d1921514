"""Tests that the proxy injects each fault, which the fault tests depend on."""

import http.client
from concurrent.futures import ThreadPoolExecutor, wait
from urllib.parse import urlsplit

import pytest
import s3fs
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.minio import Minio

DATA = bytes(range(256)) * 4096


@pytest.fixture
def client(proxy):
    return Minio(urlsplit(proxy.endpoint).port).create_client()


@pytest.fixture
def target(s3_store):
    bucket, prefix = s3_store.removeprefix("s3://").split("/")
    return {"Bucket": bucket, "Key": f"{prefix}/object"}


def test_records_traffic_of_a_client_configured_by_the_environment(proxy, s3_store):
    fs = s3fs.S3FileSystem()
    fs.pipe_file(f"{s3_store}/a b", DATA)
    assert fs.cat_file(f"{s3_store}/a b", start=10, end=30) == DATA[10:30]
    assert (proxy.count_uploaded_bytes(), proxy.count_downloaded_bytes("/a b$")) == (len(DATA), 20)
    assert proxy.list_requests("GET")[-1].range == "bytes=10-29"


def test_faults_before_the_server_store_nothing(proxy, client, target, minio, s3_store):
    proxy.inject_error(times=1)
    proxy.inject_reset(times=1)
    with pytest.raises(ClientError, match="SlowDown"):
        client.put_object(Body=DATA, **target)
    with pytest.raises(BotoCoreError):
        client.put_object(Body=DATA, **target)
    proxy.start_outage()
    with pytest.raises(BotoCoreError):
        client.put_object(Body=DATA, **target)
    assert minio.list_sizes(s3_store) == {}
    proxy.stop_outage()
    client.put_object(Body=DATA, **target)
    assert client.head_object(**target)["ContentLength"] == len(DATA)


def test_lost_response_stores_object_and_truncation_shortens_body(proxy, client, target, minio, s3_store):
    proxy.inject_lost_response()
    with pytest.raises(BotoCoreError):
        client.put_object(Body=DATA, **target)
    assert minio.list_sizes(s3_store) == {target["Key"]: len(DATA)}
    proxy.inject_truncation(method="GET")
    with pytest.raises((BotoCoreError, http.client.IncompleteRead)):
        client.get_object(**target)["Body"].read()
    assert proxy.count_downloaded_bytes() == len(DATA) // 2


def test_delay_blocks_only_matching_requests_until_cleared(proxy, client, target):
    proxy.inject_delay(60, method="GET")
    client.put_object(Body=DATA, **target)
    with ThreadPoolExecutor() as pool:
        delayed = pool.submit(client.get_object, **target)
        assert not wait([delayed], timeout=0.2).done
        proxy.clear_faults()
        assert delayed.result(30)["Body"].read() == DATA
