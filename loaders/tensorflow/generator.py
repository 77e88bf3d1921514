"""A Python iterator as a `tf.data.Dataset`.

`from_generator` checks and copies each array in Python, so here it only opens and closes an epoch. A NumPy function
delivers the batches, several at once if they are ready quickly: a call from TensorFlow costs more than a batch.
"""

from collections.abc import Callable, Iterator
from itertools import chain, count
from time import perf_counter
from typing import Any

import numpy as np
import tensorflow as tf

Batches = Iterator[tuple[Any, ...]]

_MAX_CALL_BATCHES = 8  # more would gain little, and lengthen the start of each iteration
_MAX_CALL_ARRAYS = 128
_MAX_CALL_SECONDS = 0.002  # the trainer waits meanwhile

_skip_autograph = tf.autograph.experimental.do_not_convert


def make_dataset_from_epochs(
    iter_epochs: Callable[[], Iterator[Batches]], specs: list[Any], can_prefetch: bool = True
) -> Any:
    """Return a dataset of the batches of each epoch of `iter_epochs()`, as tuples of tensors that match `specs`.

    An epoch's second batch is not read until it is requested. Without `can_prefetch`, no batch is.
    """
    max_group_size = max(1, min(_MAX_CALL_BATCHES, _MAX_CALL_ARRAYS // len(specs))) if can_prefetch else 1
    placeholders = tuple(map(_make_placeholder, specs))
    open_epochs: dict[int, Iterator[list[tuple[Any, ...]]]] = {}
    handles = count()

    def open_next_epoch() -> Iterator[int]:
        handle = next(handles)
        try:
            for batches in iter_epochs():
                open_epochs[handle] = _group_batches(batches, max_group_size)
                yield handle
        finally:
            open_epochs.pop(handle, None)

    def read_group(handle: Any) -> list[Any]:
        group = next(open_epochs[int(handle)], [])
        return [np.int64(len(group)), *chain(*group), *placeholders * (max_group_size - len(group))]

    def call_read_group(handle: Any) -> tuple[Any, ...]:
        types = [tf.int64, *[spec.dtype for spec in specs] * max_group_size]
        size, *arrays = tf.numpy_function(read_group, [handle], types)
        for array, shape in zip([size, *arrays], [(), *[spec.shape for spec in specs] * max_group_size]):
            array.set_shape(shape)
        return size, *arrays

    def make_group_dataset(handle: Any) -> Any:
        calls = tf.data.Dataset.from_tensors(handle).repeat().map(_skip_autograph(call_read_group))
        return calls.take_while(_skip_autograph(lambda size, *arrays: size > 0))

    def unpack_group(size: Any, *arrays: Any) -> Any:
        batches = [arrays[offset : offset + len(specs)] for offset in range(0, len(arrays), len(specs))]
        return _concatenate_batches(batches).take(size)

    dataset = tf.data.Dataset.from_generator(open_next_epoch, output_signature=tf.TensorSpec([], tf.int64))
    return dataset.flat_map(_skip_autograph(make_group_dataset)).flat_map(_skip_autograph(unpack_group))


def _make_placeholder(spec: Any) -> Any:
    """Return an empty array that matches `spec`, to fill the outputs of a call that has too few batches."""
    shape = [size or 0 for size in spec.shape]
    return np.full(shape, b"", object) if spec.dtype == tf.string else np.zeros(shape, spec.dtype.as_numpy_dtype)


def _group_batches(batches: Batches, max_group_size: int) -> Iterator[list[tuple[Any, ...]]]:
    """Yield lists of as many `batches` as are ready within `_MAX_CALL_SECONDS`. The first list has one batch."""
    group, deadline = [], 0.0
    for batch in batches:
        group.append(batch)
        if len(group) == max_group_size or perf_counter() > deadline:
            yield group
            group, deadline = [], perf_counter() + _MAX_CALL_SECONDS
    if group:
        yield group


def _concatenate_batches(batches: list[tuple[Any, ...]]) -> Any:
    """Return a dataset of `batches`, without the copies that stacking them would make."""
    if half := len(batches) // 2:
        return _concatenate_batches(batches[:half]).concatenate(_concatenate_batches(batches[half:]))
    return tf.data.Dataset.from_tensors(batches[0])
