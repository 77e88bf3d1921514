"""cloud: runs a test with gcsfs against a mock of GCS, and with adlfs against Azurite, each behind a fault proxy."""

import importlib.util
import os
import uuid
from dataclasses import dataclass

import fsspec.config
import pytest

from tests.support.azurite import format_connection_string, run_azurite
from tests.support.gcs_mock import BUCKET, run_gcs_mock
from tests.support.needs import skip_missing
from tests.support.proxy import Proxy


@dataclass
class Cloud:
    name: str
    port: int  # of the server
    url: str  # a fresh prefix; its subdirectory `store` is MLDPFS_STORE
    proxy: Proxy
    monkeypatch: pytest.MonkeyPatch

    def set_endpoint(self, endpoint):
        self.monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)
        self.monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", format_connection_string(endpoint))


def require_package(name):
    if importlib.util.find_spec(name) is None:
        skip_missing(f"{name} is not installed")


@pytest.fixture(scope="session")
def gcs_port():
    require_package("gcsfs")
    with run_gcs_mock() as port:
        yield port


@pytest.fixture(scope="session")
def azure_port(tmp_path_factory):
    require_package("adlfs")
    from azure.storage.blob import BlobServiceClient

    with run_azurite(tmp_path_factory.mktemp("azurite")) as port:
        with BlobServiceClient.from_connection_string(format_connection_string(f"http://127.0.0.1:{port}")) as client:
            client.create_container(BUCKET)
        yield port


@pytest.fixture(autouse=True)
def _cloud_isolation(monkeypatch):
    """Remove inherited credentials, and make gcsfs anonymous so that it queries no metadata server."""
    for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_", "STORAGE_EMULATOR"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "10")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
    monkeypatch.setenv("FSSPEC_GCS_TOKEN", "anon")
    monkeypatch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})


@pytest.fixture(params=["gcs", "azure"])
def cloud(request, monkeypatch, isolation, _cloud_isolation):
    port = request.getfixturevalue(f"{request.param}_port")
    protocol = "gs" if request.param == "gcs" else "az"
    cloud = Cloud(request.param, port, f"{protocol}://{BUCKET}/{uuid.uuid4().hex[:12]}", Proxy(port), monkeypatch)
    cloud.set_endpoint(cloud.proxy.endpoint)
    monkeypatch.setenv("MLDPFS_STORE", f"{cloud.url}/store")
    yield cloud
    cloud.proxy.close()
