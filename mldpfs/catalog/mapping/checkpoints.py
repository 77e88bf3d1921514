"""Saves the finished batches of a running `map` in the store, and loads them in a rerun."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future

import msgspec
import pyarrow as pa

from mldpfs.catalog.mapping.serialization import decode_stream, encode_stream
from mldpfs.errors import MldpfsError
from mldpfs.runtime.pools import map_with_prefetch, submit_task
from mldpfs.spec.objects import compute_checksum
from mldpfs.store.base import Store
from mldpfs.versions.commit.checkpoint_files import CheckpointFile, list_checkpoints, try_delete_checkpoints

log = logging.getLogger("mldpfs")

# The interval between saves is a tenth of the time so far, so a short map writes few files and a kill loses little.
_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 0.1, 30.0
_MAX_UNSAVED_BYTES = 64 << 20
_CHECKSUM_BYTES = 8


class Checkpoints:
    """The saved results of one job. The arguments after `store` are the fields of `CheckpointFile`."""

    def __init__(self, store: Store, source: str, scope: str, job: str) -> None:
        self._store = store
        self._source, self._scope, self._job = source, scope, job
        self._unsaved: dict[int, pa.Table] = {}
        self._unsaved_bytes = 0
        self._start_time = self._save_time = time.monotonic()
        self._upload: Future[None] | None = None

    def load_results(self) -> Iterator[tuple[int, pa.Table]]:
        """Yield each saved batch index with its result. Concurrent runs may have saved an index twice."""
        files = [file for file in list_checkpoints(self._store) if (file.scope, file.job) == (self._scope, self._job)]
        for results in map_with_prefetch("objects", self._read_file, sorted(files), max_pending=4):
            yield from ((batch_index, decode_stream(data)) for batch_index, data in results.items())

    def add_result(self, batch_index: int, result: pa.Table) -> None:
        """Buffer a result, and start saving the buffer if that is due."""
        self._unsaved[batch_index] = result
        self._unsaved_bytes += result.nbytes
        now = time.monotonic()
        interval = min(max((now - self._start_time) / 10, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
        is_due = now - self._save_time >= interval and (self._upload is None or self._upload.done())
        if is_due or self._unsaved_bytes > _MAX_UNSAVED_BYTES:
            self._start_upload()

    def flush(self) -> None:
        """Save all buffered results, and wait until they are stored."""
        self._start_upload()
        self._wait_for_upload()

    def delete(self) -> None:
        """Delete the results of this job, and of other functions for the same rows and annotation."""
        self._wait_for_upload()
        try_delete_checkpoints(self._store, lambda file: file.scope == self._scope)

    def _start_upload(self) -> None:
        self._wait_for_upload()
        if self._unsaved:
            self._upload = submit_task("objects", self._write_file, self._unsaved)
        self._unsaved, self._unsaved_bytes, self._save_time = {}, 0, time.monotonic()

    def _wait_for_upload(self) -> None:
        if self._upload is not None:
            self._upload.result()

    def _write_file(self, results: dict[int, pa.Table]) -> None:
        body = msgspec.msgpack.encode({batch_index: encode_stream(result) for batch_index, result in results.items()})
        file = CheckpointFile(self._source, self._scope, self._job, min(results), int(time.time()))
        try:
            self._store.put(file.path, body + _encode_checksum(body))
        except (MldpfsError, OSError) as error:
            log.warning("could not save a checkpoint, so a rerun would compute its rows again: %s", error)

    def _read_file(self, file: CheckpointFile) -> dict[int, bytes]:
        """Return the results in `file` by batch index, or none if it is corrupt or was deleted meanwhile."""
        try:
            data = bytes(self._store.read(file.path, 0, file.size_bytes))
        except FileNotFoundError:
            return {}
        body, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
        return msgspec.msgpack.decode(body, type=dict[int, bytes]) if checksum == _encode_checksum(body) else {}


def _encode_checksum(body: bytes) -> bytes:
    return compute_checksum(body).to_bytes(_CHECKSUM_BYTES, "little")
