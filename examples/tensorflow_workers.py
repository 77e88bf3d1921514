"""MultiWorkerMirroredStrategy. Run it once for each worker that TF_CONFIG names, with a pinned reference.

python examples/tensorflow_workers.py ./store/digits@1.0.0
"""

import sys

import tensorflow as tf

from mldpfs.loaders.tensorflow import make_dataset

GLOBAL_BATCH = 64
strategy = tf.distribute.MultiWorkerMirroredStrategy()
dataset = strategy.distribute_datasets_from_function(
    lambda context: make_dataset(
        sys.argv[1], batch_size=context.get_per_replica_batch_size(GLOBAL_BATCH), shuffle=True, input_context=context
    )
)
with strategy.scope():
    weights = tf.Variable(tf.zeros([64, 10]), aggregation=tf.VariableAggregation.SUM)


def train_step(batch):
    with tf.GradientTape() as tape:
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["label"], batch["pixels"] @ weights)
        loss = tf.nn.compute_average_loss(losses, global_batch_size=GLOBAL_BATCH)
    weights.assign_sub(tape.gradient(loss, weights))
    return batch["id"]


step = tf.function(lambda batch: strategy.gather(strategy.run(train_step, (batch,)), axis=0))
for epoch in range(2):
    ids = [row for batch in dataset for row in step(batch).numpy()]
    print(f"epoch {epoch}: {len(ids)} rows, {len(set(ids))} different")
