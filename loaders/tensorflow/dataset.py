"""A stream as a `tf.data.Dataset`."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import pyarrow as pa
import tensorflow as tf
from typing_extensions import Unpack

from mldpfs.arrow.json_type import JSON, contains_json
from mldpfs.arrow.types import is_ragged
from mldpfs.errors import InvalidArgument, format_values
from mldpfs.spec.refs import RefLike
from mldpfs.stream.checkpoint import State
from mldpfs.stream.config.options import Mix, StreamKeywords, check_keywords
from mldpfs.stream.config.validation import check_integer
from mldpfs.stream.cursor import StreamPosition
from mldpfs.stream.engine import StreamEngine
from mldpfs.stream.packing.batch_layout import has_transformers_layout
from mldpfs.stream.packing.padding import ATTENTION_MASK
from mldpfs.stream.skipping.row_log import SkippedRowLog
from mldpfs.stream.stream import Stream
from mldpfs.stream.tracking import StopCheck, track_position

from ..call_stack import find_callers, is_keras_running
from .generator import Batches, make_dataset_from_epochs
from .state import StepCounter, count_completed_steps
from .structure import BatchLayout, derive_schema_layout, get_column_layouts, get_padded_layouts, infer_batch_layout


def make_dataset(
    ref: RefLike | Mix,
    batch_size: int | None = 64,
    shuffle: bool = False,
    seed: int = 0,
    drop_last: bool = False,
    *,
    label: str | Sequence[str] | None = None,
    input_context: Any = None,
    epoch: int = 0,
    step: int = 0,
    epochs: int | None = 1,
    state: State | None = None,
    allow_changes: bool = False,
    skip_steps: int = 0,
    **options: Unpack[StreamKeywords],
) -> Any:
    """Make a `tf.data.Dataset` of the batches of an `mldpfs.Stream`. Each iteration continues with the next epoch.

    Args:
        ref: The dataset, package or `Mix` to read.
        batch_size: The rows in each rank's batch. None yields single rows.
        shuffle: Read each epoch in a new order, instead of the stored order.
        seed: The seed of the shuffle, the mixture and the transforms.
        drop_last: Omit the last global batch of an epoch if it is incomplete.
        label: A column, or a list of columns: yield `(features, label)` instead of one dict.
        input_context: The `tf.distribute.InputContext` that gives the rank.
        epoch: The epoch in which the first iteration starts.
        step: The number of batches to skip from the start of `epoch`. It may exceed one epoch.
        epochs: The number of epochs in one iteration. None is endless.
        state: A result of `dataset.get_state(step)` or of a stream's `state_dict()`: start at its position.
        allow_changes: Resume `state` although the mixture or the version differs, as `Stream.load_state_dict` does.
        skip_steps: The number of optimizer steps to omit at the start. They do not count as the trainer's steps.
        **options: See `StreamKeywords`.

    Returns:
        The dataset. Its attribute `stream` gives `stats()` and `ref`. Its method `get_state(step)` returns the state
        after the trainer's `step` optimizer steps, counted from the start of the run.

    Raises:
        InvalidArgument: An option is invalid, no row is selected, or a column has no TensorFlow type.
        TypeError: A keyword is unknown.
    """
    check_keywords(make_dataset, options, StreamKeywords.__optional_keys__)
    check_integer("step", step, minimum=0, optional=False)
    check_integer("epochs", epochs)
    check_integer("skip_steps", skip_steps, minimum=0, optional=False)
    if state is not None and (epoch or step):
        raise InvalidArgument(f"state holds the position: omit epoch={epoch} and step={step}, or omit state")
    if state is None and allow_changes:
        raise InvalidArgument("allow_changes=True applies to a saved state: pass state= with it")
    if input_context is not None:
        options.setdefault("rank", input_context.input_pipeline_id)
        options.setdefault("world_size", input_context.num_input_pipelines)
        if options.get("global_batch_size") is None:
            # A pipeline that feeds several replicas gives each step that many batches.
            check_integer("batch_size", batch_size)
            options["global_batch_size"] = (batch_size or 1) * input_context.num_replicas_in_sync
    stream = Stream(ref, batch_size, shuffle, seed, drop_last, **options)
    engine = stream.engine
    if state is not None:
        stream.load_state_dict(state, allow_changes=allow_changes)
    engine.plan_next_epoch()  # warns if the ranks may differ in their versions
    engine.set_rank(engine.resolve_rank())  # the length is fixed from here on
    schedule = engine.make_schedule()
    if state is None:
        skipped_epochs, batch_index = divmod(int(step), max(schedule.micro_batch_count, 1))
        stream.set_epoch(epoch + skipped_epochs)
        engine.cursor.seek(StreamPosition(engine.cursor.next_start.epoch, schedule.get_start_position(batch_index)))
    completed_step_count = count_completed_steps(engine, state)
    stream.skip_steps(skip_steps)
    first_epoch = engine.plan_next_epoch()
    engine.cursor.seek(first_epoch.get_position_after(0))
    # Negative if a change at the resume made this epoch longer than the later ones.
    first_batch_index = schedule.micro_batch_count - len(first_epoch.micro_batches)
    dataset = _DatasetBuilder(engine, label, epochs, first_batch_index).build()
    engine.skipped_rows = SkippedRowLog()  # inferring the layout has read the first batch
    dataset.stream = stream
    dataset.get_step_rows, dataset.find_row_steps = stream.get_step_rows, stream.find_row_steps
    dataset.get_state = StepCounter(engine, engine.cursor.next_start, completed_step_count).get_state
    return dataset


class _DatasetBuilder:
    """Builds the graph of a stream whose cursor stands `first_step` batches into an epoch."""

    def __init__(
        self, engine: StreamEngine, label: str | Sequence[str] | None, epoch_count: int | None, first_step: int
    ) -> None:
        self._engine, self._label = engine, label
        self._epoch_count, self._first_step = epoch_count, first_step
        self._first_position = engine.cursor.next_start
        self._epoch_length = engine.make_schedule().micro_batch_count
        self._is_endless = self._epoch_length > 0 and (epoch_count is None or engine.is_endless)
        self._layout = _infer_layout(engine)
        _split_label(self._layout.get_outline(), label)  # raises here, rather than inside a trace
        if not self._layout.get_specs():
            raise InvalidArgument("the batches hold no values, and TensorFlow needs one: choose other columns")

    def build(self) -> Any:
        """Return the dataset."""
        dataset = self._build_graph(self._first_step)
        if self._first_step and not self._is_endless:
            return _ResumedDataset(dataset, self._build_graph(0), lambda: self._count_skipped_steps() != 0)
        return dataset

    def _count_skipped_steps(self) -> int:
        """Return the number of batches that the next iteration skips."""
        return self._first_step if self._engine.cursor.next_start == self._first_position else 0

    def _build_graph(self, skipped_steps: int) -> Any:
        """Return a dataset with the cardinality of an iteration that skips `skipped_steps` batches."""

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def rebuild_batch(*tensors: Any) -> Any:
            return _split_label(self._layout.rebuild(iter(tensors)), self._label)

        # The next iteration of an endless mixture continues after the last batch that was read.
        iter_epochs, can_prefetch = partial(self._iter_epochs, skipped_steps), not self._engine.is_endless
        dataset = make_dataset_from_epochs(iter_epochs, self._layout.get_specs(), can_prefetch)
        dataset = dataset.map(rebuild_batch, synchronous=True)  # a parallel map would prefetch
        length = (self._epoch_count or 1) * self._epoch_length - skipped_steps
        cardinality = tf.data.INFINITE_CARDINALITY if self._is_endless else length
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(cardinality))
        return dataset.with_options(_make_dataset_options(self._engine))

    def _iter_epochs(self, skipped_steps: int) -> Iterator[Batches]:
        """Yield the flattened batches of each epoch of one iteration."""
        if not self._is_endless and skipped_steps != self._count_skipped_steps():
            raise InvalidArgument(
                f"a dataset derived from one that resumes at step {self._first_step} has a length that suits one "
                "iteration only: make another for the later epochs, or pass epochs=None and give Keras steps_per_epoch"
            )
        if not self._epoch_length:
            return
        engine = self._engine
        keep_nested = not engine.options.transforms and engine.options.batch_size is not None
        # Keras stops after `steps_per_epoch` or `validation_steps`, alike on every worker.
        stop_check: StopCheck = "none" if is_keras_running() else "epoch"
        for _ in range(self._epoch_count) if self._epoch_count else count():
            epoch = engine.plan_next_epoch()
            batches = engine.iter_batches(epoch, epoch.micro_batches, keep_nested=keep_nested)
            yield map(self._layout.flatten, track_position(engine, epoch, batches, stop_check))


class _ResumedDataset(tf.data.Dataset):  # type: ignore[misc]
    """A dataset whose first iteration is shorter than the later ones. A graph has one length, so it holds two."""

    def __init__(self, partial_epoch: Any, whole_epoch: Any, is_first_iteration: Callable[[], bool]) -> None:
        self._partial_epoch, self._whole_epoch = partial_epoch, whole_epoch
        self._is_first_iteration = is_first_iteration
        super().__init__(partial_epoch._variant_tensor)

    def _inputs(self) -> list[Any]:
        return [self._partial_epoch]

    @property
    def element_spec(self) -> Any:
        return self._partial_epoch.element_spec

    def __iter__(self) -> Any:
        return iter(self._partial_epoch if self._is_first_iteration() else self._whole_epoch)

    def cardinality(self) -> Any:
        # Keras asks once, and truncates every later epoch to that length. It accepts an epoch that ends sooner.
        is_keras = next(find_callers("TFDatasetAdapter"), None) is not None
        return (self._partial_epoch if self._is_first_iteration() and not is_keras else self._whole_epoch).cardinality()


def _infer_layout(engine: StreamEngine) -> BatchLayout:
    """Return the layout of a batch: from the schema, or by running the transforms on the first batch."""
    batched = engine.options.batch_size is not None
    schema, fill_values = engine.inputs.columns.schema, engine.inputs.columns.fill_values
    python_columns = engine.inputs.columns.python_columns  # TensorFlow gets their JSON text
    schema = pa.schema(field.with_type(JSON) if field.name in python_columns else field for field in schema)
    if not (engine.options.transforms or engine.options.pad or has_transformers_layout(engine.options)):
        return derive_schema_layout(schema, batched, fill_values)
    epoch = replace(engine.plan_next_epoch(), source_counts=None)
    nested_columns = [field.name for field in schema if is_ragged(field.type) or contains_json(field.type)]
    snapshots: list[dict[str, bytes]] = []

    def take_snapshot(batch: Any) -> Any:
        """Record the nested columns. A stream calls this before the user's transforms, and after them."""
        columns = batch if isinstance(batch, dict) else {}
        snapshots.append({name: pickle.dumps(columns[name]) for name in nested_columns if name in columns})
        return batch

    for batch in engine.iter_batches(epoch, epoch.micro_batches[:1], take_snapshot):
        # One batch does not reveal the types inside empty or null lists, so unchanged columns take the schema's.
        unchanged = [schema.field(name) for name, value in snapshots[-1].items() if value == snapshots[0].get(name)]
        known = get_column_layouts(unchanged, batched, fill_values)
        if engine.options.pad:
            known |= get_padded_layouts(batch, [*engine.options.pad, ATTENTION_MASK])
        return infer_batch_layout(batch, batched, known=known)
    raise InvalidArgument("there is no full batch from which to infer the transform's types: lower batch_size")


def _split_label(batch: Any, label: str | Sequence[str] | None) -> Any:
    """Return `(features, label)`, or `batch` itself if `label` is None."""
    if label is None:
        return batch
    names = [label] if isinstance(label, str) else list(label)
    if not isinstance(batch, dict) or not set(names) < set(batch):
        raise InvalidArgument(
            f"label={label!r} must name some, but not all, of a batch's columns: {format_values(batch, 20)}"
        )
    features = {name: value for name, value in batch.items() if name not in names}
    return features, batch[label] if isinstance(label, str) else {name: batch[name] for name in names}


def _make_dataset_options(engine: StreamEngine) -> Any:
    options, policy = tf.data.Options(), tf.data.experimental.AutoShardPolicy
    options.experimental_distribute.auto_shard_policy = (
        policy.OFF if engine.resolve_rank().world_size > 1 else policy.DATA
    )
    # A prefetch at the end would make a peek at the first batch count as an epoch.
    options.experimental_optimization.inject_prefetch = False
    return options
