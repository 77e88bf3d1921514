"""Distributed reading, writing, importing and mapping with Ray."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
from typing_extensions import Unpack

from mldpfs.api.dataset import Dataset
from mldpfs.api.dataset import open as open_dataset
from mldpfs.arrow.arrays import to_numpy
from mldpfs.catalog.batch_map import load_results, store_results
from mldpfs.catalog.map_function import create_block_mapper, publish_map_results
from mldpfs.catalog.members import apply_default_store
from mldpfs.errors import InvalidArgument
from mldpfs.formats import read as reading
from mldpfs.formats.base_reader import FormatReader, SelfDescribingReader
from mldpfs.formats.input_file import InputFile
from mldpfs.ingest.files.packer import FilePacker
from mldpfs.ingest.import_job import ImportJob, SourcePath, open_import_job
from mldpfs.ingest.keywords import ImportKeywords
from mldpfs.ingest.table_files import TableFile
from mldpfs.pipelines.ray.datasource import Sink, Source
from mldpfs.pipelines.ray.tasks import DistributedWriter, TaskResult, check_store_is_shared, group_by_size, run_tasks
from mldpfs.spec.byte_sizes import parse_size
from mldpfs.spec.manifest import BLOCK_BYTES
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.table.storage.chunker import split_by_content
from mldpfs.versions.commit.publisher import open_publisher
from mldpfs.versions.settings_keywords import SettingsKeywords

RayOptions = Mapping[str, Any] | None

_DEFAULT_TASK_SIZE = "256MiB"
_MIN_FILE_COST_BYTES = 4096  # the least that a file counts towards `task_size`, which limits a task's file count


def read(
    ref: Dataset | RefLike,
    columns: Sequence[str] | None = None,
    *,
    where: str | None = None,
    split: str | None = None,
    **settings: Unpack[SettingsKeywords],
) -> ray.data.Dataset:
    """Create a Ray dataset that reads a version, which is pinned on the driver.

    Args:
        ref: The version to read, open or as a reference.
        columns: Names of the columns to read. By default, all columns.
        where: SQL condition that selects rows.
        split: Name of the split to read.
        **settings: See `SettingsKeywords`. They are ignored if `ref` is an open dataset.

    Returns:
        A lazy Ray dataset.

    Raises:
        NotFound: The version does not exist.
    """
    return ray.data.read_datasource(Source(ref, columns, where, split, **settings))


def write(
    data: ray.data.Dataset,
    ref: RefLike,
    key: str | None = None,
    *,
    ray_options: RayOptions = None,
    append: bool = False,
    inputs: Sequence[RefLike] = (),
    message: str = "",
    block_size: int | str = BLOCK_BYTES,
    single_writer: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> Ref:
    """Publish a Ray dataset as one version. If the write fails, nothing is published.

    Args:
        data: The rows to publish.
        ref: The name to publish to.
        key: Name of the key column. Its values must be unique across all tasks.
        ray_options: Ray's options for each task, such as `{"num_cpus": 2}`.
        append: Whether to add the rows to the latest version instead of replacing them.
        inputs: Versions that the rows derive from. They are recorded as lineage, and their terms are inherited.
        message: Text for the version's log entry.
        block_size: Target size of a block, in bytes or as text such as "8MiB".
        single_writer: Asserts that no other writer is running, for a store without create-only writes.
        **settings: See `SettingsKeywords`.

    Returns:
        The pinned reference of the published version.

    Raises:
        BadData: A key is repeated, the blocks do not fit one schema, or the dataset has no schema.
    """
    sink = Sink(
        ref, key, append, inputs=inputs, message=message, block_size=block_size, single_writer=single_writer, **settings
    )
    data.write_datasink(sink, ray_remote_args=dict(ray_options or {}))
    assert sink.ref is not None
    return sink.ref


def import_data(
    sources: SourcePath | Sequence[SourcePath],
    ref: RefLike,
    *,
    task_size: int | str = _DEFAULT_TASK_SIZE,
    ray_options: RayOptions = None,
    **options: Unpack[ImportKeywords],
) -> Ref:
    """Like `mldpfs.import_data`, but the driver only lists the sources, and Ray tasks read them.

    Args:
        sources: Paths, URLs or globs of the files to import.
        ref: The name to publish to.
        task_size: Size of the sources that each task reads, in bytes or as text. A table file is never split.
        ray_options: Ray's options for each task.
        **options: The keywords of `mldpfs.import_data`. For tables, `sort_by` and `hash_order` are not supported.

    Returns:
        The pinned reference of the published version.

    Raises:
        BadData: A source is malformed.
        InvalidArgument: An option is not supported, or a worker cannot access the store.
    """
    with open_import_job(sources, ref, **options) as job:
        files = job.list_table_files()
        if files is None:
            return job.publish_files(lambda listing: _copy_files(job, listing, parse_size(task_size), ray_options))
        return _import_tables(job, files, parse_size(task_size), ray_options) if files else job.publish_tables(files)


def _copy_files(
    job: ImportJob, listing: Iterable[pa.Table], task_bytes: int, ray_options: RayOptions
) -> Iterator[pa.Table]:
    """Copy the listed files into packs in Ray tasks, and yield their rows in order."""
    publisher, external_reader = job.publisher, job.sources.reader
    pack_bytes = (
        publisher.base.manifest.block_bytes if job.options.append and publisher.base else job.options.block_bytes
    )

    def pack_external_files(rows: pa.Table) -> list[pa.Table]:
        check_store_is_shared(publisher)
        return list(FilePacker(external_reader, publisher.uploader, pack_bytes, int).pack([rows]))

    def get_file_costs(rows: pa.Table) -> Any:
        return to_numpy(rows["size"]).clip(_MIN_FILE_COST_BYTES)

    task_listings = split_by_content(listing, task_bytes, get_file_costs, lambda rows: np.zeros(len(rows), np.uint64))
    # `take` copies the rows, because a pickled slice would include its whole table.
    task_inputs = (rows.take(np.arange(len(rows))) for rows in task_listings)
    return chain.from_iterable(run_tasks(pack_external_files, task_inputs, ray_options))


def _import_tables(job: ImportJob, files: list[TableFile], task_bytes: int, ray_options: RayOptions) -> Ref:
    """Infer one schema for `files` and write their rows, both in Ray tasks, and commit the version."""
    publisher, options = job.publisher, job.options
    if options.sort_by or options.hash_order:
        raise InvalidArgument(
            "Ray tasks cannot order rows across files, so `sort_by=` and `hash_order=` are not supported: "
            "sort the rows in Ray Data, and publish them with `write`"
        )
    existing_schema = publisher.base.manifest.schema if options.append and publisher.base else None
    sources, sizes = [table_file.source for table_file in files], [table_file.file.size for table_file in files]
    reader = reading.create_reader(sources, options.format, options.read_options, existing_schema)

    def infer_types_of(task_sources: list[InputFile]) -> FormatReader:
        reading.infer_types(reader, task_sources)
        return reader

    if isinstance(reader, SelfDescribingReader):
        infer_types_of(sources)
    else:
        for task_reader in run_tasks(infer_types_of, group_by_size(sources, sizes, task_bytes), ray_options):
            reader.merge_observations(task_reader)
    plan, sources = reading.build_read_plan(reader, sources, existing_schema)
    writer = DistributedWriter(publisher, options.key, options.append, options.block_bytes)

    def write_task_rows(task_sources: list[InputFile]) -> TaskResult:
        return writer.write(plan.schema, plan.read_files(task_sources))

    results = list(run_tasks(write_task_rows, group_by_size(sources, sizes, task_bytes), ray_options))
    return job.commit_tables(files, writer.join(results))


def map(
    ref: Dataset | RefLike,
    function: Callable[[Any], Any],
    into: RefLike,
    *,
    blocks_per_task: int = 8,
    ray_options: RayOptions = None,
    upsert: bool = False,
    message: str = "",
    single_writer: bool = False,
    columns: Sequence[str] | None = None,
    where: str | None = None,
    split: str | None = None,
    batch_size: int = 256,
    arrow: bool = False,
    fill_null: Mapping[str, Any] | None = None,
) -> Ref:
    """Like `Dataset.map`, but call `function` in Ray tasks.

    Args:
        ref: The version to read. To use settings, pass an open dataset.
        function: Takes a batch, and returns the result columns for its rows.
        into: The annotation to publish, as `NAME:PART`.
        blocks_per_task: Number of blocks that each task processes.
        ray_options: Ray's options for each task, such as `{"num_gpus": 1}`.
        upsert: Whether to keep the annotation's existing results for the other rows.
        message: Text for the version's log entry.
        single_writer: Asserts that no other writer is running, for a store without create-only writes.
        columns: Names of the columns to pass to `function`. By default, all columns.
        where: SQL condition that selects rows.
        split: Name of the split to read.
        batch_size: Maximum number of rows in a batch.
        arrow: Whether to pass Arrow tables instead of dicts of NumPy arrays.
        fill_null: The value that replaces nulls, by column.

    Returns:
        The pinned reference of the published annotation.

    Raises:
        BadData: `function` returned results that do not match its batch.
        InvalidArgument: No row is selected, or a worker cannot access the store.
    """
    dataset = ref if isinstance(ref, Dataset) else open_dataset(ref)
    pinned = dataset.pinned
    mapper = create_block_mapper(dataset.select(columns, where, split), function, batch_size, arrow, fill_null)
    with open_publisher(apply_default_store(into, dataset.ref), pinned.settings, single_writer, message) as publisher:

        def compute_blocks(blocks: list[int]) -> str:
            check_store_is_shared(publisher)
            pinned.check_access()
            return store_results(publisher.uploader, mapper.compute(blocks))

        blocks = mapper.view.list_blocks()
        result_ids = run_tasks(
            compute_blocks, group_by_size(blocks, [1] * len(blocks), max(blocks_per_task, 1)), ray_options
        )
        return publish_map_results(
            publisher, pinned, load_results(publisher.objects, result_ids), upsert, mapper.view.columns
        )
