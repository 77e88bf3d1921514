"""The S3 server of the benchmarks: MinIO on loopback, with optional TLS and traffic shaping."""

from __future__ import annotations

import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import shaper
from tests.support.minio import Minio, build_aws_environment, run_minio


@dataclass(frozen=True)
class S3:
    minio: Minio
    home: Path

    @property
    def env(self) -> dict[str, str]:
        """Environment variables that direct botocore, object_store, curl, Mosaic and rclone (remote `s3:`) here."""
        env = build_aws_environment(self.minio.endpoint)
        env |= {
            "S3_ENDPOINT_URL": self.minio.endpoint,
            "RCLONE_CONFIG": str(self.home / "rclone.conf"),
            "RCLONE_CONFIG_S3_TYPE": "s3",
            "RCLONE_CONFIG_S3_PROVIDER": "Minio",
            "RCLONE_CONFIG_S3_ENDPOINT": self.minio.endpoint,
            "RCLONE_CONFIG_S3_REGION": env["AWS_REGION"],
            "RCLONE_CONFIG_S3_ACCESS_KEY_ID": env["AWS_ACCESS_KEY_ID"],
            "RCLONE_CONFIG_S3_SECRET_ACCESS_KEY": env["AWS_SECRET_ACCESS_KEY"],
        }
        if self.minio.ca_bundle:
            ca_variables = ["AWS_CA_BUNDLE", "SSL_CERT_FILE", "CURL_CA_BUNDLE", "RCLONE_CA_CERT"]
            env |= dict.fromkeys(ca_variables, str(self.minio.ca_bundle))
        return env

    def get_url(self, prefix: str) -> str:
        return f"s3://{self.minio.bucket}/{prefix}"

    def upload(self, directory: Path, prefix: str) -> None:
        client = self.minio.create_client()

        def put(path: Path) -> None:
            key = f"{prefix}/{path.relative_to(directory)}"
            client.put_object(Bucket=self.minio.bucket, Key=key, Body=path.read_bytes())

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(put, filter(Path.is_file, directory.rglob("*"))))

    def get_directory(self, prefix: str) -> Path:
        """Return the directory in which MinIO stores the objects under `prefix`."""
        return self.home / "data" / self.minio.bucket / prefix

    def remove(self, prefix: str) -> None:
        """Delete the objects under `prefix` on disk. MinIO has no index of them, and this is faster than its API."""
        shutil.rmtree(self.get_directory(prefix), ignore_errors=True)


@contextmanager
def run_s3_server(home: Path, tls: bool) -> Iterator[tuple[S3, S3]]:
    """Start MinIO, and yield a direct endpoint and a traffic-shaped endpoint."""
    ca_bundle = _write_certificates(home / "certs") if tls else None
    with run_minio(home, ca_bundle) as minio, run_shaper(S3(minio, home)) as delayed:
        yield S3(minio, home), delayed


@contextmanager
def run_shaper(s3: S3, total_rate: float | None = None) -> Iterator[S3]:
    """Yield `s3` behind a new relay, whose connections are limited to `total_rate` bytes per second in total."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        arguments = [listener.fileno(), s3.minio.port, *([total_rate] if total_rate else [])]
        command = [sys.executable, "-m", shaper.__name__, *map(str, arguments)]
        with subprocess.Popen(command, pass_fds=[listener.fileno()], cwd=Path(__file__).parent.parent) as relay:
            try:
                yield replace(s3, minio=replace(s3.minio, port=listener.getsockname()[1]))
            finally:
                relay.kill()


def _write_certificates(directory: Path) -> Path:
    """Write a certificate for 127.0.0.1, and return the path of its CA. rustls rejects self-signed certificates."""
    directory.mkdir(parents=True, exist_ok=True)
    base_command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 30"
    authority = "-subj /CN=benchmark-authority -keyout ca.key -out ca.crt -addext keyUsage=critical,keyCertSign"
    server = (
        "-subj /CN=127.0.0.1 -keyout private.key -out public.crt -CA ca.crt -CAkey ca.key"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    )
    for options in (authority, server):
        subprocess.run(f"{base_command} {options}".split(), cwd=directory, check=True, capture_output=True)
    return directory / "ca.crt"
