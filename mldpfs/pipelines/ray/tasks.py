"""Publishing from a Ray cluster.

Tasks only write content-addressed objects, and the driver commits their results once, so a retried task duplicates
nothing.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import ray

from mldpfs.catalog.dataset_writer import write_rows
from mldpfs.errors import BadData, InvalidArgument, MldpfsError
from mldpfs.formats.python.data import conform_with_missing_columns
from mldpfs.spec.manifest import Manifest
from mldpfs.table.query.view import View
from mldpfs.table.storage.table import Table
from mldpfs.table.write.append import append_rows as append_to
from mldpfs.table.write.layout import clear_rows, to_storable_schema
from mldpfs.table.write.writer import write_materialized_rows
from mldpfs.versions.commit.claims import CLAIMS_DIRECTORY
from mldpfs.versions.commit.publisher import Publisher

T = TypeVar("T")
R = TypeVar("R")

_MAX_PENDING_TASKS = 4096


def _call_function(function: Callable[[T], R], item: T) -> R:
    return function(item)


def run_tasks(
    function: Callable[[T], R], items: Iterable[T], ray_options: Mapping[str, Any] | None = None
) -> Iterator[R]:
    """Yield `function(item)` for each item, in order, from Ray tasks. `function` is sent to the cluster once."""
    remote_call, function_ref = ray.remote(_call_function).options(**ray_options or {}), ray.put(function)
    submissions = (remote_call.remote(function_ref, item) for item in items)
    pending = deque(islice(submissions, _MAX_PENDING_TASKS))
    try:
        while pending:
            yield ray.get(pending[0])
            pending.popleft()
            pending.extend(islice(submissions, 1))
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, MldpfsError):
            raise error.cause from None
        raise
    finally:
        for task in pending:
            ray.cancel(task)


def group_by_size(items: Iterable[T], sizes: Iterable[int], min_group_size: int) -> Iterator[list[T]]:
    """Yield lists of consecutive items whose sizes sum to at least `min_group_size`, except for the last list."""
    group: list[T] = []
    group_size = 0
    for item, size in zip(items, sizes):
        group.append(item)
        group_size += size
        if group_size >= min_group_size:
            yield group
            group, group_size = [], 0
    if group:
        yield group


def check_store_is_shared(publisher: Publisher) -> None:
    """Raise InvalidArgument unless this worker sees the driver's claim.

    A worker with its own directory at the store's path would write objects that no reader can find.
    """
    store = publisher.objects.store
    if store.get_size(f"{CLAIMS_DIRECTORY}/{publisher.claim_id}") is None:
        raise InvalidArgument(f"a worker does not see the driver's {store.url}: use a bucket or a shared filesystem")


class TaskResult(NamedTuple):
    """The rows that one task wrote."""

    manifest: Manifest
    erased_keys: list[Any]  # keys of the input rows that were skipped because they had been erased


@dataclass(frozen=True)
class DistributedWriter:
    """Writes a table's rows in many tasks, and joins their manifests into one."""

    publisher: Publisher
    key: str | None
    append: bool
    block_bytes: int

    def write(self, schema: pa.Schema, tables: Iterable[pa.Table]) -> TaskResult:
        """Write one task's rows as objects. This runs on a worker."""
        check_store_is_shared(self.publisher)
        manifest = write_rows(self.publisher, schema, tables, self.key, self.append, self.block_bytes)
        return TaskResult(manifest, list(self.publisher.erased_keys.skipped_keys))

    def join(self, results: Sequence[TaskResult], ray_options: Mapping[str, Any] | None = None) -> Manifest:
        """Concatenate the results in order, in a tree of tasks, checking that keys are unique across all of them."""
        for result in results:
            self.publisher.erased_keys.skipped_keys.update(dict.fromkeys(result.erased_keys))
        manifests = self._normalize_layouts(
            [result.manifest for result in results if result.manifest.row_count] or [results[0].manifest], ray_options
        )
        while len(manifests) > 1:
            pairs = [manifests[index : index + 2] for index in range(0, len(manifests), 2)]
            manifests = list(run_tasks(self._join_pair, pairs, ray_options))
        return replace(manifests[0], appends=())

    def _join_pair(self, pair: list[Manifest]) -> Manifest:
        """Append the second manifest, if there is one, to the first."""
        base = Table(self.publisher.objects, pair[0])
        return append_to(self.publisher.uploader, base, pair[1]) if pair[1:] else pair[0]

    def _normalize_layouts(self, manifests: list[Manifest], ray_options: Mapping[str, Any] | None) -> list[Manifest]:
        """Return `manifests` with one schema and layout, rewriting those that differ from the most common one.

        Each task chooses types and a layout from its own rows, so they can differ.
        """
        try:
            schema = to_storable_schema(
                pa.unify_schemas([manifest.schema for manifest in manifests], promote_options="permissive")
            )
        except pa.ArrowException as error:
            raise BadData(f"the blocks do not fit one schema: {error}") from error
        layouts = [
            replace(clear_rows(manifest), schema=manifest.schema.remove_metadata()).to_bytes() for manifest in manifests
        ]
        layout_counts = Counter(layout for layout, manifest in zip(layouts, manifests) if manifest.schema == schema)
        if layout_counts:
            common_layout = layout_counts.most_common(1)[0][0]
            layout = clear_rows(manifests[layouts.index(common_layout)])
        else:
            common_layout = b""  # no task used the unified schema, so choose a layout from the first block
            first_block = islice(self._scan_rows(manifests[0], schema), 1)
            layout = clear_rows(self.write(schema, first_block).manifest)

        def rewrite(manifest: Manifest) -> Manifest:
            return write_materialized_rows(self.publisher.uploader, layout, self._scan_rows(manifest, schema))

        outlier_indices = [index for index, encoded in enumerate(layouts) if encoded != common_layout]
        rewritten = dict(
            zip(outlier_indices, run_tasks(rewrite, [manifests[index] for index in outlier_indices], ray_options))
        )
        return [rewritten.get(index, manifest) for index, manifest in enumerate(manifests)]

    def _scan_rows(self, manifest: Manifest, schema: pa.Schema) -> Iterator[pa.Table]:
        """Yield the rows of `manifest`, converted to `schema`."""
        return (
            conform_with_missing_columns(rows, schema)
            for rows in View.from_table(Table(self.publisher.objects, manifest)).scan()
        )
