"""The provenance methods of `Stream`, `StreamingDataset` and `StreamingDataLoader`."""

from typing import Any

import pyarrow as pa

from mldpfs.stream.engine import StreamEngine
from mldpfs.stream.provenance.tracing import find_key_steps, trace_step


class ProvenanceMixin:
    """Maps between the optimizer steps and the rows of an object that has an `engine`."""

    engine: StreamEngine

    def get_step_rows(self, step: int, epoch: int = 0) -> pa.Table:
        """List the rows of one optimizer step, over all ranks, without replaying the epoch.

        Args:
            step: The optimizer step within the epoch, from 0.
            epoch: The epoch's number, from 0.

        Returns:
            A table of `ref`, `row_index` and `key`. With `Pack` it has a row for each fragment of a document, and its
            range `token_start` to `token_stop` in that document.

        Raises:
            InvalidArgument: The epoch has no such step.
        """
        return trace_step(self.engine, step, epoch)

    def find_row_steps(self, key: Any, epoch: int = 0) -> list[int]:
        """Find the optimizer steps that hold a row, without replaying the epoch.

        Args:
            key: The row's key, in any source. In a dataset without a key, its row index.
            epoch: The epoch's number, from 0.

        Returns:
            The steps within the epoch, sorted. In an endless mixture, those that the stream has taken and the next.

        Raises:
            KeyNotFound: No source has this key.
        """
        return find_key_steps(self.engine, key, epoch)
