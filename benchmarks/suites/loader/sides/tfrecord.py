from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.suites.loader import consumer, shapes


def write_dataset(source, target, shards):
    # Records are the rows' bare bytes, which are quicker to parse than an Example.
    for shard_index, rows in enumerate(np.array_split(shapes.to_matrix(shapes.load_table(source)), shards)):
        with tf.io.TFRecordWriter(f"{target}/{shard_index:05d}.tfrecord") as writer:
            for row in rows:
                writer.write(row.tobytes())


def open_loader(job, readers=None, buffer_kb=256):
    paths = sorted(map(str, Path(job.location).glob("*.tfrecord")))
    files = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths))
    records = tf.data.TFRecordDataset(files, buffer_size=buffer_kb << 10, num_parallel_reads=readers)
    options = tf.data.Options()
    options.deterministic = False
    return (
        records.shuffle(10 * job.shape.batch_size)
        .batch(job.shape.batch_size)
        .map(lambda batch: {"data": tf.io.decode_raw(batch, job.shape.dtype)}, num_parallel_calls=tf.data.AUTOTUNE)
        .prefetch(tf.data.AUTOTUNE)
        .with_options(options)
    )


measure_loader = partial(consumer.measure_loader, open_loader)
