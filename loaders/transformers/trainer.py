"""A `Trainer` whose position in the data is a stream's state, instead of a count of batches to skip."""

import inspect
import json
import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint, seed_worker

from mldpfs.errors import InvalidArgument
from mldpfs.stream.cursor import StreamPosition
from mldpfs.stream.step_skipping import count_steps, get_accumulation_count

from ..torch import StreamingDataLoader, StreamingDataset
from .batches import BatchCollator, align_batch_sizes, get_batch_size
from .evaluation import EvaluationPass

STATE_FILE = "mldpfs_state.json"

# The mixin calls the private methods of whichever Trainer follows it.
if TYPE_CHECKING:
    _TrainerBase = Any
else:
    _TrainerBase = object


class StreamingTrainerMixin(_TrainerBase):  # type: ignore[misc]
    """Makes a subclass of `transformers.Trainer` read `StreamingDataset`s. List it before that class.

    The dataset's `batch_size` and `global_batch_size` set the batch size and the gradient accumulation. Each checkpoint
    holds the stream's state in `mldpfs_state.json`, and resumes on any number of ranks. Other datasets work as before.

    Args:
        *arguments: The positional arguments of the Trainer.
        **keywords: Its keyword arguments.

    Raises:
        InvalidArgument: The training arguments contradict the dataset, or transformers is too old.
    """

    gather_function: Any
    saves_stream_state = True  # distinguishes it from a plain Trainer, which a StreamingDataset may reject

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if not hasattr(super(), "_run_epoch"):
            raise InvalidArgument(
                "StreamingTrainerMixin must precede a Trainer that has the method _run_epoch, which "
                f"transformers {transformers.__version__} or this base class lacks: check the order of the base "
                "classes, and upgrade transformers"
            )
        call = inspect.signature(super().__init__).bind(*arguments, **keywords)
        parameters = call.arguments | call.kwargs
        dataset = parameters.get("train_dataset")
        self._has_own_collator = parameters.get("data_collator") is not None
        self._evaluation: EvaluationPass | None = None
        self._first_position: StreamPosition | None = None  # at which a training run starts unless it resumes
        self._completed_step_count = 0
        self._placeholder: Any = None
        if isinstance(dataset, StreamingDataset):
            if args := parameters.get("args"):  # before Accelerate and DeepSpeed read them
                align_batch_sizes(args, dataset)
                if getattr(args, "packing", False):
                    raise InvalidArgument("`packing=True` does not apply to a stream: pass it pack=mldpfs.Pack(...)")
            if hasattr(super(), "_prepare_dataset"):  # TRL accepts only the classes of the datasets package
                import datasets  # type: ignore[import-untyped]

                self._placeholder = datasets.Dataset.from_dict({"input_ids": [[0]]})
                dataset_holder = call.arguments if "train_dataset" in call.arguments else keywords
                dataset_holder["train_dataset"] = self._placeholder
                if dataset_holder is call.arguments:
                    arguments, keywords = call.args, call.kwargs
        super().__init__(*arguments, **keywords)
        if isinstance(dataset, StreamingDataset):
            self.train_dataset = dataset

    # Training.

    def train(
        self,
        resume_from_checkpoint: str | Path | bool | None = None,
        *arguments: Any,
        allow_changes: bool = False,
        skip_steps: int = 0,
        **keywords: Any,
    ) -> Any:
        """Train, as `Trainer.train` does. A resumed run continues at the stream's saved position.

        Args:
            resume_from_checkpoint: A checkpoint's directory, or True for the last one in `output_dir`.
            *arguments: The other positional arguments of `Trainer.train`.
            allow_changes: Resume although the mixture or the version differs, as `Stream.load_state_dict` does.
            skip_steps: The number of optimizer steps of data to omit before the first step.
            **keywords: The other keyword arguments of `Trainer.train`.

        Returns:
            Trainer's `TrainOutput`.

        Raises:
            InvalidArgument: The checkpoint holds no state of this stream, or the dataset has the wrong number of ranks.
        """
        checkpoint: Any = resume_from_checkpoint
        if isinstance(dataset := self.train_dataset, StreamingDataset):
            align_batch_sizes(self.args, dataset)
            self._train_batch_size = self.args.train_batch_size
            self._check_world_size(dataset)
            if checkpoint is True and not (checkpoint := get_last_checkpoint(self.args.output_dir)):
                raise InvalidArgument(
                    f"resume_from_checkpoint=True, but {self.args.output_dir} holds no checkpoint: omit it"
                )
            self._seek_start(dataset, checkpoint, allow_changes)
            dataset.skip_steps(skip_steps)
        elif allow_changes or skip_steps:
            raise InvalidArgument("allow_changes and skip_steps need a StreamingDataset as train_dataset")
        return super().train(str(checkpoint) if isinstance(checkpoint, Path) else checkpoint, *arguments, **keywords)

    def _seek_start(self, dataset: StreamingDataset, checkpoint: str | Path | None, allow_changes: bool) -> None:
        """Move `dataset` to the position of `checkpoint`, or else to where it stood before the first run."""
        cursor = dataset.stream.engine.cursor
        self._first_position = self._first_position or cursor.next_start
        cursor.seek(self._first_position)
        self._completed_step_count = 0
        if not checkpoint:
            return
        trainer_state = transformers.TrainerState.load_from_json(str(Path(checkpoint, "trainer_state.json")))
        self._completed_step_count = trainer_state.global_step
        if self.args.ignore_data_skip:
            return
        if not Path(checkpoint, STATE_FILE).exists():
            raise InvalidArgument(
                f"the checkpoint {checkpoint} has no {STATE_FILE}, so its position in the data is unknown: resume "
                "one that StreamingTrainer saved, or pass ignore_data_skip=True to read the data from its start"
            )
        dataset.load_state_dict(json.loads(Path(checkpoint, STATE_FILE).read_bytes()), allow_changes=allow_changes)

    def _check_world_size(self, dataset: StreamingDataset) -> None:
        step_size = self.args.train_batch_size * self.args.gradient_accumulation_steps
        expected = self.get_total_train_batch_size(self.args) // step_size
        actual = dataset.stream.engine.resolve_rank().world_size
        if actual != expected:
            raise InvalidArgument(
                f"the StreamingDataset is split over {actual} ranks, but Trainer has {expected} data-parallel ranks: "
                "omit rank and world_size, or with tensor parallelism pass device_mesh=mesh['dp']"
            )

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """Return Trainer's limits, with the epochs and steps that remain from the stream's position.

        Args:
            args: The training arguments.
            dataloader: The training loader.

        Returns:
            The values of `Trainer.set_initial_training_values`.
        """
        values: tuple[Any, ...] = super().set_initial_training_values(args, dataloader)
        if not isinstance(dataloader, StreamingDataLoader):
            return values
        engine = dataloader.dataset.stream.engine
        epoch = engine.plan_next_epoch()
        if engine.is_endless:
            return epoch.number + 1, *values[1:]
        epoch_count, *other_values, max_steps = values
        steps_per_epoch = max(count_steps(engine.make_schedule()), 1)
        remaining_steps = math.ceil(len(epoch.micro_batches) / get_accumulation_count(epoch.schedule))
        steps_to_epoch_end = self._completed_step_count + remaining_steps
        if args.max_steps > 0:
            epoch_count = epoch.number + 1 + math.ceil(max(max_steps - steps_to_epoch_end, 0) / steps_per_epoch)
        else:  # after skipped steps or a change of size, the same epochs take another number of steps
            max_steps += steps_to_epoch_end - (epoch.number + 1) * steps_per_epoch
        if max_steps <= self._completed_step_count:
            epoch_count, max_steps = 0, max(self._completed_step_count, 1)
        return epoch_count, *other_values, max_steps

    def _init_training_state(self, *arguments: Any, **keywords: Any) -> Any:
        progress = super()._init_training_state(*arguments, **keywords)
        if not isinstance(self.train_dataset, StreamingDataset):
            return progress
        return self.train_dataset.stream.engine.plan_next_epoch().number, 0

    def _run_epoch(self, **keywords: Any) -> Any:
        """Run one epoch, with Trainer's counts of batches taken from the stream."""
        loader = keywords["train_dataloader"]
        if isinstance(loader, StreamingDataLoader):
            loader.set_epoch(keywords["epoch"])
            epoch = loader.dataset.stream.engine.plan_next_epoch()
            accumulation_count, batch_count = self.args.gradient_accumulation_steps, len(epoch.micro_batches)
            if loader.dataset.stream.engine.is_endless:
                batch_count = keywords["steps_in_epoch"]
            elif keywords["resume_from_checkpoint"] and keywords["epoch"] == keywords["epochs_trained"]:
                # Trainer derives the fraction of the epoch that it logs from these counts.
                completed_steps = epoch.get_position_after(0).position // epoch.schedule.global_batch_size
                keywords["steps_trained_in_current_epoch"] = completed_steps * accumulation_count
                batch_count += completed_steps * accumulation_count
            keywords["steps_in_epoch"] = batch_count
            keywords["num_update_steps_per_epoch"] = math.ceil(batch_count / accumulation_count)
        return super()._run_epoch(**keywords)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Write the stream's state first, so that no complete checkpoint lacks it."""
        if isinstance(self.train_dataset, StreamingDataset) and self.args.should_save:
            directory = Path(self._get_output_dir(trial=trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            directory.mkdir(parents=True, exist_ok=True)
            (directory / STATE_FILE).write_text(json.dumps(self.train_dataset.state_dict()), encoding="utf-8")
        super()._save_checkpoint(model, trial)

    # Loaders.

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Return the loader of a resumed epoch. A stream is already at its position, so it skips nothing.

        Args:
            dataloader: The training loader.
            num_batches: The batches of this epoch that were trained on before.

        Returns:
            The loader of the remaining batches.
        """
        if isinstance(dataloader, StreamingDataLoader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _get_dataloader(self, dataset: Any, *arguments: Any, **keywords: Any) -> Any:
        """Return a loader that Accelerate has not prepared, because it would split the batches again."""
        if not isinstance(dataset, StreamingDataset):
            return super()._get_dataloader(dataset, *arguments, **keywords)
        args, is_training = self.args, keywords.get("is_training", False)
        if not is_training and dataset is self.train_dataset and self.is_in_train:
            raise InvalidArgument("evaluation would move the position of train_dataset: pass another StreamingDataset")
        self._set_signature_columns_if_needed()
        # TRL lists only the inputs of its collator, without the attention_mask and position_ids of a finished batch.
        model = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        accepted = {*self._signature_columns, *inspect.signature(type(model).forward).parameters}
        columns = accepted if args.remove_unused_columns else None
        return StreamingDataLoader(
            dataset,
            collate_fn=BatchCollator(columns, self.data_collator, self._has_own_collator),
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers and is_training,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
            worker_init_fn=partial(seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index),
            # Drawing the workers' seed from the global generator would change dropout after a resume.
            generator=torch.Generator().manual_seed(args.seed + self.state.global_step),
        )

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **keywords: Any) -> Any:
        """Keep TRL from tokenizing, truncating or packing a stream."""
        if isinstance(dataset, StreamingDataset) or dataset is self._placeholder:
            return dataset
        return super()._prepare_dataset(dataset, *arguments, **keywords)

    def num_examples(self, dataloader: Any) -> int:
        """Count the rows in an epoch of a loader, over all ranks.

        Args:
            dataloader: A loader of this trainer.

        Returns:
            The row count.
        """
        if not isinstance(dataloader, StreamingDataLoader):
            return int(super().num_examples(dataloader))
        schedule = dataloader.dataset.stream.engine.make_schedule()
        return schedule.get_start_position(schedule.micro_batch_count)

    # Evaluation.

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Evaluate on each row of epoch 0 once. The loss is the mean over all labelled tokens, or else over all rows.

        Args:
            dataloader: The loader to evaluate.
            description: The name of the loop in the log.
            prediction_loss_only: Compute only the loss.
            ignore_keys: The model's outputs to leave out.
            metric_key_prefix: The prefix of each metric's name.

        Returns:
            Trainer's `EvalLoopOutput`.

        Raises:
            InvalidArgument: The dataset is endless, or `batch_eval_metrics` is set.
        """
        args = self.args
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, StreamingDataLoader):
            return super().evaluation_loop(*arguments)
        dataset = dataloader.dataset
        if dataset.stream.engine.is_endless:
            raise InvalidArgument("evaluation on an endless mixture would never end: pass Mix(rows=...) instead")
        if args.batch_eval_metrics:
            raise InvalidArgument("StreamingTrainer does not support batch_eval_metrics=True: omit it")
        self._check_world_size(dataset)
        dataset.stream.engine.cursor.seek(StreamPosition(0), epoch_was_set=True)
        saved = self.gather_function, args.average_tokens_across_devices, args.per_device_eval_batch_size
        try:
            args.average_tokens_across_devices = False  # so that each loss is the mean of its own batch
            args.per_device_eval_batch_size = math.ceil(get_batch_size(dataset) / max(args.n_gpu, 1))
            evaluation = EvaluationPass(self.accelerator, dataset, args.eval_batch_size, self._loss_shifts_labels)
            self._evaluation, self.gather_function = evaluation, evaluation.gather_outputs
            output = super().evaluation_loop(*arguments)
        finally:
            self._evaluation = None
            self.gather_function, args.average_tokens_across_devices, args.per_device_eval_batch_size = saved
        row_count, loss = evaluation.reduce_totals()
        if loss is not None:
            output.metrics[f"{metric_key_prefix}_loss"] = loss
        return output._replace(num_samples=row_count)

    def prediction_step(self, model: Any, inputs: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
        """Evaluate one batch, as `Trainer.prediction_step` does, and count it.

        Args:
            model: The model.
            inputs: The batch.
            *arguments: The other positional arguments of `Trainer.prediction_step`.
            **keywords: Its other keyword arguments.

        Returns:
            The loss, the logits and the labels.
        """
        outputs = super().prediction_step(model, dict(inputs), *arguments, **keywords)  # it may remove the labels
        if self._evaluation:
            self._evaluation.add_step(inputs, outputs[0])
        return outputs


class StreamingTrainer(StreamingTrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` for `StreamingDataset`s. See `StreamingTrainerMixin`."""
