"""Copying batches to a device while the training step runs."""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch

from mldpfs.errors import InvalidArgument
from mldpfs.runtime.executor import DaemonExecutor

DeviceLike = str | int | torch.device

_END = object()


def resolve_device(device: DeviceLike) -> torch.device:
    """Return `device`, with this thread's current index if it is "cuda". Raise InvalidArgument if it is unusable."""
    parsed = check_device(device)
    if parsed.type == "cuda" and parsed.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return parsed


def check_device(device: DeviceLike) -> torch.device:
    """Parse `device` without initializing CUDA. Raise InvalidArgument if it is malformed or an absent GPU."""
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InvalidArgument(f"device must name a PyTorch device, such as 'cuda', got {device!r}: {error}") from error
    if parsed.type == "cuda" and (parsed.index or 0) >= (device_count := torch.cuda.device_count()):
        raise InvalidArgument(
            f"device={device!r} is not available: PyTorch {torch.__version__} finds {device_count} CUDA devices. "
            "Omit device, or check the driver and CUDA_VISIBLE_DEVICES"
        )
    return parsed


class DeviceTransfer:
    """Copies batches to one device. For CUDA, it uses pinned memory and a side stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def iter_on_request(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield `batches` on the device, without reading any before it is requested."""
        for batch in batches:
            yield self._finish_copy(*self._start_copy(batch))

    def iter_prefetched(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield `batches` on the device, while a thread copies the next. An error is raised at its own batch."""
        executor = DaemonExecutor(1, "mldpfs-device")
        try:
            if (batch := next(batches, _END)) is _END:
                return
            pending = executor.submit(self._start_copy, batch)
            while True:
                try:
                    batch = next(batches)
                except Exception as error:
                    yield self._finish_copy(*pending.result())
                    if isinstance(error, StopIteration):
                        return
                    raise
                current, pending = pending, executor.submit(self._start_copy, batch)
                yield self._finish_copy(*current.result())
        finally:
            executor.shutdown(wait=False, cancel_futures=True)

    def _start_copy(self, batch: Any) -> tuple[Any, Any]:
        """Return `batch` on the device, and the CUDA event after which it may be read, if any."""
        if self._stream is None:
            return map_tensors(batch, lambda tensor: tensor.to(self._device)), None
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            return map_tensors(batch, self._copy_through_pinned_memory), self._stream.record_event()

    def _copy_through_pinned_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu:
            return tensor
        # PyTorch's allocator reuses a pinned buffer once the copy from it has finished.
        return tensor.pin_memory().to(self._device, non_blocking=True)

    def _finish_copy(self, batch: Any, event: Any) -> Any:
        """Make this thread's current stream wait for the copy, and keep the batch's memory until it has used it."""
        if event is None:
            return batch
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(event)

        def record_use(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor.to(self._device)  # a transform may have left it on another GPU
            tensor.record_stream(stream)
            return tensor

        return map_tensors(batch, record_use)


def map_tensors(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Return `value` with `function` applied to each tensor in its nested mappings, lists and tuples."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        mapped.update({key: map_tensors(item, function) for key, item in value.items()})
        return mapped
    if isinstance(value, tuple):
        items = [map_tensors(item, function) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if isinstance(value, list) and not set(map(type, value)) <= {str, bytes, memoryview}:
        return [map_tensors(item, function) for item in value]
    return value
