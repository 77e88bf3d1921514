"""A private MinIO server on loopback, for tests and benchmarks."""

from __future__ import annotations

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ACCESS_KEY = "test-access-key"
SECRET_KEY = "test-secret-key"
REGION = "us-east-1"
BUCKET = "mldpfs-test"
STARTUP_TIMEOUT_SECONDS = 90


def build_aws_environment(endpoint: str) -> dict[str, str]:
    """Return variables that fully configure an S3 client, so that it uses no profile or metadata service."""
    return {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


NO_USAGE_REPORTS = {
    "MINIO_UPDATE": "off",
    "MINIO_CALLHOME_ENABLE": "off",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "DO_NOT_TRACK": "1",
}


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@dataclass(frozen=True)
class Minio:
    """The address of a running S3 server."""

    port: int
    ca_bundle: Path | None = None
    bucket: str = BUCKET

    @property
    def endpoint(self) -> str:
        return f"{'https' if self.ca_bundle else 'http'}://127.0.0.1:{self.port}"

    def create_client(self) -> Any:
        """Return a botocore S3 client that connects directly to the server."""
        import botocore.config
        import botocore.handlers
        import botocore.session

        session = botocore.session.get_session()
        # In botocore 1.41, an empty PUT with `Expect: 100-continue` makes the next request on its connection hang.
        session.unregister("before-call.s3", botocore.handlers.add_expect_header)
        return session.create_client(
            "s3",
            endpoint_url=self.endpoint,
            region_name=REGION,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            verify=str(self.ca_bundle) if self.ca_bundle else None,
            config=botocore.config.Config(retries={"total_max_attempts": 1}),
        )

    def list_sizes(self, url: str) -> dict[str, int]:
        """Return the size of every object under an `s3://bucket/prefix` URL, by key."""
        bucket, _, prefix = url.removeprefix("s3://").rstrip("/").partition("/")
        pages = (
            self.create_client()
            .get_paginator("list_objects_v2")
            .paginate(Bucket=bucket, Prefix=prefix and f"{prefix}/")
        )
        return {item["Key"]: item["Size"] for page in pages for item in page.get("Contents", [])}


@contextmanager
def run_minio(directory: Path, ca_bundle: Path | None = None, port: int = 0) -> Iterator[Minio]:
    """Serve `directory/data`. It uses TLS if `directory/certs` has a key pair, which `ca_bundle` must verify."""
    server = Minio(port or find_free_port(), ca_bundle)
    (directory / "data").mkdir(parents=True, exist_ok=True)
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{server.port}"]
    command += ["--certs-dir", str(directory / "certs"), str(directory / "data")]
    settings = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY, "MINIO_BROWSER": "off"}
    with run_s3_server(server, command, settings, directory):
        yield server


@contextmanager
def run_s3_server(server: Minio, command: list[str], settings: dict[str, str], directory: Path) -> Iterator[None]:
    """Start an S3 server with `command`, yield once its bucket exists, and then kill it."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MINIO_", "WEED_"))}
    environment |= NO_USAGE_REPORTS | settings
    log = directory / "server.log"
    with log.open("wb") as output:
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        _create_bucket_when_ready(server, process, log)
        yield
    finally:
        process.kill()
        process.wait()


def _create_bucket_when_ready(server: Minio, process: subprocess.Popen[bytes], log: Path) -> None:
    from botocore.exceptions import BotoCoreError, ClientError

    client = server.create_client()
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while True:
        try:
            client.create_bucket(Bucket=server.bucket)
            return
        except client.exceptions.BucketAlreadyOwnedByYou:
            return
        except (BotoCoreError, ClientError) as error:
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the S3 server did not start:\n{log.read_text()}") from error
            time.sleep(0.05)
