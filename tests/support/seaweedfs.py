"""A private SeaweedFS server on loopback: a second S3 implementation for concurrency tests."""

from contextlib import contextmanager
from pathlib import Path

from tests.support.minio import Minio, build_aws_environment, find_free_port, run_s3_server


@contextmanager
def run_seaweedfs(directory):
    server = Minio(find_free_port())
    flags = {
        "dir": directory,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.electionTimeout": "1s",
        "master.volumeSizeLimitMB": 64,
        "volume.minFreeSpace": 0,
        "s3.port": server.port,
        "s3.port.iceberg": 0,
        **{f"{part}.port": find_free_port() for part in ("master", "volume", "filer")},
        **{f"{part}.port.grpc": find_free_port() for part in ("master", "volume", "filer", "s3")},
    }
    command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    # SeaweedFS uses the AWS keys in its environment as the administrator's keys.
    try:
        with run_s3_server(server, command, build_aws_environment(server.endpoint), directory):
            yield server
    finally:
        for port in (value for name, value in flags.items() if ".port" in name and value):
            for socket in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):  # no flag relocates all of these sockets
                socket.unlink()
