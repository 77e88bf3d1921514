"""Interrupts each operation that writes, at each of its calls to the store.

Each name must then have its old versions or its new ones, all must verify, and a rerun must complete the operation.
"""

import errno
import multiprocessing
import os
import shutil
import signal
import sys
from collections import defaultdict
from itertools import count

import pytest

import mldpfs
from mldpfs.cache.disk import DiskCache
from mldpfs.errors import MldpfsError, NotPermitted
from mldpfs.store.factory import open_store
from tests.faults.forms import sample_cases
from tests.faults.sample_store import list_live_versions, make_files, make_rows, publish_sample_store
from tests.governance.traces import find_files_containing, iter_stored_files
from tests.support.trees import make_tree

fork = multiprocessing.get_context("fork")
HANDLED_ERROR_STATUS = 7  # the exit status after an error that the command line would explain
ERASED_CELL = make_rows([2])["data"][0].as_py()


def publish_draft(_):
    with mldpfs.draft("table:labels") as draft:
        draft.put({"id": 3, "label": "three"})
    mldpfs.publish("table:labels")


OPERATIONS = {
    "import": lambda directory: mldpfs.import_data(directory / "second", "files", progress=False),
    "append": lambda directory: mldpfs.import_data(directory / "more.csv", "numbers", append=True, progress=False),
    "publish": publish_draft,
    "compact": lambda _: mldpfs.compact("table", sort_by="text"),
    "erase": lambda _: mldpfs.erase("table", [2]),
    "gc": lambda _: mldpfs.gc(),
}


def read_live_versions(verify=True):
    """Return the rows of each live version by name, with None for a name that may not be read."""
    versions_by_name = defaultdict(dict)
    for ref in list_live_versions():
        try:
            versions_by_name[ref.full_name][ref.version] = mldpfs.open(ref, cache_size=0).to_arrow()
        except NotPermitted:
            versions_by_name[ref.full_name] = None
        else:
            assert not verify or mldpfs.verify(ref, progress=False)["problems"] == []
    return versions_by_name


class TrialRunner:
    """Runs one operation repeatedly, each time in a new process and from the same initial state."""

    def __init__(self, operation, directory, monkeypatch):
        self.operation, self.directory, self.monkeypatch = operation, directory, monkeypatch
        publish_sample_store(directory)
        make_tree(directory / "second", make_files(range(3, 9)))
        (directory / "more.csv").write_text("number\n2\n3\n")
        mldpfs.write({"number": [1]}, "numbers")
        mldpfs.purge(mldpfs.write(make_rows(range(3, 9)), "garbage", block_size=10_000))
        self.initial_files, self.old_versions = dict(iter_stored_files()), read_live_versions(verify=False)
        self.restore_initial_state()
        OPERATIONS[operation](directory)  # in this process, so that its children need import nothing
        self.new_versions = read_live_versions(verify=False)
        assert self.old_versions != self.new_versions or dict(iter_stored_files()).keys() < self.initial_files.keys()

    def restore_initial_state(self):
        store, current_files = open_store(), dict(iter_stored_files())
        for path in current_files.keys() - self.initial_files.keys():
            store.delete(path)
        for path, data in self.initial_files.items() - current_files.items():
            store.put(path, data)
        for directory in (DiskCache().directory, self.directory / "drafts"):
            shutil.rmtree(directory, ignore_errors=True)
        (self.directory / "drafts").mkdir()
        self.monkeypatch.setenv("MLDPFS_DRAFTS", str(self.directory / "drafts/drafts.sqlite"))

    def make_process(self, prepare):
        """Restore the initial state, and return an unstarted process that calls `prepare` and then the operation."""

        def run():
            prepare()
            try:
                OPERATIONS[self.operation](self.directory)
            except (MldpfsError, OSError):
                sys.exit(HANDLED_ERROR_STATUS)

        self.restore_initial_state()
        return fork.Process(target=run)

    def check(self, status, case):
        """Assert that the store is consistent after an exit with `status`, and that a rerun completes the operation."""
        for name, versions in read_live_versions().items():
            allowed = [self.new_versions[name]]
            if status:
                allowed.append(self.old_versions[name])
            # After its members are replaced and before it is, a package must not return the erased rows.
            if status and self.operation == "erase" and name == "study":
                allowed.append(None)
            assert versions in allowed, (name, case)
        OPERATIONS[self.operation](self.directory)
        if self.operation == "erase":
            assert not find_files_containing(ERASED_CELL, DiskCache().directory), case
        assert not mldpfs.gc().deferred_by and not open_store().list_directory("gc/claims"), case
        assert read_live_versions() == self.new_versions, case
        assert mldpfs.gc(dry_run=True).objects == 0, case


@pytest.fixture(params=OPERATIONS)
def operation(request):
    return request.param


def run_process(process):
    process.start()
    process.join()
    return process.exitcode


MODIFYING_EVENTS = {"os.link", "os.rename", "os.remove", "os.mkdir"}


def make_hook_installer(writes_only, call):
    """Return a function that installs an audit hook, which calls `call(index, path)` for each store access.

    Python raises an audit event before each system call on a path, so `call` can abort it.
    """
    root, call_counter = open_store().url, count()

    def handle_audit_event(event, arguments):
        if event in MODIFYING_EVENTS or event in ("open", "os.scandir"):
            is_write = event in MODIFYING_EVENTS or (event == "open" and arguments[2] & os.O_CREAT)
            path = str(arguments[event in ("os.link", "os.rename")])
            if path.startswith(root) and (is_write or not writes_only):
                call(next(call_counter), path)

    return lambda: sys.addaudithook(handle_audit_event)


def choose_call_indices(paths, sample_count, seed):
    """Return the indices of the last write to a log, of the call after it, and of a sample of other calls."""
    commits = [index for index, (is_write, path) in enumerate(paths) if is_write and "/logs/" in path][-1:]
    return sorted({*commits, *(index + 1 for index in commits), *sample_cases(range(len(paths)), sample_count, seed)})


@pytest.mark.parametrize("fault", ["kill", "error"])
def test_interrupted_operation_leaves_local_store_consistent(operation, fault, tmp_path, monkeypatch):
    runner, call_log = TrialRunner(operation, tmp_path, monkeypatch), tmp_path / "calls"

    def log_call(_, path):
        with call_log.open("a") as file:
            print(path, file=file)

    assert run_process(runner.make_process(make_hook_installer(fault == "kill", log_call))) == 0
    paths = [(fault == "kill", path) for path in call_log.read_text().splitlines()]
    statuses = set()
    for call_index in choose_call_indices(paths, 4, (operation, fault)):

        def inject_fault(index, path, call_index=call_index):
            if index == call_index and fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif index == call_index:
                raise OSError(errno.EIO, os.strerror(errno.EIO), path)

        statuses.add(status := run_process(runner.make_process(make_hook_installer(fault == "kill", inject_fault))))
        runner.check(status, (call_index, paths[call_index:][:1]))
    assert statuses - {0} == {-signal.SIGKILL if fault == "kill" else HANDLED_ERROR_STATUS}


# For each fault: the retry timeout in seconds, and the allowed exit statuses.
S3_FAULTS = {
    "killed as a write completes": (0, {0, -signal.SIGKILL}),
    "one call fails": (0, {0, HANDLED_ERROR_STATUS}),
    "a write completes as an outage begins": (0, {0, HANDLED_ERROR_STATUS}),
    "a response is lost": (60, {0}),
}


def test_interrupted_operation_leaves_s3_store_consistent(operation, s3_store, minio, proxy, tmp_path, monkeypatch):
    monkeypatch.setenv("MLDPFS_STORE", s3_store)
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)  # only the operation goes through the proxy
    runner = TrialRunner(operation, tmp_path, monkeypatch)

    def make_proxied_process(retry_seconds):
        return runner.make_process(
            lambda: os.environ.update(AWS_ENDPOINT_URL=proxy.endpoint, MLDPFS_RETRY_SECONDS=retry_seconds)
        )

    assert run_process(make_proxied_process("60")) == 0
    calls = [(is_write(request), request.path) for request in proxy.requests]
    writes = [call for call in calls if call[0]]
    cases = [
        (fault, call_index) for fault in S3_FAULTS for call_index in range(len(writes if "write" in fault else calls))
    ]
    commits = [
        (fault, call_index)
        for fault in S3_FAULTS
        if "write" in fault
        for call_index in choose_call_indices(writes, 0, 0)[:1]
    ]
    hit_count = 0
    for fault, call_index in dict.fromkeys(sample_cases(commits, 1, operation) + sample_cases(cases, 2, operation)):
        retry_seconds, expected_statuses = S3_FAULTS[fault]
        process = make_proxied_process(str(retry_seconds))
        injected = inject_s3_fault(proxy, fault, call_index, process)
        status = run_process(process)
        proxy.clear_faults()
        proxy.wait_for_disconnects()
        hit_count += injected.hits
        assert status in expected_statuses, (fault, call_index)
        runner.check(status, (fault, call_index))
    assert hit_count


def is_write(request):
    return request.method in ("PUT", "DELETE", "POST")


def inject_s3_fault(proxy, fault, call_index, process):
    """Make the proxy inject `fault` at the request with index `call_index`."""
    call_counter = count()

    def is_target_request(request):
        is_target = (is_write(request) or "write" not in fault) and next(call_counter) == call_index
        if is_target and "killed" in fault:
            process.kill()
        if is_target and "outage" in fault:
            proxy.start_outage()
        return is_target

    return (
        proxy.inject_reset(when=is_target_request)
        if fault == "one call fails"
        else proxy.inject_lost_response(None, when=is_target_request)
    )
