"""One run of `Dataset.map`: loads saved results, computes the missing batches, and publishes the annotation."""

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mldpfs.catalog.batch_map import BlockMapper, InputBatch, add_keys
from mldpfs.catalog.map_function import publish_map_results
from mldpfs.catalog.mapping.checkpoints import Checkpoints
from mldpfs.catalog.mapping.function_identity import compute_fingerprint
from mldpfs.errors import BadData, InvalidArgument, NotPermitted
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.runtime.progress import track_progress
from mldpfs.spec.refs import Ref
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.commit.checkpoint_files import hash_source, hash_text
from mldpfs.versions.commit.publisher import Publisher

log = logging.getLogger("mldpfs")

MAX_WORKERS = 1024


@dataclass
class MapJob:
    """Applies `mapper` to its rows of `source`. `description` is the function's record in the log entry."""

    source: ResolvedVersion
    mapper: BlockMapper
    description: str
    num_workers: int = 0
    resume: bool = True
    progress: bool = False
    is_thread_safe: bool = False  # two calls then overlap, so that native code runs while the other is in Python

    def __post_init__(self) -> None:
        if not isinstance(self.num_workers, int) or not 0 <= self.num_workers <= MAX_WORKERS:
            raise InvalidArgument(f"num_workers must be an integer from 0 to {MAX_WORKERS}, got {self.num_workers!r}")
        self._has_function_failed = False

    def publish_results(self, publisher: Publisher, upsert: bool) -> Ref:
        """Compute and publish all results. After a failure, the finished batches stay in the store for a rerun."""
        checkpoints = self._open_checkpoints(publisher)
        try:
            with closing(self._iter_results(checkpoints)) as results:
                columns = self.mapper.view.columns
                ref = publish_map_results(publisher, self.source, results, upsert, columns, self.description)
        except BaseException as error:
            if checkpoints:
                # Results that the annotation rejects would make every rerun fail too.
                are_results_invalid = isinstance(error, BadData) and not self._has_function_failed
                checkpoints.flush()
                if are_results_invalid or not self._is_source_readable():
                    checkpoints.delete()
            raise
        if checkpoints:
            checkpoints.delete()
        return ref

    def _open_checkpoints(self, publisher: Publisher) -> Checkpoints | None:
        view = self.mapper.view
        fingerprint = self.resume and compute_fingerprint(self.mapper.function, view.columns, self.mapper.batch_size)
        if not fingerprint:
            return None
        source = hash_source(self.source.ref.full_name, self.source.record.version)
        scope = hash_text(f"{source} {view.identity} {publisher.ref.full_name}")
        return Checkpoints(publisher.objects.store, source, scope, hash_text(fingerprint))

    def _is_source_readable(self) -> bool:
        """Return whether the source may still be read. A purge during this run has missed its later checkpoints."""
        self.source.refresh_access()
        try:
            self.source.check_access()
        except NotPermitted:
            return False
        return True

    def _iter_results(self, checkpoints: Checkpoints | None) -> Generator[pa.Table]:
        """Yield the result of each batch once, with its keys: first the saved ones."""
        row_count = len(self.mapper.view)
        is_missing = np.ones(-(-row_count // self.mapper.batch_size), np.bool_)
        with track_progress(self.progress, "map", "rows", row_count) as advance:
            for batch_index, result in checkpoints.load_results() if checkpoints else ():
                if is_missing[batch_index]:
                    is_missing[batch_index] = False
                    advance(len(result))
                    yield result
            if not is_missing.all():
                log.info("resuming map: %d of %d batches are left", is_missing.sum(), len(is_missing))
            try:
                with closing(self._compute_batches(self.mapper.read_batches(np.flatnonzero(is_missing)))) as computed:
                    for batch_index, batch, function_result in computed:
                        result = add_keys(function_result, batch.keys)
                        if checkpoints:
                            checkpoints.add_result(batch_index, result)
                        advance(len(result))
                        yield result
            except Exception:
                self._has_function_failed = True
                raise

    def _compute_batches(
        self, batches: Iterator[tuple[int, InputBatch]]
    ) -> Generator[tuple[int, InputBatch, pa.Table]]:
        if not self.num_workers and self.is_thread_safe:
            return _compute_in_threads(self.mapper.function, batches)
        if not self.num_workers:
            return ((batch_index, batch, self.mapper.function(batch.rows)) for batch_index, batch in batches)
        from mldpfs.catalog.mapping.workers import compute_in_workers  # loky is slow to import

        return compute_in_workers(self.mapper.function, batches, self.num_workers)


def _compute_in_threads(
    function: Callable[[pa.Table], pa.Table], batches: Iterator[tuple[int, InputBatch]]
) -> Generator[tuple[int, InputBatch, pa.Table]]:
    yield from map_with_prefetch("chunks", lambda item: (*item, function(item[1].rows)), batches, max_pending=2)
