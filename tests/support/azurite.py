"""Azurite, Microsoft's emulator of Azure Blob Storage, on a loopback port and without telemetry."""

import base64
import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.minio import STARTUP_TIMEOUT_SECONDS, find_free_port
from tests.support.needs import require_program
from tests.support.waiting import wait_until

ACCOUNT = "testaccount"
ACCOUNT_KEY = base64.b64encode(b"a dummy key for the emulator").decode()


def format_connection_string(endpoint: str, account_key: str = ACCOUNT_KEY) -> str:
    return f"AccountName={ACCOUNT};AccountKey={account_key};BlobEndpoint={endpoint}/{ACCOUNT}"


@contextmanager
def run_azurite(directory: Path) -> Iterator[int]:
    """Yield the port of a server that keeps its blobs in memory."""
    require_program("azurite-blob", "run scripts/install-programs azurite-blob")
    port = find_free_port()
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}

    def is_listening() -> bool:
        assert process.poll() is None, f"Azurite exited with status {process.returncode}"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, cwd=directory, env=environment, stdin=subprocess.DEVNULL) as process:
        try:
            wait_until(is_listening, STARTUP_TIMEOUT_SECONDS)
            yield port
        finally:
            process.kill()
