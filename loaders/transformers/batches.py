"""Making a stream's batches match what a `Trainer` and its model expect."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from mldpfs.arrow.to_numpy import split_values
from mldpfs.errors import InvalidArgument
from mldpfs.stream.packing.transformers_layout import BATCH_ARGUMENTS

from ..torch import StreamingDataset

# A model's `forward` takes these through `**kwargs`, so its signature does not name them.
_ATTENTION_ARGUMENTS = frozenset(BATCH_ARGUMENTS)
_DEFAULT_BATCH_SIZE = 8  # of TrainingArguments


@dataclass(frozen=True)
class BatchCollator:
    """Removes a batch's unused columns, and applies a data collator to its rows if it needs one."""

    columns: Collection[str] | None  # those that the model accepts; None keeps all
    data_collator: Callable[[list[Any]], Any]
    always_collate: bool  # otherwise only a batch that has a list column is collated

    def __call__(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, dict):
            raise InvalidArgument(f"Trainer needs each batch as a dict, but the transform returned {type(batch)}")
        is_packed = not _ATTENTION_ARGUMENTS.isdisjoint(batch)
        inputs = {
            name: value
            for name, value in batch.items()
            if self.columns is None or name in self.columns or name in _ATTENTION_ARGUMENTS
        }
        if not inputs:
            raise InvalidArgument(
                f"the model accepts none of the columns {list(batch)}: rename them in a transform, or pass "
                "remove_unused_columns=False and a data_collator"
            )
        if is_packed and self.always_collate:
            raise InvalidArgument("a batch of Pack(layout='transformers') is already collated: omit data_collator")
        if self.always_collate or any(isinstance(value, list) for value in inputs.values()):
            return dict(self.data_collator(_split_rows(inputs)))
        if "label" in inputs and "labels" not in inputs:  # as transformers' own collators rename it
            inputs["labels"] = inputs.pop("label")
        return inputs


def count_rows(inputs: dict[str, Any]) -> int:
    """Return the number of rows in a collated batch."""
    columns = (value for name, value in inputs.items() if name not in _ATTENTION_ARGUMENTS)
    return next(len(value) for value in columns if isinstance(value, torch.Tensor | list))


def get_batch_size(dataset: StreamingDataset) -> int:
    """Return the batch size of `dataset`. Raise InvalidArgument if it yields single rows."""
    batch_size = dataset.stream.engine.options.batch_size
    if batch_size is None:
        raise InvalidArgument("StreamingTrainer needs whole batches: pass a batch_size, not None, to StreamingDataset")
    return int(batch_size)


def align_batch_sizes(args: Any, dataset: StreamingDataset) -> None:
    """Make one optimizer step of the TrainingArguments `args` equal one step of `dataset`, by updating either."""
    engine, batch_size = dataset.stream.engine, get_batch_size(dataset)
    per_device_size = max(batch_size // max(args.n_gpu, 1), 1)
    if args.auto_find_batch_size:
        raise InvalidArgument("the StreamingDataset fixes the batch size: pass auto_find_batch_size=False")
    if args.per_device_train_batch_size not in (_DEFAULT_BATCH_SIZE, per_device_size):
        raise InvalidArgument(
            f"per_device_train_batch_size={args.per_device_train_batch_size} differs from the StreamingDataset's "
            f"batch_size={batch_size}: set only the dataset's"
        )
    micro_batch_size = batch_size * engine.resolve_rank().world_size
    if not engine.options.global_batch_size:
        global_batch_size = micro_batch_size * args.gradient_accumulation_steps
        engine.options = replace(engine.options, global_batch_size=global_batch_size)
    global_batch_size = engine.make_schedule().global_batch_size
    if args.gradient_accumulation_steps not in (1, global_batch_size // micro_batch_size):
        raise InvalidArgument(
            f"gradient_accumulation_steps={args.gradient_accumulation_steps} differs from the "
            f"{global_batch_size // micro_batch_size} that the StreamingDataset's global_batch_size="
            f"{global_batch_size} implies: set only one of them"
        )
    args.per_device_train_batch_size = per_device_size
    args.gradient_accumulation_steps = global_batch_size // micro_batch_size


def _split_rows(batch: dict[str, Any]) -> list[Any]:
    """Return the rows of `batch`, with vectors and scalars as the Python values that data collators expect."""
    columns = {
        name: [_to_python(row) for row in values] if isinstance(values, torch.Tensor | list) else values
        for name, values in batch.items()
    }
    return split_values(columns, range(count_rows(batch)))


def _to_python(row: Any) -> Any:
    return row.tolist() if isinstance(row, torch.Tensor) and row.ndim <= 1 else row
