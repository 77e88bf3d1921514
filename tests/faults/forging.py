"""Builds malformed versions whose hashes are valid, and reads them under limits on memory and CPU time."""

import json
import multiprocessing
import resource
import shutil
import stat
import traceback

import psutil
import pyarrow as pa

import mldpfs
from mldpfs.arrow.ipc import deserialize_table, serialize_table
from mldpfs.errors import MldpfsError
from mldpfs.spec.log_entries import encode_entries
from mldpfs.spec.manifest import Page
from mldpfs.spec.objects import ObjectId
from mldpfs.store.uploader import METADATA_RATIO, Uploader
from mldpfs.table.storage.pages import read_page
from mldpfs.versions.log.log import Log
from mldpfs.versions.settings import Settings
from mldpfs.vfs.nodes import ROOT_INODE
from mldpfs.vfs.tree import FileTree

fork = multiprocessing.get_context("fork")
MAX_GROWTH_BYTES = 600 << 20
MAX_CPU_SECONDS = 20
_MAX_DATA_SEGMENT_BYTES = 3 << 30  # includes thread stacks and memory that allocators reserve


class Forgery:
    """A mutable copy of the newest version of `name`, which `publish` writes under the name `forged`."""

    def __init__(self, name):
        self.objects = Settings().open_reader()
        self.entry = dict(Log(self.objects.store, name).refresh().entries[-1])
        self.entries = [self.entry]
        self.manifest = json.loads(self.read(self.entry["manifest"]).tobytes())

    def read(self, object_id):
        return self.objects.read(ObjectId.parse(object_id))

    def put(self, data):
        """Store a table or bytes as an object, and return its id."""
        data = serialize_table(data) if isinstance(data, pa.Table) else data
        return str(Uploader(self.objects.store).put(data, METADATA_RATIO))

    def find_group(self, column):
        return next(group for group in self.manifest["groups"] if column in group["columns"])

    def rewrite_page(self, pages, change):
        """Replace the first page with `change(table)`, which returns a table or bytes."""
        pages[0] |= {
            "object": self.put(
                change(
                    read_page(self.objects, Page(*(pages[0][key] for key in ("rows", "entries", "object", "inline"))))
                )
            ),
            "inline": None,
        }

    def rewrite_segment(self, group, change):
        """Replace the group's first segment with `change(table)`, which returns a table or bytes."""

        def replace_first_entry(entries):
            first, *rest = entries["object"].to_pylist()
            return with_column(entries, "object", [self.put(change(deserialize_table(self.read(first)))), *rest])

        self.rewrite_page(group["pages"], replace_first_entry)

    def publish(self, manifest=None):
        self.entry["manifest"] = self.put(manifest or json.dumps(self.manifest).encode())
        self.write_log()

    def write_log(self):
        shutil.rmtree(f"{self.objects.store.url}/logs/forged", ignore_errors=True)
        for sequence_number, entry in enumerate(self.entries, 1):
            self.objects.store.put(f"logs/forged/{sequence_number:010}", encode_entries([entry]))


def with_column(table, name, values):
    return table.set_column(table.column_names.index(name), name, pa.array(values, table[name].type))


def walk_tree(tree, directory=ROOT_INODE):
    """Return the names and contents that a mount would show, as nested dicts."""
    return {
        name: walk_tree(tree, inode) if stat.S_ISDIR(mode) else tree.read(inode, 0, 1 << 17).tobytes()
        for name, _, (inode, mode, _) in tree.list(directory)
    }


def run_all_readers(ref, directory):
    """Read `ref` with each reader. Return the message of each mldpfs error by reader, and raise other errors."""
    shutil.rmtree(directory / "out", ignore_errors=True)
    readers = {
        "scan": lambda dataset: dataset.to_arrow(),
        "take": lambda dataset: dataset.take([-1, 0] if len(dataset) else []),
        "get": lambda dataset: dataset.get(1 if dataset.key == "id" else "a/2"),
        "filter": lambda dataset: dataset.to_arrow(where=f"{dataset.key} IS NOT NULL"),
        "stream": lambda dataset: sum(1 for _ in mldpfs.Stream(ref, 4, True, columns=dataset.schema.names[:3])),
        "tree": lambda dataset: walk_tree(FileTree(dataset.pinned)),
        "export": lambda _: mldpfs.export(ref, directory / "out", progress=False),
        "verify": lambda _: mldpfs.verify(ref, progress=False),
        "audit": lambda _: mldpfs.audit(ref),
        "gc": lambda _: mldpfs.gc(dry_run=True),
    }
    errors = {}
    for name, read in readers.items():
        try:
            read(mldpfs.open(ref))
        except (MldpfsError, FileExistsError) as error:  # the latter from an export of one path twice
            errors[name] = str(error)
    return errors


def run_with_limits(function, cpu_seconds=MAX_CPU_SECONDS):
    """Return `function()` from a child process, asserting that it stays within the memory and CPU limits."""
    receiver, sender = fork.Pipe()

    def run():
        memory = psutil.Process().memory_info()
        resource.setrlimit(resource.RLIMIT_DATA, (memory.data + _MAX_DATA_SEGMENT_BYTES,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds,) * 2)
        try:
            result, failure = function(), None
        except BaseException:
            result, failure = None, traceback.format_exc()
        sender.send((result, failure, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory.rss))

    process = fork.Process(target=run)
    process.start()
    sender.close()
    try:
        result, failure, growth = receiver.recv()
    except EOFError:
        result, failure, growth = None, "the process died", 0
    process.join()
    assert not failure, f"{failure} (exit status {process.exitcode})"
    assert growth < MAX_GROWTH_BYTES
    return result
