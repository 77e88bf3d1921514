"""Servers as a shared cache in front of a store."""

import logging
import pickle
import random
import signal
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.arrow.arrays import as_bytes
from mldpfs.cache import shared_client
from mldpfs.errors import InvalidArgument
from mldpfs.spec.objects import encode_object
from mldpfs.store.http.headers import ClientIdentity
from tests.support.proxy import Proxy

OBJECTS = "/objects/"


def make_blob_table(row_count=300, size=20_000):
    rng = random.Random(row_count)
    words = [f"row {row} " * 30 for row in range(row_count)]  # compressed in the store, unlike the blobs
    return pa.table({"id": range(row_count), "words": words, "blob": [rng.randbytes(size) for _ in range(row_count)]})


@pytest.fixture(scope="module")
def _blob_dataset(minio):
    table = make_blob_table()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
        return mldpfs.write(table, f"s3://{minio.bucket}/shared-cache/blobs", key="id", block_size="200kB"), table


@pytest.fixture
def published(_blob_dataset, _s3_endpoint):
    return _blob_dataset


@pytest.fixture
def s3_store(published):
    """One for all these tests, which only read."""
    return published[0].store


@pytest.fixture
def client(tmp_path):
    """Opens a version as a machine of its own, with an empty cache."""
    client_ids = iter(range(1000))
    return lambda ref, *servers, **settings: mldpfs.open(
        ref, cache_servers=",".join(servers), cache_dir=str(tmp_path / f"client-{next(client_ids)}"), **settings
    )


@pytest.fixture(autouse=True)
def short_probe_intervals(monkeypatch):
    monkeypatch.setattr(shared_client, "TIMEOUT_SECONDS", 10)  # a busy test machine is no faulty server
    monkeypatch.setattr(shared_client, "MIN_PROBE_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(shared_client, "MAX_PROBE_INTERVAL_SECONDS", 0.2)
    yield
    shared_client._unhealthy_servers.get().clear()  # ends the probes


def get_traffic(dataset):
    return dataset.view.table.objects.traffic


def wait_until_used_again(*servers):
    deadline = time.monotonic() + 20
    while set(servers) & set(shared_client._unhealthy_servers.get()):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_four_clients_through_two_servers_fetch_the_dataset_once(proxy, minio, s3_store, published, serve, client):
    ref, table = published
    servers = [serve(s3_store), serve(s3_store)]
    proxy.clear_requests()
    proxy.inject_delay(0.6, path=OBJECTS, times=3)  # longer than a server waits before it says "ask again"
    with ThreadPoolExecutor(4) as pool:
        datasets = list(pool.map(lambda _: client(ref, *(server.url for server in servers)), range(4)))
        assert all(result.equals(table) for result in pool.map(mldpfs.Dataset.to_arrow, datasets))
    stored = sum(minio.list_sizes(f"{s3_store}/objects").values())
    assert 0.95 * stored < proxy.count_downloaded_bytes() <= 1.1 * stored
    assert [get_traffic(dataset)["store_bytes"] for dataset in datasets] == [0] * 4
    assert all(server.get_metric("mldpfs_store_bytes_total") > stored / 8 for server in servers)
    assert sum(server.get_metric("mldpfs_requests_total", status="202") for server in servers)


def test_killing_a_server_mid_epoch_changes_nothing_and_it_is_used_again(s3_store, published, spawn, serve, tmp_path):
    ref, _ = published
    killed_server, other = spawn(s3_store), serve(s3_store)

    def stream(cache, **settings):
        # A cache this small holds the prefetching back, so that most of the epoch is fetched after the kill.
        options = {"cache_dir": str(tmp_path / cache), "cache_size": "1MB", "lanes": 1, "window": 2}
        return mldpfs.Stream(ref, batch_size=10, shuffle=True, **options, **settings)

    expected = [list(batch["blob"]) for batch in stream("direct")]
    batches = iter(stream("through", cache_servers=[killed_server.url, other.url]))
    actual = [list(next(batches)["blob"])]
    assert killed_server.get_metric("mldpfs_requests_total", route="read_object")
    killed_server.process.kill()
    killed_server.process.wait()
    actual += [list(batch["blob"]) for batch in batches]
    assert actual == expected
    assert killed_server.url in shared_client._unhealthy_servers.get()

    assert [list(batch["blob"]) for batch in stream("while down", cache_servers=[killed_server.url])] == expected
    assert killed_server.url in shared_client._unhealthy_servers.get()
    restarted_server = spawn(s3_store, killed_server.port)
    wait_until_used_again(killed_server.url)
    assert [list(batch["blob"]) for batch in stream("again", cache_servers=[killed_server.url])] == expected
    assert restarted_server.get_metric("mldpfs_sent_bytes_total", route="read_object") > 5e6
    restarted_server.process.send_signal(signal.SIGTERM)
    assert restarted_server.process.wait(10) in (0, -signal.SIGTERM)


@pytest.mark.parametrize("fault", ["hangs", "cuts", "resets", "fails"])
def test_faulty_server_gets_one_request_and_is_marked_unhealthy(fault, s3_store, published, serve, client, monkeypatch):
    monkeypatch.setattr(shared_client, "MIN_PROBE_INTERVAL_SECONDS", 1.5)
    if fault == "hangs":
        monkeypatch.setattr(shared_client, "TIMEOUT_SECONDS", 0.3)
    ref, table = published
    with closing(Proxy(serve(s3_store).port)) as proxy:
        {
            "hangs": lambda: proxy.inject_delay(30),
            "cuts": proxy.inject_truncation,
            "resets": proxy.inject_reset,
            "fails": proxy.inject_error,
        }[fault]()
        dataset = client(ref, proxy.endpoint)
        assert 1 <= len(proxy.requests) <= 2  # a reset may be an idle connection's, so it is tried again
        assert dataset.to_arrow().equals(table)
        assert len({request.path for request in proxy.requests}) == 1
        assert get_traffic(dataset)["shared_bytes"] == 0
        if fault == "hangs":
            proxy.clear_faults()
            monkeypatch.setattr(shared_client, "TIMEOUT_SECONDS", 5)
            wait_until_used_again(proxy.endpoint)
            assert get_traffic(client(ref, proxy.endpoint))["shared_bytes"]


def test_timeout_is_shared_with_other_processes(s3_store, published, serve, tmp_path, monkeypatch, caplog):
    ref, table = published
    monkeypatch.setattr(shared_client, "TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(shared_client, "MIN_PROBE_INTERVAL_SECONDS", 60)
    with closing(Proxy(serve(s3_store).port)) as proxy:

        def read_in_new_process(row):
            shared_client._unhealthy_servers.get().clear()
            dataset = mldpfs.open(ref, cache_servers=proxy.endpoint, cache_dir=str(tmp_path / "machine"))
            assert dataset.get(row) == table.slice(row, 1).to_pylist()[0]
            return dataset

        proxy.inject_delay(30)
        read_in_new_process(1)
        read_in_new_process(100)
        assert [record.getMessage().rpartition("(")[2] for record in caplog.records] == [
            "it was silent for 0.3 s)",
            "it timed out recently)",
        ]
        proxy.clear_faults()
        monkeypatch.setattr(shared_client, "TIMEOUT_SECONDS", 10)
        read_in_new_process(200)
        wait_until_used_again(proxy.endpoint)
        assert get_traffic(read_in_new_process(299))["store_bytes"] == 0


@pytest.fixture
def start_mock_server():
    """A server that answers every range with what `send(connection, length)` writes."""

    def start(send):
        def handle_connections():
            with suppress(OSError):
                while True:
                    with listener.accept()[0] as connection, suppress(ConnectionError):
                        first, last = connection.recv(65536).partition(b"bytes=")[2].split()[0].split(b"-")
                        length = int(last) - int(first) + 1
                        connection.sendall(
                            b"HTTP/1.1 206 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % length
                        )
                        send(connection, length)

        threading.Thread(target=handle_connections, daemon=True).start()
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield start


def test_wrong_bytes_are_never_used_or_cached(published, start_mock_server, client, caplog):
    ref, table = published
    url = start_mock_server(lambda connection, length: connection.sendall(bytes(length)))
    with caplog.at_level(logging.WARNING, "mldpfs"):
        dataset = client(ref, url)
        assert dataset.get(7, ["id"]) == {"id": 7}
        shared_client._unhealthy_servers.get().clear()
        assert dataset.get(7)["blob"] == table["blob"][7].as_py()  # a range, checked by its own checksums
        assert dataset.to_arrow().equals(table)
    assert [record.getMessage().count("its copy is corrupt") for record in caplog.records] == [1, 1]


def test_slow_server_is_marked_unhealthy(published, start_mock_server, client, caplog, monkeypatch):
    monkeypatch.setattr(shared_client, "TIMEOUT_SECONDS", 0.5)

    def send_slowly(connection, length):
        for _ in range(length):
            connection.sendall(b"x")
            time.sleep(0.02)

    assert client(published[0], start_mock_server(send_slowly)).to_arrow().equals(published[1])
    assert "too slowly" in caplog.text


def test_stalled_connection_does_not_mark_busy_server_unhealthy(published, s3_store, serve, client, monkeypatch):
    """One connection starves while others flow: its read is tried again, and the server stays in use."""
    ref, table = published
    server = serve(s3_store)
    client(ref, server.url).to_arrow()
    with closing(Proxy(server.port)) as proxy, ThreadPoolExecutor(1) as pool:
        dataset = client(ref, proxy.endpoint)
        monkeypatch.setattr(shared_client, "TIMEOUT_SECONDS", 0.5)
        monkeypatch.setattr(shared_client, "_ACTIVITY_WINDOW_SECONDS", 5)
        delay_rule = proxy.inject_delay(30, times=1)
        reading, others = (
            pool.submit(dataset.get, 5),
            shared_client._monitors.get()[proxy.endpoint].make_progress_callback(),
        )
        while not wait([reading], 0.02).done:
            others(1 << 20)
        assert reading.result() == table.slice(5, 1).to_pylist()[0]
    assert (delay_rule.hits, get_traffic(dataset)["store_bytes"]) == (1, 0)


def test_server_of_another_store_stays_healthy(published, serve, client, tmp_path, caplog):
    ref, table = published
    server = serve(str(tmp_path / "other"))
    assert client(ref, server.url).to_arrow().equals(table)
    assert server.get_metric("mldpfs_requests_total", status="404") > 10
    assert not caplog.records


def test_wrong_token_logs_warning_and_falls_back_to_store(s3_store, published, serve, client, caplog):
    ref, table = published
    server = serve(s3_store, token="right")
    assert get_traffic(client(ref, server.url, token="right"))["store_bytes"] == 0
    assert client(ref, server.url, token="wrong").to_arrow().equals(table)
    assert "MLDPFS_TOKEN" in caplog.text


def test_a_warm_server_serves_while_its_store_is_down(proxy, s3_store, published, serve, client, always_fresh):
    ref, table = published
    server = serve(s3_store)
    cold_client = client(ref, server.url)
    client(ref, server.url).to_arrow()
    proxy.start_outage()
    assert cold_client.to_arrow().equals(table)


def test_server_without_cache_space_serves_slow_objects(proxy, s3_store, published, serve, client):
    ref, table = published
    dataset = client(ref, serve(s3_store, cache_size=0).url)
    dataset.get(1)
    proxy.inject_delay(0.6, path=OBJECTS)
    assert pickle.loads(pickle.dumps(dataset)).get(299) == table.slice(299).to_pylist()[0]
    assert not shared_client._unhealthy_servers.get()


def test_rendezvous_hashing_is_balanced_and_moves_objects_only_to_new_server():
    ids = [encode_object(as_bytes(np.int64(number).tobytes()), 0)[0] for number in range(4000)]
    urls = [f"http://cache-{number}:8642" for number in range(5)]
    before = list(map(shared_client.SharedCache(urls[:4], ClientIdentity()).select_server, ids))
    after = list(
        map(shared_client.SharedCache([url + "/" for url in reversed(urls)], ClientIdentity()).select_server, ids)
    )
    assert all(700 < object_count < 900 for object_count in Counter(after).values())
    assert {new for old, new in zip(before, after) if old != new} == {urls[4]}


@pytest.mark.parametrize("url", ["cache-1:8642", "ftp://cache", "http://", "http://me:hunter2@cache", "http://a:b"])
def test_malformed_server_url_is_rejected_without_being_printed(url):
    with pytest.raises(InvalidArgument, match="looks like http://host") as error:
        shared_client.SharedCache([url], ClientIdentity())
    assert "hunter2" not in str(error.value)
