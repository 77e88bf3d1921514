"""Faults between the client and MinIO, while a stream and a mount are both in the middle of an epoch.

Packs are large enough to use every S3 client, and the cache is too small for a mount to prefetch them.
"""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import botocore.session
import pytest

import mldpfs
from mldpfs.errors import StoreUnavailable
from mldpfs.store.factory import open_store
from tests.faults.forms import sample_cases
from tests.faults.readers import publish_files, read_by_mount, read_by_stream, verify_epoch
from tests.support.minio import REGION, run_minio
from tests.support.needs import require_program
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

FILE_COUNT, FILE_BYTES = 30, 1_100_000
READERS = {"stream": read_by_stream, "mount": read_by_mount}
pytestmark = pytest.mark.fuse


def block_stream_prefetch(proxy):
    """Reset requests for the second half of the stream's objects until the returned fault's `times` is 0.

    Otherwise the stream would prefetch all of so short an epoch before the test injects its fault.
    """
    allowed_paths = set()

    def is_blocked(request):
        if len(allowed_paths) < FILE_COUNT // 2:
            allowed_paths.add(request.path)
        return request.path not in allowed_paths

    return proxy.inject_reset(path="network-stream/objects/", when=is_blocked)


@contextmanager
def pause_mid_epoch(bucket, proxy, directory):
    """Read one file with each reader, and yield a function that resumes them. On exit, verify both epochs."""
    with ThreadPoolExecutor(len(READERS)) as pool, ExitStack() as stack:
        epochs, remainders, prefetch_block = [], [], block_stream_prefetch(proxy)
        for name, reader in READERS.items():
            ref = f"s3://{bucket}/network-{name}/files@1.0.0"
            epochs.append(
                verify_epoch(
                    stack.enter_context(
                        reader(ref, directory, cache_dir=directory / f"{name}-cache", cache_size="4MB")
                    ),
                    FILE_BYTES,
                )
            )
        first_indices = list(map(next, epochs))

        def resume_readers():
            prefetch_block.times = 0
            remainders.extend(pool.submit(list, epoch) for epoch in epochs)

        yield resume_readers
        for first, remainder in zip(first_indices, remainders, strict=True):
            assert sorted([first, *remainder.result()]) == list(range(FILE_COUNT))


def publish_datasets(server, directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        for name in READERS:
            publish_files(directory, f"s3://{server.bucket}/network-{name}/files", FILE_COUNT, FILE_BYTES, "1200kB")
    return server.bucket


@pytest.fixture(scope="module")
def bucket(minio, tmp_path_factory):
    return publish_datasets(minio, tmp_path_factory.mktemp("network"))


def inject_for_each_reader(inject, **match):
    return [inject(path=f"network-{name}/objects/", **match) for name in READERS]


@pytest.mark.parametrize("seed", sample_cases(range(10), 1, "network"))
def test_readers_retry_resets_truncated_bodies_and_503s(bucket, proxy, tmp_path, seed):
    rng = random.Random(seed)
    with pause_mid_epoch(bucket, proxy, tmp_path) as resume_readers:
        faults = []
        for inject in (proxy.inject_reset, proxy.inject_truncation, proxy.inject_error):
            faults += inject_for_each_reader(inject, method="GET", times=1)
            inject_for_each_reader(inject, when=lambda _: rng.random() < 0.15)
        resume_readers()
    assert all(fault.hits for fault in faults)


def test_object_corrupted_in_transit_is_downloaded_again(bucket, proxy, tmp_path):
    with pause_mid_epoch(bucket, proxy, tmp_path) as resume_readers:
        faults = inject_for_each_reader(proxy.inject_bit_flip, method="GET", times=1)
        resume_readers()
    assert all(fault.hits for fault in faults)


def test_stalls_before_and_within_a_body_time_out_and_are_retried(bucket, proxy, tmp_path):
    with pause_mid_epoch(bucket, proxy, tmp_path) as resume_readers:
        faults = inject_for_each_reader(proxy.inject_stall, method="GET", times=1)
        faults.append(proxy.inject_delay(3600, path="network-stream/objects/", when=lambda _: faults[0].hits, times=1))
        resume_readers()
    assert all(fault.hits for fault in faults)


def test_readers_survive_a_server_restart(tmp_path, monkeypatch):
    require_program("minio", "run scripts/install-programs minio")
    with ExitStack() as stack, ExitStack() as first_run:
        server = first_run.enter_context(run_minio(tmp_path / "minio"))
        second_run = stack.enter_context(ExitStack())
        bucket, proxy = publish_datasets(server, tmp_path), Proxy(server.port)
        stack.callback(proxy.close)
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        with pause_mid_epoch(bucket, proxy, tmp_path) as resume_readers:
            first_run.close()
            proxy.clear_requests()
            resume_readers()
            wait_until(lambda: all(proxy.list_requests(path=f"network-{name}/") for name in READERS))
            second_run.enter_context(run_minio(tmp_path / "minio", port=server.port))


@pytest.fixture
def expire_credentials(minio, proxy, tmp_path, monkeypatch):
    """Load temporary keys from a file. Return a function that expires them and writes new ones to the file."""
    sts = botocore.session.get_session().create_client("sts", REGION, endpoint_url=minio.endpoint)
    fields = {"aws_access_key_id": "AccessKeyId", "aws_secret_access_key": "SecretAccessKey"}
    fields["aws_session_token"] = "SessionToken"

    def create_keys():
        keys = sts.assume_role(RoleArn="arn:aws:iam::0:role/reader", RoleSessionName="test")["Credentials"]
        (tmp_path / "new").write_text(
            "[default]\n" + "".join(f"{name} = {keys[field]}\n" for name, field in fields.items())
        )
        (tmp_path / "new").replace(tmp_path / "keys")
        return keys["AccessKeyId"]

    def expire_credentials():
        issued_key_ids.append(create_keys())

    issued_key_ids = [create_keys()]
    proxy.inject_error(400, when=lambda request: issued_key_ids[-1] not in request.headers["Authorization"])
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "10")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return expire_credentials


def test_readers_reload_expired_credentials(bucket, proxy, expire_credentials, tmp_path):
    with pause_mid_epoch(bucket, proxy, tmp_path) as resume_readers:
        expire_credentials()
        resume_readers()
    assert all(
        any(request.status == 400 for request in proxy.list_requests(path=f"network-{name}/")) for name in READERS
    )


def test_publisher_reloads_repeatedly_expired_credentials(s3_store, proxy, expire_credentials):
    def generate_rows():
        expire_credentials()
        yield {"data": os.urandom(5000)}

    for count in range(1, 4):
        assert len(mldpfs.open(mldpfs.write(generate_rows(), f"{s3_store}/rows", append=True))) == count
    assert any(request.status == 400 for request in proxy.list_requests("HEAD"))
    store = open_store(s3_store)
    assert [store.get_size("absent") for _ in range(30)] == [None] * 30
    assert "botocore" not in proxy.requests[-1].headers["User-Agent"].lower(), "the fast client must come back"


def test_stream_resumes_from_its_state_after_an_outage(bucket, proxy, monkeypatch):
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "0.3")
    ref, paths = f"s3://{bucket}/network-stream/files@1.0.0", []
    stream = mldpfs.Stream(ref, 1, True, lanes=1, window=1, cache_size=0)
    block_stream_prefetch(proxy)
    with pytest.raises(StoreUnavailable, match="did not answer"):
        for batch in stream:
            paths += list(batch["path"])
    assert paths
    proxy.clear_faults()
    monkeypatch.delenv("MLDPFS_RETRY_SECONDS")
    resumed = mldpfs.Stream(ref, 1, True, columns=["path"])
    resumed.load_state_dict(stream.state_dict())
    assert sorted(map(int, paths + [batch["path"][0] for batch in resumed])) == list(range(FILE_COUNT))
