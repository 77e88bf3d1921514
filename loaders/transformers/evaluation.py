"""Evaluating on every row once, although the ranks' batches differ in size.

`Trainer` expects equal batches: it pads the last with duplicates, and averages the losses of batches. A stream's last
batches and those with skipped rows are shorter instead.
"""

from typing import Any

import torch
from accelerate.utils import recursively_apply  # type: ignore[import-untyped]

from mldpfs.stream.packing.transformers_layout import IGNORE_INDEX

from ..torch import StreamingDataset
from .batches import count_rows


class EvaluationPass:
    """Gathers the outputs and sums the loss of one pass over `dataset`. Every process calls each method."""

    def __init__(self, accelerator: Any, dataset: StreamingDataset, batch_size: int, shifts_labels: bool) -> None:
        self._accelerator, self._engine = accelerator, dataset.stream.engine
        self._batch_size, self._shifts_labels = batch_size, shifts_labels
        # Tensor-parallel processes read the same rows, so only the first of each data-parallel rank contributes.
        rank = self._engine.resolve_rank().rank
        self._is_first_of_rank = self._gather_number(rank).index(rank) == accelerator.process_index
        self._step_row_count = 0
        self._totals = torch.zeros(3, dtype=torch.float64)  # rows, weighted loss and weight

    def add_step(self, inputs: dict[str, Any], loss: torch.Tensor | None) -> None:
        """Count a batch and its mean `loss`, unless it only repeats a row."""
        skips = self._engine.skipped_rows.last_batch
        is_counted = self._is_first_of_rank and not (skips and skips.is_repeated)
        self._step_row_count = count_rows(inputs) if is_counted else 0
        self._totals[0] += self._step_row_count
        if is_counted and loss is not None and (weight := self._count_targets(inputs)):
            self._totals[1:] += torch.tensor([float(loss) * weight, weight], dtype=torch.float64)

    def gather_outputs(self, outputs: Any) -> Any:
        """Concatenate each tensor of the last step's `outputs` over the processes."""
        return recursively_apply(self._gather_tensor, outputs)

    def reduce_totals(self) -> tuple[int, float | None]:
        """Return the row count of all processes, and their mean loss if the model gave one."""
        totals = self._accelerator.gather_for_metrics([self._totals.tolist()], use_gather_object=True)
        row_count, loss_sum, weight = map(sum, zip(*totals))
        return int(row_count), loss_sum / weight if weight else None

    def _count_targets(self, inputs: dict[str, Any]) -> int:
        """Return the number of values over which a batch's loss is a mean: its labelled tokens, or else its rows."""
        labels = inputs.get("shift_labels", inputs.get("labels"))
        if not isinstance(labels, torch.Tensor) or labels.ndim < 2 or labels.is_floating_point():
            return count_rows(inputs)
        if self._shifts_labels and "shift_labels" not in inputs:
            labels = labels[..., 1:]
        return int(labels.ne(IGNORE_INDEX).sum())

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)  # type: ignore[no-untyped-call]
        # Trainer repeats a step's loss to the full batch size.
        if not self._step_row_count or tensor.shape == (self._batch_size,):
            tensor = tensor[: self._step_row_count]
        if self._accelerator.num_processes == 1:
            return tensor
        lengths = self._gather_number(len(tensor))
        padded = tensor.new_zeros((max(*lengths, 1), *tensor.shape[1:]))
        padded[: len(tensor)] = tensor
        gathered = self._accelerator.gather(padded).split(len(padded))
        return torch.cat([rows[:length] for rows, length in zip(gathered, lengths, strict=True)])

    def _gather_number(self, number: int) -> list[int]:
        numbers: list[int] = self._accelerator.gather(torch.tensor([number], device=self._accelerator.device)).tolist()
        return numbers
