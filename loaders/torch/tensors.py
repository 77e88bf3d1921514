"""Converting a batch to tensors, and sending it from a worker to the training process."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.multiprocessing.reductions import reduce_storage

# Shared memory costs a descriptor and a handshake for each tensor, so smaller ones go through the pipe.
_MIN_SHARED_BYTES = 256 << 10


def to_tensors(value: Any) -> Any:
    """Convert the arrays in `value` to tensors, without a copy. Dates and times become their int64 counts."""
    value_type = type(value)
    if value_type is np.ndarray and value.dtype.kind in "fiub" and value.flags.carray:
        return torch.from_numpy(value)
    if value_type is dict:
        return {name: to_tensors(item) for name, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biufcMm":
            return value.tolist()
        array = np.asarray(value)
        if not (array.flags.c_contiguous and array.flags.writeable):
            array = array.copy()
        return torch.from_numpy(array.view(np.int64) if array.dtype.kind in "Mm" else array)
    if value_type in (list, tuple) and not (
        value_type is list and value and isinstance(value[0], str | bytes | memoryview)
    ):
        return value_type(map(to_tensors, value))
    return value


class _TransportDict(dict[Any, Any]):
    """A dict whose small tensors are sent through the pipe. It is unpickled as a plain dict."""


class _TransportList(list[Any]):
    """A list whose small tensors are sent through the pipe. It is unpickled as a plain list."""


class _PipedTensor:
    """A tensor that is pickled by value instead of through shared memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._array = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self._array,)


def wrap_for_transport(batch: Any) -> Any:
    """Mark `batch` so that pickling sends its small tensors by value. It is still usable in the worker."""
    if type(batch) is tuple:
        return tuple(map(wrap_for_transport, batch))
    return _TransportDict(batch) if type(batch) is dict else _TransportList(batch) if type(batch) is list else batch


def _wrap_small_tensors(value: Any) -> Any:
    """Return `value` with each small tensor in a `_PipedTensor`."""
    if type(value) is dict:
        return {name: _wrap_small_tensors(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_wrap_small_tensors, value))
    if type(value) is torch.Tensor and value.layout == torch.strided and value.nbytes < _MIN_SHARED_BYTES:
        try:
            return _PipedTensor(value)
        except (TypeError, RuntimeError):  # NumPy cannot hold it
            return value
    return value


def enable_pipe_fallback() -> None:
    """Make this worker process send a tensor through the pipe when shared memory has no space for it.

    PyTorch allocates shared memory on the queue's feeder thread, which drops the batch on an error. The training
    process would then wait for that batch forever.
    """
    ForkingPickler.register(torch.UntypedStorage, _reduce_storage)


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    """Pickle `storage` through shared memory, or by value if that fails."""
    try:
        return reduce_storage(storage)  # type: ignore[no-untyped-call]
    except RuntimeError:
        return _rebuild_storage, (torch.empty(0, dtype=torch.uint8).set_(storage).numpy(),)


def _rebuild_storage(data: NDArray[np.uint8]) -> torch.UntypedStorage:
    return torch.from_numpy(data).untyped_storage()


ForkingPickler.register(_TransportDict, lambda batch: (dict, (_wrap_small_tensors(dict(batch)),)))
ForkingPickler.register(_TransportList, lambda batch: (list, (_wrap_small_tensors(list(batch)),)))
