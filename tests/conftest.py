"""Fixtures for every test. They set environment variables, so child processes share them.

isolation    Automatic. A fresh MLDPFS_STORE and MLDPFS_CACHE_DIR (outside `tmp_path`), dummy AWS credentials, a
             region, and a loopback endpoint that refuses connections. Its value is their parent directory.
minio        The session's server: `.endpoint`, `.bucket`, `.create_client()` (botocore), `.list_sizes(url)`.
s3_store     A fresh `s3://bucket/prefix`, with AWS_ENDPOINT_URL set.
store        Runs the test twice: with a fresh local path, and with `s3_store`. A str; also set as MLDPFS_STORE.
proxy        A proxy between AWS_ENDPOINT_URL and MinIO that records requests and injects faults. Request it together
             with `s3_store`, in any order. tests/support/proxy.py documents its methods.
postgres     The session's PostgreSQL server: `.url`, `.data_directory`.
fuse         Needs a real mount. Use it as a fixture or as `@pytest.mark.fuse`.
shared_data  The directory of real files from other projects, `../shared/data`. Skips when absent.

A test whose program or package is missing skips and says why. With CI=true every skip is a failure, except through
`tests.support.needs.skip_unsupported`. Hypothesis runs seeded and without deadlines.
"""

import os
import socket
import sys
import uuid
from pathlib import Path

import hypothesis
import pytest

from tests.support.minio import NO_USAGE_REPORTS, build_aws_environment, run_minio
from tests.support.needs import require_fuse, require_program, skip_missing, skip_unsupported
from tests.support.postgres import find_programs, run_postgres
from tests.support.proxy import Proxy

pytest_plugins = ["tests.support.strict_skips"]

INHERITED_SETTINGS = ("AWS_", "MLDPFS_", "FSSPEC_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURM_", "TF_CONFIG")

hypothesis.settings.register_profile(
    "seeded", deadline=None, derandomize=True, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("fuse") and "fuse" not in item.fixturenames:
            item.fixturenames.insert(0, "fuse")


def set_directory_variables(patch, directory):
    """Point the default store, the cache and the XDG directories at subdirectories of `directory`."""
    patch.setenv("MLDPFS_STORE", str(directory / "store"))
    patch.setenv("MLDPFS_CACHE_DIR", str(directory / "cache"))
    for category in ("DATA", "STATE"):
        patch.setenv(f"XDG_{category}_HOME", str(directory / category.lower()))


def clear_s3_clients():
    # fsspec reuses a filesystem object, and with it the endpoint of an earlier test.
    if s3fs := sys.modules.get("s3fs"):
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture(scope="session", autouse=True)
def _session_isolation(tmp_path_factory):
    """Isolate the fixtures that have a wider scope than one test."""
    with pytest.MonkeyPatch.context() as patch, socket.socket() as never_listening:
        never_listening.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.startswith(INHERITED_SETTINGS)]:
            patch.delenv(name)
        endpoint = f"http://127.0.0.1:{never_listening.getsockname()[1]}"
        for name, value in (build_aws_environment(endpoint) | NO_USAGE_REPORTS).items():
            patch.setenv(name, value)
        patch.setenv("MLDPFS_AUDIT_READS", "0")  # a request in the background would break tests that count requests
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        set_directory_variables(patch, tmp_path_factory.mktemp("session"))
        yield


@pytest.fixture(autouse=True)
def isolation(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("isolation")
    set_directory_variables(monkeypatch, directory)
    clear_s3_clients()
    return directory


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    require_program("minio", "run scripts/install-programs minio")
    with run_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def _s3_endpoint(minio, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)


@pytest.fixture
def s3_store(minio, _s3_endpoint):
    return f"s3://{minio.bucket}/{uuid.uuid4().hex[:12]}"


@pytest.fixture(params=["local", "s3"])
def store(request, isolation, monkeypatch):
    url = request.getfixturevalue("s3_store") if request.param == "s3" else str(isolation / "store")
    monkeypatch.setenv("MLDPFS_STORE", url)
    return url


@pytest.fixture
def proxy(minio, _s3_endpoint, monkeypatch):
    proxy = Proxy(minio.port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
    clear_s3_clients()
    yield proxy
    proxy.close()


@pytest.fixture(scope="session")
def postgres():
    if find_programs() is None:
        skip_missing("PostgreSQL is not installed: install the postgresql package")
    with run_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def fuse():
    require_fuse()


@pytest.fixture(scope="session")
def shared_data(pytestconfig):
    directory = pytestconfig.rootpath.parent / "shared" / "data"
    if not directory.is_dir():
        skip_unsupported(f"no sample files at {directory}")
    return directory
