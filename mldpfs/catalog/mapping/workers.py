"""Calls a function on batches in worker processes.

Workers are new interpreters, not forks, so CUDA and thread pools work in them. They never access the store.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from itertools import islice

import cloudpickle
import loky
import pyarrow as pa

from mldpfs.catalog.batch_map import InputBatch
from mldpfs.catalog.mapping.serialization import decode_stream, encode_stream
from mldpfs.errors import InvalidArgument, MldpfsError

TableFunction = Callable[[pa.Table], pa.Table]

_PENDING_BATCHES_PER_WORKER = 3
_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")
_PARENT_POLL_SECONDS = 0.5

_pickled_function = b""  # in a worker
_function: TableFunction | None = None


def compute_in_workers(
    function: TableFunction, batches: Iterable[tuple[int, InputBatch]], num_workers: int
) -> Generator[tuple[int, InputBatch, pa.Table]]:
    """Yield each indexed batch with its result, in order. Before an error, yield the later results that are ready."""
    try:
        pickled_function = cloudpickle.dumps(function)
    except Exception as error:  # pickling runs arbitrary `__reduce__` methods
        raise InvalidArgument(
            f"num_workers={num_workers} needs a `function` that can be pickled ({error}): "
            "create that object inside the function, or pass num_workers=0"
        ) from error
    thread_count = str(max(loky.cpu_count() // num_workers, 1))
    executor = loky.ProcessPoolExecutor(
        num_workers,
        initializer=_initialize_worker,
        initargs=(pickled_function, os.getpid()),
        env={name: os.environ.get(name, thread_count) for name in _THREAD_COUNT_VARIABLES},
    )
    tasks = ((index, batch, executor.submit(_call_function, encode_stream(batch.rows))) for index, batch in batches)
    pending: deque[tuple[int, InputBatch, Future[bytes]]] = deque()
    try:
        while True:
            pending.extend(islice(tasks, num_workers * _PENDING_BATCHES_PER_WORKER - len(pending)))
            if not pending:
                return
            index, batch, future = pending.popleft()
            yield index, batch, decode_stream(future.result())
    except Exception as error:
        for index, batch, future in pending:
            if future.done() and future.exception() is None:
                yield index, batch, decode_stream(future.result())
        if isinstance(error, loky.BrokenProcessPool):
            raise MldpfsError(
                f"a worker of map ended unexpectedly, as it does when memory runs out: run it again to resume, with "
                f"fewer than num_workers={num_workers} if so. {error}"
            ) from error
        raise
    finally:
        executor.shutdown(kill_workers=True)


def _initialize_worker(pickled_function: bytes, parent_pid: int) -> None:
    """Store the function, and make this worker exit if its parent is killed."""
    global _pickled_function
    _pickled_function = pickled_function

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=exit_with_parent, name="mldpfs-parent-monitor", daemon=True).start()


def _call_function(rows: bytes) -> bytes:
    """Return the result for one batch. The first call unpickles the function, so that an error reaches the caller."""
    global _function, _pickled_function
    if _function is None:
        _function, _pickled_function = cloudpickle.loads(_pickled_function), b""
    return encode_stream(_function(decode_stream(rows)))
