"""Streams and writes while the interpreter shuts down."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

import mldpfs
from tests.support.rows import write_blob_rows, write_numbered_rows


@pytest.fixture
def named_host(store, monkeypatch):
    """Address MinIO by a name that must be resolved."""
    if store.startswith("s3://"):
        monkeypatch.setenv("AWS_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost"))


def run_program(source):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_thread_streams_and_writes_after_main_thread_returns(named_host):
    write_numbered_rows(500)
    output = run_program("""
        import threading, mldpfs
        def train():
            threading.main_thread().join()
            row_count = sum(len(batch["id"]) for batch in mldpfs.Stream("rows", 10, shuffle=True))
            print(mldpfs.write({"row_count": [row_count]}, "results").name)
        threading.Thread(target=train).start()
    """)
    assert output == "results\n"
    assert next(iter(mldpfs.Stream("results")))["row_count"].tolist() == [500]


@pytest.mark.parametrize("main_statement", ["pass", "mldpfs.write({'id': [1]}, 'first'); list(mldpfs.Stream('first'))"])
def test_atexit_handler_streams_and_writes(named_host, main_statement):
    write_numbered_rows(500)
    output = run_program(f"""
        import atexit, mldpfs
        atexit.register(lambda: print(len(list(mldpfs.Stream(mldpfs.write({{"loss": [0.1]}}, "results"))))))
        {main_statement}
    """)
    assert output == "1\n"


def test_fsspec_resolves_host_names_in_atexit_handler():
    output = run_program("""
        import atexit, mldpfs
        from fsspec.asyn import sync
        from mldpfs.store.fsspec_store import open_filesystem
        def resolve_host():
            filesystem, _ = open_filesystem("http://localhost/", {})
            print(sync(filesystem.loop, filesystem.loop.getaddrinfo, "127.0.0.1", 80)[0][4][0])
        atexit.register(resolve_host)
    """)
    assert output == "127.0.0.1\n"


def test_live_iterators_print_nothing_at_exit():
    mldpfs.write({"tokens": [[1, 2, 3]] * 5000}, "tokens")
    output = run_program("""
        import mldpfs
        from mldpfs.loaders.torch import StreamingDataLoader, StreamingDataset
        options = {"batch_size": 2, "shuffle": True, "pack": mldpfs.Pack("tokens", 16)}
        iterator = iter(StreamingDataLoader(StreamingDataset("tokens", **options)))
        plain_iterator = iter(mldpfs.Stream("tokens", **options))
        print(len(next(iterator)["tokens"]), len(next(plain_iterator)["tokens"]))
    """)
    assert output == "2 2\n"


@pytest.mark.parametrize("block_size", [50_000, 2_000_000])  # the larger blocks use Arrow's S3 client
def test_interrupt_does_not_wait_for_stalled_requests(proxy, s3_store, monkeypatch, tmp_path, block_size):
    monkeypatch.setenv("MLDPFS_STORE", s3_store)
    write_blob_rows(400, size=block_size // 20, block_size=block_size)
    source = """if True:
        import signal, sys, mldpfs
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stream = mldpfs.Stream("blobs", 400, cache_dir=sys.argv[1])
        print("opened", flush=True)
        input()
        list(stream)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source, tmp_path / "empty-cache"], text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "opened\n"
            proxy.inject_stall(method="GET", path="/objects/")
            print(file=process.stdin, flush=True)
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=12)  # a stalled request lasts 15 seconds
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT and errors.count("Traceback") == 1, errors
