"""The keyword arguments with which a causal language model of transformers keeps packed documents apart."""

from typing import Any

import numpy as np

INPUT_IDS, LABELS, POSITION_IDS = "input_ids", "labels", "position_ids"
IGNORE_INDEX = -100  # the label that the loss omits
BATCH_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "use_cache")


def add_attention_arguments(batch: dict[str, Any]) -> dict[str, Any]:
    """Return `batch` with `BATCH_ARGUMENTS`, which describe the whole batch and follow from its `position_ids`.

    FlashAttention reads the cumulative lengths of the flattened batch. The other attention implementations find the
    documents in `position_ids`, but only if there is neither an `attention_mask` nor a key-value cache.
    """
    positions = batch[POSITION_IDS]
    offsets = np.append(np.flatnonzero(positions == 0), positions.size).astype(np.int32)
    max_length = int(np.diff(offsets).max())
    return batch | dict(zip(BATCH_ARGUMENTS, (offsets, offsets.copy(), max_length, max_length, False), strict=True))
