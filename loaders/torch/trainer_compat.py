"""Guards against trainers that would silently lose or repeat rows.

Accelerate splits a loader again, and Lightning and transformers count batches. None identifies itself to a loader, so
they are detected on the call stack.
"""

import sys

from mldpfs.errors import InvalidArgument
from mldpfs.stream.engine import StreamEngine

from ..call_stack import find_callers


def reject_second_split(engine: StreamEngine) -> None:
    """Raise InvalidArgument if Accelerate is splitting this rank's batches again, or a plain Trainer misreads them."""
    wrappers = find_callers("DataLoaderDispatcher", "IterableDatasetShard")
    is_split_again = engine.resolve_rank().world_size > 1 and any(
        getattr(wrapper, "state", wrapper).num_processes > 1 for wrapper in wrappers
    )
    _reject_plain_trainer(engine, is_split_again)
    if is_split_again:
        raise InvalidArgument(
            "this loader is already split over the ranks, and Accelerate would split it again and lose rows: "
            "leave the loader out of accelerator.prepare(), and move each batch to accelerator.device yourself"
        )


def _reject_plain_trainer(engine: StreamEngine, is_split_again: bool) -> None:
    """Raise InvalidArgument if a transformers Trainer without the mixin is reading, and would lose or repeat rows."""
    if "transformers.trainer" not in sys.modules:  # transformers imports its modules on first use
        return
    trainer = next(find_callers("Trainer"), None)
    if trainer is None or next(find_callers("Trainer", method="__init__"), None):
        return
    args, is_training = trainer.args, next(find_callers("Trainer", method="evaluation_loop"), None) is None
    if is_split_again:
        cause = "would split the batches of each rank again, and lose rows"
    elif not is_training or hasattr(trainer, "saves_stream_state"):
        return
    elif getattr(trainer, "_initial_global_step", 0) and not args.ignore_data_skip:
        cause = "does not restore a stream's position from a checkpoint, and would repeat rows"
    elif engine.options.batch_size is None and args.dataloader_num_workers > 1:
        cause = "would end each epoch before the last batches of its workers, and lose rows"
    else:
        return
    raise InvalidArgument(
        f"{type(trainer).__name__} {cause}: use mldpfs.loaders.transformers.StreamingTrainer, or derive a class from "
        "StreamingTrainerMixin and your Trainer subclass"
    )


def adjust_lightning_progress(engine: StreamEngine, saved_global_batch_size: int) -> None:
    """Convert Lightning's restored count of this epoch's batches to batches of the current size.

    Lightning validates, and ends the epoch, when that count reaches the loader's length.
    """
    loop = next(find_callers("_FitLoop"), None)
    if loop is None:
        return
    progress, batch_limits = loop.epoch_loop.batch_progress.current, loop._combined_loader.limits
    epoch = engine.plan_epoch(engine.cursor.next_start)
    if not progress.ready or batch_limits == [float("inf")]:
        return
    epoch_length = engine.make_schedule().micro_batch_count
    if batch_limits == [epoch_length]:
        shift = epoch_length - len(epoch.micro_batches) - progress.ready
        for name, count in vars(progress).items():
            setattr(progress, name, max(count + shift, 0))
    elif saved_global_batch_size != epoch.schedule.global_batch_size and loop.epoch_loop.restarting:
        raise InvalidArgument(
            "with limit_train_batches or several loaders, Lightning can resume in mid-epoch only with the saved global "
            f"batch size, {saved_global_batch_size}: keep that size, or resume from the end of an epoch"
        )
