"""A DataLoader that can save and resume its position."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any, TypedDict

import torch
from torch.utils.data import DataLoader
from typing_extensions import Unpack

from mldpfs.errors import InvalidArgument
from mldpfs.stream.checkpoint import State
from mldpfs.stream.config.options import check_keywords
from mldpfs.stream.provenance.mixin import ProvenanceMixin
from mldpfs.stream.step_skipping import follow_skips
from mldpfs.stream.tracking import track_position
from mldpfs.stream.transforms import is_built_in

from .cuda_images import WORKERS_MESSAGE, uses_cuda
from .device_transfer import DeviceLike, DeviceTransfer, check_device, resolve_device
from .streaming_dataset import StreamingDataset
from .trainer_compat import adjust_lightning_progress


class DataLoaderKeywords(TypedDict, total=False):
    """The options of `torch.utils.data.DataLoader` that apply to a `StreamingDataLoader`, with PyTorch's defaults.

    Attributes:
        num_workers: The number of worker processes.
        collate_fn: A function applied to each whole batch.
        pin_memory: Copy the tensors to pinned memory.
        pin_memory_device: The device for `pin_memory`.
        timeout: The seconds to wait for a worker's batch, or 0 for no limit.
        worker_init_fn: A function that each worker calls with its index.
        multiprocessing_context: The start method of the workers.
        generator: The generator that seeds the workers.
        prefetch_factor: The batches that each worker loads in advance.
        persistent_workers: Keep the workers between iterations.
    """

    num_workers: int
    collate_fn: Callable[[Any], Any] | None
    pin_memory: bool
    pin_memory_device: str
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: str | BaseContext | None
    generator: torch.Generator | None
    prefetch_factor: int | None
    persistent_workers: bool


_TORCH_PARAMETERS = frozenset(inspect.signature(DataLoader.__init__).parameters) - {"self"}


class StreamingDataLoader(DataLoader[Any], ProvenanceMixin):
    """A DataLoader whose state counts only the batches that it has yielded.

    Args:
        dataset: The dataset, which does the batching and shuffling.
        batch_size: Must be None.
        device: Yield the tensors on this device, such as "cuda". They are copied in advance, through pinned memory.
        **options: See `DataLoaderKeywords`.

    Raises:
        InvalidArgument: `dataset` is not a `StreamingDataset`, an option would batch, shuffle or reorder it, or
            `device` is not available.
        TypeError: A keyword is unknown.
    """

    dataset: StreamingDataset

    def __init__(
        self,
        dataset: StreamingDataset,
        batch_size: None = None,
        *,
        device: DeviceLike | None = None,
        **options: Unpack[DataLoaderKeywords],
    ) -> None:
        check_keywords(StreamingDataLoader, options, _TORCH_PARAMETERS)
        torch_options: dict[str, Any] = dict(options)
        if not isinstance(dataset, StreamingDataset):
            raise InvalidArgument(f"dataset must be a StreamingDataset, got a {type(dataset).__name__}")
        if batch_size is not None or torch_options.pop("shuffle", None) or torch_options.pop("drop_last", None):
            raise InvalidArgument("pass batch_size, shuffle and drop_last to the StreamingDataset, not to its loader")
        if not torch_options.get("in_order", True):
            raise InvalidArgument("`in_order=False` would make the loader's position meaningless: omit it")
        if options.get("num_workers") and any(map(uses_cuda, dataset.stream.engine.options.transforms)):
            raise InvalidArgument(WORKERS_MESSAGE)
        self.device = None if device is None else check_device(device)
        if self.device is not None:
            torch_options["pin_memory"] = False  # the transfer pins what it copies
        torch_options["collate_fn"] = options.get("collate_fn") or _skip_collation
        super().__init__(dataset, batch_size=None, **torch_options)
        self.engine = dataset.stream.engine
        self.sampler.set_epoch = dataset.set_epoch  # type: ignore[attr-defined]  # where trainers look for it

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self.engine.make_schedule()  # raises now if the rows cannot be divided among the ranks
        return follow_skips(self.engine.cursor, self._generate_batches)

    def _generate_batches(self) -> Iterator[Any]:
        """Start an iteration only when its first batch is requested: Lightning sets the epoch after `iter()`."""
        dataset, engine = self.dataset, self.engine
        transfer = None if self.device is None else DeviceTransfer(resolve_device(self.device))
        if self.num_workers:
            epoch, batches = dataset.coordinator.start_iteration(self, partial(DataLoader.__iter__, self))
            yield from track_position(engine, epoch, transfer.iter_prefetched(batches) if transfer else batches)
        elif transfer and self.collate_fn is _skip_collation and all(map(is_built_in, engine.options.transforms)):
            epoch, batches = dataset.start_iteration()
            yield from track_position(engine, epoch, transfer.iter_prefetched(batches))
        else:
            # A user's function may use the global random state, so it must not run before its batch is requested.
            batches = super().__iter__() if self.collate_fn is not _skip_collation or self.pin_memory else iter(dataset)
            yield from transfer.iter_on_request(batches) if transfer else batches

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration, as `Stream.set_epoch` does.

        Args:
            epoch: The epoch's number, from 0.
        """
        self.dataset.set_epoch(epoch)

    def skip_steps(self, step_count: int) -> None:
        """Move forward from the last batch yielded, as `Stream.skip_steps` does.

        Args:
            step_count: The number of optimizer steps to omit.
        """
        self.dataset.skip_steps(step_count)

    def get_skipped_rows(self) -> list[dict[str, Any]]:
        """List the rows that `on_error="skip"` has omitted on this rank.

        Returns:
            The records of `Stream.get_skipped_rows`.
        """
        return self.dataset.get_skipped_rows()

    def state_dict(self) -> State:
        """Save the position after the last batch yielded, whatever the workers have prefetched.

        Returns:
            A small dict of JSON values, the same on every rank.
        """
        return self.dataset.state_dict()

    def load_state_dict(self, state: State, successor: bool = False, *, allow_changes: bool = False) -> None:
        """Resume a state with any number of ranks and workers, and any batch size.

        Args:
            state: A result of `state_dict()`.
            successor: If `erase` purged the state's version, continue on its replacement.
            allow_changes: Resume although the mixture or the version differs.

        Raises:
            InvalidArgument: The state is malformed, or was saved on other data or with options that change the order.
        """
        self.dataset.load_state_dict(state, successor, allow_changes=allow_changes)
        adjust_lightning_progress(self.engine, state["global_batch_size"])

    def stats(self) -> dict[str, Any]:
        """Report what this rank and its workers have read.

        Returns:
            The keys of `Stream.stats`.
        """
        return self.dataset.stats()


def _skip_collation(batch: Any) -> Any:
    """Return `batch`. PyTorch's default conversion would visit each string and turn tuples into lists."""
    return batch
