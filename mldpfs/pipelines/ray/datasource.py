"""A source and a sink for Ray Data."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data import Datasink, Datasource, ReadTask
from ray.data.block import BlockAccessor, BlockMetadata
from typing_extensions import Unpack

from mldpfs.api.dataset import Dataset
from mldpfs.api.dataset import open as open_dataset
from mldpfs.catalog.dataset_writer import commit_rows
from mldpfs.errors import BadData
from mldpfs.formats.python.data import unify_tables
from mldpfs.pipelines.ray.tasks import DistributedWriter, TaskResult
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.spec.byte_sizes import parse_size
from mldpfs.spec.manifest import BLOCK_BYTES
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.table.query.view import View
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.commit.publisher import open_publisher
from mldpfs.versions.settings import Settings
from mldpfs.versions.settings_keywords import SettingsKeywords

_RAY_TENSOR_PREFIX = "ray.data.arrow_tensor"


class Source(Datasource):  # type: ignore[misc]
    """A Ray Data source. It pins the version on the driver, and each task reads a range of its blocks.

    Args:
        ref: The version to read, open or as a reference.
        columns: Names of the columns to read. By default, all columns.
        where: SQL condition that selects rows.
        split: Name of the split to read.
        **settings: See `SettingsKeywords`. They are ignored if `ref` is an open dataset.

    Raises:
        NotFound: The version does not exist.
    """

    def __init__(
        self,
        ref: Dataset | RefLike,
        columns: Sequence[str] | None = None,
        where: str | None = None,
        split: str | None = None,
        **settings: Unpack[SettingsKeywords],
    ) -> None:
        super().__init__()
        self.dataset = ref if isinstance(ref, Dataset) else open_dataset(ref, **settings)
        self._view = self.dataset.select(columns, where, split)

    def get_name(self) -> str:
        return "Mldpfs"

    def estimate_inmemory_data_size(self) -> int:
        manifest = self._view.table.manifest
        return manifest.size * len(self._view) // max(manifest.row_count, 1)

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, *_: Any, **__: Any
    ) -> list[ReadTask]:
        view, tasks = self._view, []
        view.ordered_values  # noqa: B018 - cached in the view here, so that no task computes it again
        blocks = np.array(view.list_blocks(), np.int64)
        for task_blocks in np.array_split(blocks, max(min(parallelism, len(blocks)), 1)):
            row_count = int(view.block_row_counts[task_blocks].sum())
            size_bytes = self.estimate_inmemory_data_size() * row_count // max(len(view), 1)
            metadata = BlockMetadata(num_rows=row_count, size_bytes=size_bytes, input_files=None, exec_stats=None)
            read = partial(_read_blocks, self.dataset.pinned, view, task_blocks.tolist())
            tasks.append(ReadTask(read, metadata, view.schema, per_task_row_limit))
        return tasks


def _read_blocks(pinned: ResolvedVersion, view: View, blocks: list[int]) -> Iterator[pa.Table]:
    """Yield the rows of each block, checking before each one that the version may still be read."""
    if not blocks:
        yield pa.Table.from_batches([], view.schema)  # `empty_table` fails on a nested JSON type
    for rows in map_with_prefetch("blocks", view.read_block, blocks, max_pending=4):
        pinned.check_access()
        yield rows


class Sink(Datasink):  # type: ignore[misc]
    """A Ray Data sink that publishes one version, or nothing if the write fails.

    After the write, the attribute `ref` is the published version.

    Args:
        ref: The name to publish to.
        key: Name of the key column. Its values must be unique across all tasks.
        append: Whether to add the rows to the latest version instead of replacing them.
        inputs: Versions that the rows derive from. They are recorded as lineage, and their terms are inherited.
        message: Text for the version's log entry.
        block_size: Target size of a block, in bytes or as text such as "8MiB".
        single_writer: Asserts that no other writer is running, for a store without create-only writes.
        **settings: See `SettingsKeywords`.
    """

    def __init__(
        self,
        ref: RefLike,
        key: str | None = None,
        append: bool = False,
        *,
        inputs: Sequence[RefLike] = (),
        message: str = "",
        block_size: int | str = BLOCK_BYTES,
        single_writer: bool = False,
        **settings: Unpack[SettingsKeywords],
    ) -> None:
        self.ref: Ref | None = None
        self._open_publisher = partial(open_publisher, ref, Settings(**settings), single_writer, message)
        self._layout = key, append, parse_size(block_size)
        self._inputs = inputs
        self._claim = ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_claim": None}  # the claim stays with the driver

    def get_name(self) -> str:
        return "Mldpfs"

    def on_write_start(self, schema: pa.Schema | None = None) -> None:
        self._writer = DistributedWriter(self._claim.enter_context(self._open_publisher()), *self._layout)

    def write(self, blocks: Iterable[Any], ctx: Any) -> tuple[int, TaskResult] | None:
        arrow_blocks = (BlockAccessor.for_block(block).to_arrow() for block in blocks)
        schema, tables = unify_tables(_convert_ray_types(table) for table in arrow_blocks if table.num_columns)
        return (ctx.task_idx, self._writer.write(schema, tables)) if schema.names else None

    def on_write_complete(self, write_result: Any) -> None:
        with self._claim:
            indexed_results = sorted(filter(None, write_result.write_returns), key=itemgetter(0))
            results = [result for _, result in indexed_results]
            if not results:
                raise BadData("the Ray dataset is empty and has no schema, so there is nothing to publish")
            writer = self._writer
            self.ref = commit_rows(writer.publisher, writer.join(results), writer.append, inputs=self._inputs)

    def on_write_failed(self, error: Exception) -> None:
        self._claim.close()


def _convert_ray_types(table: pa.Table) -> pa.Table:
    """Convert Ray's tensor columns to fixed-size lists, because its extension types can be read only with Ray."""
    for column_index, field in enumerate(table.schema):
        extension_name = getattr(field.type, "extension_name", "")
        if extension_name.startswith(_RAY_TENSOR_PREFIX):
            column = table.column(column_index).combine_chunks().storage
            if column.null_count:
                raise BadData(f"the tensors of {field.name!r} have nulls: fill them first")
            values = column.flatten()
            for size in reversed(field.type.shape):
                values = pa.FixedSizeListArray.from_arrays(values, size)
            table = table.set_column(column_index, field.name, values)
        elif extension_name.startswith("ray."):
            raise BadData(
                f"the column {field.name!r} has Ray's type {extension_name}: "
                "convert it to lists, bytes or tensors of one shape"
            )
    return table.replace_schema_metadata()
