"""`serve(store, **settings)` starts a server in a thread, and `spawn(store)` in a process. Both return a handle."""

import subprocess
import tempfile
import threading
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from mldpfs.server.main import create_server
from mldpfs.versions.settings import Settings


@dataclass
class RunningServer:
    url: str
    process: subprocess.Popen | None = None

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    def get(self, path, headers=None, method="GET", **fields):
        pairs = [
            (name, item) for name, value in fields.items() for item in (value if isinstance(value, list) else [value])
        ]
        return urllib3.request(
            method, self.url + path, fields=pairs or None, headers=headers, retries=False, timeout=60
        )

    def get_json(self, path, **fields):
        response = self.get(path, **fields)
        assert response.status == 200, response.data
        return response.json()

    def get_metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").data.decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        )


def start_in_thread(stack, store=None, request_seconds=30, **settings):
    settings.setdefault("cache_dir", stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
    server, listener, url = create_server("127.0.0.1", 0, request_seconds, Settings(store, **settings))
    server.force_exit = True
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    stack.callback(thread.join, 10)
    stack.callback(setattr, server, "should_exit", True)
    return RunningServer(url)


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda *arguments, **settings: start_in_thread(stack, *arguments, **settings)


@pytest.fixture(scope="module")
def serve_for_module():
    with ExitStack() as stack:
        yield lambda *arguments, **settings: start_in_thread(stack, *arguments, **settings)


@pytest.fixture
def spawn(tmp_path):
    def start(store, port=0):
        cache = tempfile.mkdtemp(dir=tmp_path)
        command = ["mldpfs", "serve", store, "--port", str(port), "--cache-dir", cache]
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        return RunningServer(process.stdout.readline().strip(), process)

    with ExitStack() as stack:
        yield start


@pytest.fixture
def always_fresh(monkeypatch):
    """Servers in threads read the logs for each request, so a test need not wait for them to notice a change."""
    monkeypatch.setattr("mldpfs.server.services.version_registry.LOG_TTL_SECONDS", 0)
    monkeypatch.setattr("mldpfs.server.services.version_registry.CATALOGUE_TTL_SECONDS", 0)
