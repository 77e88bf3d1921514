"""The Python calls. Each `prepare` function does its set-up, and returns the operation to time."""

from __future__ import annotations

import os
import threading
import urllib.request
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import mldpfs
from benchmarks.width.shapes import PATTERN
from mldpfs.api import describe
from mldpfs.server.main import create_server
from mldpfs.versions.settings import Settings

ONE_PERCENT_FILTER = "label::INT = 0"
SAMPLE_ROW_COUNT = 10

TABLE_SHAPES = ("plain", "wide", "strings", "nested")
KEYED_SHAPES = (*TABLE_SHAPES, "appends")
ROW_SHAPES = (*KEYED_SHAPES, "files")
LOG_SHAPES = ("plain", "appends", "versions", "names")
ALL_SHAPES = (*ROW_SHAPES, "versions", "names")


@dataclass
class Job:
    """`source` is the shape's directory, and `scratch` an empty one. The default store is a copy of the shape's."""

    shape: str
    source: Path
    scratch: Path
    daemon_seconds: float = 0  # of CPU, in processes that are not waited for

    @cached_property
    def rows(self) -> pa.Table:
        return pq.read_table(self.source / "rows.parquet")

    @property
    def key(self) -> str:
        return "path" if self.shape == "files" else "id"

    @cached_property
    def sample_rows(self) -> pa.Table:
        return self.rows.take(np.linspace(0, len(self.rows) - 1, SAMPLE_ROW_COUNT).astype(int))

    @cached_property
    def keys(self) -> list[Any]:
        return self.sample_rows[self.key].to_pylist()

    def build_labels(self) -> pa.Table:
        return pa.table({self.key: self.rows[self.key], "grade": np.arange(len(self.rows)) % 5})

    def build_new_rows(self) -> pa.Table:
        return self.sample_rows.set_column(0, "id", pa.array(-1 - np.arange(SAMPLE_ROW_COUNT)))

    def add_daemon_cpu_time(self, pid: int) -> None:
        user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        self.daemon_seconds += (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


Operation = Callable[[], object]


@dataclass(frozen=True)
class Call:
    prepare: Callable[[Job], Operation]
    shapes: tuple[str, ...] = ROW_SHAPES
    is_fixed: bool = False  # its cost should not depend on the row count
    writes: bool = False


def _make_dataset_preparer(operation: Callable[[mldpfs.Dataset], object]) -> Callable[[Job], Operation]:
    """Return a preparer whose operation opens the dataset and passes it to `operation`."""
    return lambda _: lambda: operation(mldpfs.open("data"))


def _prepare_gets(job: Job) -> Operation:
    keys = job.keys
    return lambda: list(map(mldpfs.open("data").get, keys))


def _make_preparer(function: Callable[..., object], *arguments: Any, **options: Any) -> Callable[[Job], Operation]:
    """Return a preparer that needs no set-up, and whose operation calls `function`."""
    return lambda _: partial(function, *arguments, **options)


def _chain_preparers(
    setup: Callable[[Job], Operation], prepare_next: Callable[[Job], Operation]
) -> Callable[[Job], Operation]:
    """Return a preparer that runs the operation of `setup`, untimed, before `prepare_next`."""

    def prepare(job: Job) -> Operation:
        setup(job)()
        return prepare_next(job)

    return prepare


def _drain_iterable(items: Iterable[object]) -> None:
    deque(items, 0)


def _make_stream_preparer(
    batch_count: int | None = None, ref: Any = "data", **options: Any
) -> Callable[[Job], Operation]:
    """Return a preparer whose operation reads `batch_count` shuffled batches, or the whole epoch."""

    def prepare(job: Job) -> Operation:
        nulls = {"score": 0.0, "note": ""} if job.shape == "nested" and "columns" not in options else None
        return lambda: _drain_iterable(
            islice(mldpfs.Stream(ref, shuffle=True, fill_null=nulls, **options), batch_count)
        )

    return prepare


def _prepare_resume(job: Job) -> Operation:
    open_stream = partial(mldpfs.Stream, "data", 4, True, columns=["label"])
    stream = open_stream()
    next(iter(stream))
    state = stream.state_dict()

    def resume() -> None:
        resumed_stream = open_stream()
        resumed_stream.load_state_dict(state)
        next(iter(resumed_stream))

    return resume


def _make_export_preparer(suffix: str) -> Callable[[Job], Operation]:
    return lambda job: partial(mldpfs.export, "data", job.scratch / f"out{suffix}", progress=False)


def _make_import_preparer(suffix: str) -> Callable[[Job], Operation]:
    def prepare(job: Job) -> Operation:
        return partial(mldpfs.import_data, job.scratch / f"out{suffix}", "new", progress=False)

    return _chain_preparers(_make_export_preparer(suffix), prepare)


def _make_file_import_preparer(name: str) -> Callable[[Job], Operation]:
    return lambda job: partial(mldpfs.import_data, job.source / "source", name, pattern=PATTERN, progress=False)


def _prepare_annotate(job: Job) -> Operation:
    return partial(mldpfs.annotate, "data:grades", job.build_labels())


def _prepare_upsert(job: Job) -> Operation:
    return partial(mldpfs.upsert, job.sample_rows.set_column(1, "label", pa.array([100] * SAMPLE_ROW_COUNT)), "data")


def _prepare_draft(job: Job) -> Operation:
    rows = job.build_new_rows().to_pylist()

    def edit_draft() -> None:
        with mldpfs.draft("data") as draft:
            for row in rows:
                draft.put(row)
                draft.get(row["id"])
            draft.delete(job.keys[0])

    return edit_draft


def _prepare_mount_read(job: Job) -> Operation:
    def read() -> None:
        with mldpfs.mount("data", job.scratch / "mounted") as root:
            for directory, _, names in os.walk(root):
                _drain_iterable(Path(directory, name).read_bytes() for name in names)
            job.add_daemon_cpu_time(mldpfs.mounts(root)[0]["pid"])

    return read


def _read_by_fsspec() -> None:
    filesystem = fsspec.filesystem("mldpfs")
    _drain_iterable(map(filesystem.cat_file, filesystem.find("data")))


def _make_server_preparer(read: Callable[[str], object]) -> Callable[[Job], Operation]:
    """Return a preparer that starts a server, and whose operation calls `read` with its URL."""

    def start(job: Job) -> Operation:
        server, listener, url = create_server("127.0.0.1", 0, 60, Settings())
        threading.Thread(target=server.run, args=([listener],), daemon=True).start()
        urllib.request.urlopen(f"{url}/v1/server").read()
        return partial(read, url)

    return start


def _make_request_preparer(path: str) -> Callable[[Job], Operation]:
    return _make_server_preparer(lambda url: urllib.request.urlopen(f"{url}/v1/datasets{path}").read())


_prepare_split = _make_preparer(mldpfs.split, "data:sides", {"train": 9, "eval": 1})
_prepare_package = _chain_preparers(
    _prepare_annotate, _make_preparer(mldpfs.package, "bundle", "data", "data:grades", where="grade > 0")
)
_prepare_describe = _make_preparer(mldpfs.describe, "data", "Described")
_prepare_purge = _chain_preparers(_prepare_describe, _make_preparer(mldpfs.purge, "data@1", all_versions=True))
_prepare_archive = _make_preparer(mldpfs.archive, "data")
_fixed_call, _writing_call = partial(Call, is_fixed=True), partial(Call, writes=True)
_fixed_writing_call = partial(Call, is_fixed=True, writes=True)
_FORMATS = {
    ".parquet": TABLE_SHAPES,
    ".arrow": TABLE_SHAPES,
    ".jsonl": TABLE_SHAPES,
    ".csv": TABLE_SHAPES[:3],
    ".tfrecord": TABLE_SHAPES[:3],
}

CALLS = {
    "write": _writing_call(lambda job: partial(mldpfs.write, job.rows, "new", "id"), TABLE_SHAPES),
    "write, dicts": _writing_call(
        lambda job: partial(mldpfs.write, job.rows[: len(job.rows) // 10].to_pylist(), "new"), TABLE_SHAPES
    ),
    "write, append 10": _fixed_writing_call(
        lambda job: partial(mldpfs.write, job.build_new_rows(), "data", append=True),
        (*KEYED_SHAPES, "versions", "names"),
    ),
    "import_data, files": _writing_call(_make_file_import_preparer("new"), ("files",)),
    "import_data, unchanged": _writing_call(_make_file_import_preparer("data"), ("files",)),
    **{
        f"import_data, {suffix[1:]}": _writing_call(_make_import_preparer(suffix), shapes)
        for suffix, shapes in _FORMATS.items()
    },
    "export, files": Call(_make_export_preparer(""), ("files",)),
    "export, webdataset": Call(_make_export_preparer(".tar"), ("files",)),
    **{f"export, {suffix[1:]}": Call(_make_export_preparer(suffix), shapes) for suffix, shapes in _FORMATS.items()},
    "open": _fixed_call(_make_preparer(mldpfs.open, "data"), ALL_SHAPES),
    "Dataset.to_arrow": Call(_make_dataset_preparer(lambda dataset: dataset.to_arrow())),
    "Dataset.to_reader, 1%": Call(
        _make_dataset_preparer(lambda dataset: dataset.to_reader(where=ONE_PERCENT_FILTER).read_all())
    ),
    "Dataset.take, 10": _fixed_call(
        _make_dataset_preparer(
            lambda dataset: dataset.take(np.linspace(0, len(dataset) - 1, SAMPLE_ROW_COUNT).astype(int))
        )
    ),
    "Dataset.get, 10": _fixed_call(_prepare_gets),
    "Dataset.find": Call(
        _make_dataset_preparer(
            lambda dataset: dataset.find("label", pa.array([0]).cast(dataset.schema.field("label").type))
        )
    ),
    "Dataset.classes": Call(_make_dataset_preparer(lambda dataset: dataset.classes("label"))),
    "Dataset.map": _writing_call(
        _make_dataset_preparer(
            lambda dataset: dataset.map(lambda rows: {"copy": rows["label"]}, "data:copy", columns=["label"])
        )
    ),
    "Stream, first batch": _fixed_call(_make_stream_preparer(1)),
    "Stream, 1,000 batches of 1": Call(_make_stream_preparer(1000, batch_size=1)),
    "Stream, batches of 64": Call(_make_stream_preparer()),
    "Stream, batches of 65,536": Call(_make_stream_preparer(batch_size=65_536)),
    "Stream, 1%": Call(_make_stream_preparer(where=ONE_PERCENT_FILTER)),
    "Stream, resume": _fixed_call(_prepare_resume),
    "Stream, Mix": _writing_call(
        _chain_preparers(_prepare_describe, _make_stream_preparer(ref=mldpfs.Mix({"data@1.0.0": 2, "data@1.0.1": 1}))),
        TABLE_SHAPES,
    ),
    "Stream, Pack": Call(
        _make_stream_preparer(columns=["tokens"], pack=mldpfs.Pack("tokens", 64, eos=0), batch_size=8), ("nested",)
    ),
    "Stream, Images": Call(_make_stream_preparer(transform=mldpfs.Images(size=32)), ("files",)),
    "mount, read all": Call(_prepare_mount_read, ("wide", "files", "appends")),
    "fsspec, read all": Call(_make_preparer(_read_by_fsspec)),
    "query": Call(_make_preparer(mldpfs.query, "SELECT label, count(*) FROM 'data' GROUP BY label")),
    "query, 1% into": _writing_call(
        _make_preparer(mldpfs.query, f"SELECT * FROM 'data' WHERE {ONE_PERCENT_FILTER}", "new")
    ),
    "upsert, 10": _writing_call(_prepare_upsert, KEYED_SHAPES),
    "delete, 1%": _writing_call(_make_preparer(mldpfs.delete, "data", ONE_PERCENT_FILTER)),
    "add_column": _writing_call(_make_preparer(mldpfs.add_column, "data", "next", "label::INT + 1")),
    "drop_column": _writing_call(_make_preparer(mldpfs.drop_column, "data", "label")),
    "index": _writing_call(_make_preparer(mldpfs.index, "data", "label")),
    "compact": _writing_call(_make_preparer(mldpfs.compact, "data", "label")),
    "diff": _writing_call(
        _chain_preparers(_prepare_upsert, _make_preparer(mldpfs.diff, "data@1.0.0", "data")), KEYED_SHAPES
    ),
    "annotate": _writing_call(_prepare_annotate),
    "split": _writing_call(_prepare_split),
    "package": _writing_call(_prepare_package),
    "draft, 10 puts and gets": _fixed_writing_call(_prepare_draft, KEYED_SHAPES),
    "publish": _writing_call(_chain_preparers(_prepare_draft, _make_preparer(mldpfs.publish, "data")), KEYED_SHAPES),
    "prefetch": Call(_make_preparer(mldpfs.prefetch, "data", progress=False)),
    "verify": Call(_make_preparer(mldpfs.verify, "data", progress=False)),
    "resolve": _fixed_call(_make_preparer(describe.resolve, "data"), LOG_SHAPES),
    "show": _fixed_call(_make_preparer(describe.show, "data"), ALL_SHAPES),
    "head": _fixed_call(_make_preparer(describe.head, "data")),
    "describe": _fixed_writing_call(_prepare_describe, ALL_SHAPES),
    "ls": Call(_make_preparer(describe.ls), LOG_SHAPES),
    "log": Call(_make_preparer(describe.log, "data"), LOG_SHAPES),
    "search": Call(_make_preparer(mldpfs.search, "data"), LOG_SHAPES),
    "terms": _fixed_writing_call(_make_preparer(mldpfs.terms, "data", licence="CC0-1.0"), LOG_SHAPES),
    "archive": _fixed_writing_call(_prepare_archive, LOG_SHAPES),
    "restore": _fixed_writing_call(
        _chain_preparers(_prepare_archive, _make_preparer(mldpfs.restore, "data")), LOG_SHAPES
    ),
    "purge": _writing_call(_prepare_purge, LOG_SHAPES),
    "gc": _writing_call(_make_preparer(mldpfs.gc, wait=0), (*LOG_SHAPES, "files")),
    "erase": _writing_call(lambda job: partial(mldpfs.erase, "data", job.keys[1], wait=0), ALL_SHAPES),
    "audit": Call(_make_preparer(mldpfs.audit, "data"), LOG_SHAPES),
    "lineage": Call(_make_preparer(mldpfs.lineage, "data"), LOG_SHAPES),
    "record_run": _fixed_writing_call(_make_preparer(mldpfs.record_run, "model", "data@1.0.0"), LOG_SHAPES),
    "serve, catalogue": Call(_make_request_preparer(""), LOG_SHAPES),
    "serve, 100 rows": _fixed_call(_make_request_preparer("/data/rows")),
    "serve, profile": Call(_make_request_preparer("/data/profile")),
    "serve, as a store": Call(_make_server_preparer(lambda url: mldpfs.open(f"{url}/data").to_arrow()), ALL_SHAPES),
}
