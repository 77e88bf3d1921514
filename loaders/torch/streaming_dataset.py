"""A stream as a PyTorch IterableDataset."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import IterableDataset, get_worker_info
from typing_extensions import Unpack

from mldpfs.errors import InvalidArgument
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.stream.checkpoint import State
from mldpfs.stream.config.options import Mix, StreamKeywords, check_keywords
from mldpfs.stream.engine import StreamEngine
from mldpfs.stream.epoch import Epoch
from mldpfs.stream.provenance.mixin import ProvenanceMixin
from mldpfs.stream.stats import summarize_counters
from mldpfs.stream.step_skipping import follow_skips
from mldpfs.stream.stream import Stream
from mldpfs.stream.tracking import track_position

from ..call_stack import find_callers
from .coordinator import WorkerCoordinator
from .cuda_images import bind_cuda_images
from .tensors import enable_pipe_fallback, to_tensors, wrap_for_transport
from .trainer_compat import reject_second_split


class StreamingDataset(ProvenanceMixin, IterableDataset[Any]):
    """The batches of an `mldpfs.Stream`, with tensors in place of arrays.

    Args:
        ref: The dataset, package or `Mix` to read.
        batch_size: The rows in each rank's batch. None yields single rows.
        shuffle: Read each epoch in a new order, instead of the stored order.
        seed: The seed of the shuffle, the mixture and the transforms.
        drop_last: Omit the last global batch of an epoch if it is incomplete.
        device_mesh: The data-parallel dimension of a `DeviceMesh`, as in `mesh["dp"]`. It gives `rank` and
            `world_size`, so the processes of one tensor- or pipeline-parallel group read the same batches.
        **options: See `StreamKeywords`.

    Raises:
        InvalidArgument: An option is invalid, no row is selected, or the rows cannot be divided among the ranks.
        TypeError: A keyword is unknown.
    """

    def __init__(
        self,
        ref: RefLike | Mix,
        batch_size: int | None = 64,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        *,
        device_mesh: DeviceMesh | None = None,
        **options: Unpack[StreamKeywords],
    ) -> None:
        check_keywords(StreamingDataset, options, StreamKeywords.__optional_keys__)
        if device_mesh is not None:
            if options.get("rank") is not None or options.get("world_size") is not None:
                raise InvalidArgument("device_mesh gives rank and world_size: pass either it or them, not both")
            options["rank"], options["world_size"] = _get_mesh_rank(device_mesh)
        self.stream = Stream(ref, batch_size, shuffle, seed, drop_last, **options)
        self.coordinator = WorkerCoordinator(self.stream.engine)

    @property
    def engine(self) -> StreamEngine:  # type: ignore[override]
        """The core of the stream."""
        return self.stream.engine

    @property
    def ref(self) -> Ref:
        """The pinned reference of the only source."""
        return self.stream.ref

    def __len__(self) -> int:
        return len(self.stream)

    def __iter__(self) -> Iterator[Any]:
        if worker_info := get_worker_info():
            bind_cuda_images(self.stream.engine.options.transforms)  # raises if one needs a GPU
            enable_pipe_fallback()
            batches = self.coordinator.get_worker().iter_batches(worker_info.id, worker_info.num_workers, to_tensors)
            return map(wrap_for_transport, batches)
        engine = self.stream.engine
        return follow_skips(engine.cursor, lambda: track_position(engine, *self.start_iteration()))

    def start_iteration(self) -> tuple[Epoch, Iterator[Any]]:
        """Start an iteration in this process, for a caller that tracks the position itself.

        Returns:
            The plan of the epoch, and its batches.
        """
        engine = self.stream.engine
        engine.options = replace(engine.options, transform=bind_cuda_images(engine.options.transforms))
        reject_second_split(engine)
        self.coordinator.apply_reports()
        epoch = engine.plan_next_epoch()
        allow_views = (
            next(find_callers("_BaseDataLoaderIter"), None) is None
        )  # it would convert a view to a list of ints
        return epoch, engine.iter_batches(epoch, epoch.micro_batches, to_tensors, allow_views)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration, as `Stream.set_epoch` does.

        Args:
            epoch: The epoch's number, from 0.
        """
        self.coordinator.apply_reports()
        self.stream.set_epoch(epoch)

    def skip_steps(self, step_count: int) -> None:
        """Move forward without reading, as `Stream.skip_steps` does.

        Args:
            step_count: The number of optimizer steps to omit.

        Raises:
            InvalidArgument: `step_count` is negative, or a plain DataLoader's workers hold the position.
        """
        if step_count:
            self._check_position_known()
        self.stream.skip_steps(step_count)

    def state_dict(self) -> State:
        """Save the position after the last batch yielded.

        Returns:
            A small dict of JSON values, the same on every rank.

        Raises:
            InvalidArgument: The last iteration ran in a plain DataLoader's workers, so the position is unknown.
        """
        if get_worker_info():
            return self.coordinator.get_worker().save_state()
        self._check_position_known()
        return self.stream.state_dict()

    def _check_position_known(self) -> None:
        if self.coordinator.is_position_unknown():
            raise InvalidArgument(
                "a plain DataLoader's workers run ahead of the training loop, so this dataset cannot know its "
                "position: use mldpfs.loaders.torch.StreamingDataLoader, and its state_dict() and skip_steps()"
            )

    def load_state_dict(self, state: State, successor: bool = False, *, allow_changes: bool = False) -> None:
        """Resume a state, as `Stream.load_state_dict` does.

        Args:
            state: A result of `state_dict()`.
            successor: If `erase` purged the state's version, continue on its replacement.
            allow_changes: Resume although the mixture or the version differs.

        Raises:
            InvalidArgument: The state is malformed, or was saved on other data or with options that change the order.
        """
        if get_worker_info():
            self.coordinator.get_worker().load_state(state)
        else:
            self.coordinator.apply_reports()
            self.stream.load_state_dict(state, successor, allow_changes=allow_changes)

    def stats(self) -> dict[str, Any]:
        """Report what this rank and its workers have read.

        Returns:
            The keys of `Stream.stats`.
        """
        engine = self.stream.engine
        self.coordinator.apply_reports()
        counters = engine.sum_counters() + self.coordinator.sum_counters()
        return summarize_counters(counters, engine.inputs) | engine.skipped_rows.get_counts()

    def get_skipped_rows(self) -> list[dict[str, Any]]:
        """List the rows that `on_error="skip"` has omitted on this rank and in its workers.

        Returns:
            The records of `Stream.get_skipped_rows`.
        """
        self.coordinator.apply_reports()
        return self.stream.get_skipped_rows()


def _get_mesh_rank(device_mesh: DeviceMesh) -> tuple[int, int]:
    """Return this process's coordinate in a one-dimensional `device_mesh`, and the mesh's size."""
    if not isinstance(device_mesh, DeviceMesh) or device_mesh.ndim != 1:
        raise InvalidArgument(
            f"device_mesh must be the one data-parallel dimension of a DeviceMesh, as in mesh['dp'], got "
            f"{device_mesh!r}: select that dimension, or flatten several into one"
        )
    if device_mesh.get_coordinate() is None:
        raise InvalidArgument(f"this process is not in device_mesh={device_mesh!r}: pass a mesh that contains it")
    return device_mesh.get_local_rank(), device_mesh.size()
