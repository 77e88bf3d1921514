"""Grain, over documents that are already in memory."""

import grain
from absl import flags

from benchmarks.suites.packing.documents import BATCH_SIZE, SEQUENCE_LENGTH, consume_batches, map_documents


class _MappedSource:
    """Maps the documents in each process, so that a worker does not receive a pickled copy."""

    def __init__(self, directory):
        self._directory, self._documents = directory, map_documents(directory)

    def __reduce__(self):
        return _MappedSource, (self._directory,)

    def __len__(self):
        return len(self._documents)

    def __getitem__(self, index):
        return self._documents[index]


def measure_packing(directory, strategy, seconds, threads, workers, bins=32):
    flags.FLAGS.mark_as_parsed()
    read_options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=500 if threads else 0)
    dataset = grain.MapDataset.source(_MappedSource(directory)).shuffle(0).repeat().to_iter_dataset(read_options)
    lengths = {"input_ids": SEQUENCE_LENGTH}
    if strategy == "best_fit":
        dataset = grain.experimental.BestFitPackIterDataset(dataset, length_struct=lengths, num_packing_bins=bins)
    else:
        dataset = grain.experimental.ConcatThenSplitIterDataset(dataset, length_struct=lengths)
    dataset = dataset.batch(BATCH_SIZE)
    if workers:
        dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=4))
    return consume_batches((batch["input_ids"] for batch in dataset), seconds)
