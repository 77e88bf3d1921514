"""The lengths of consecutive epochs, which differ after a stream has resumed with changes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mldpfs.arrow.hashing import Indices


class EpochLengths(NamedTuple):
    """Maps between positions within an epoch and positions in the concatenation of all epochs."""

    earlier: Sequence[tuple[int, int]]  # ascending pairs (stop, length): the epochs up to `stop` have that length
    final: int  # the length of all later epochs

    def get_length(self, epoch: int) -> int:
        """Return the number of positions in `epoch`."""
        return next((length for stop, length in self.earlier if epoch < stop), self.final)

    def get_start(self, epoch: int) -> int:
        """Return the total length of the epochs before `epoch`."""
        return sum((stop - start) * length for start, stop, length in self._iter_ranges(epoch))

    def split_positions(self, positions: Indices) -> tuple[Indices, Indices]:
        """Return the epoch of each of the concatenated `positions`, and its position within that epoch."""
        if not self.earlier:
            return np.divmod(positions, self.final)
        first_epochs = np.array([0, *(stop for stop, _ in self.earlier)])
        lengths = np.array([*(length for _, length in self.earlier), self.final])
        starts = np.append(0, np.cumsum(np.diff(first_epochs) * lengths[:-1]))
        indices = starts.searchsorted(positions, "right") - 1
        epochs, epoch_positions = np.divmod(positions - starts[indices], lengths[indices])
        return first_epochs[indices] + epochs, epoch_positions

    def find_epoch(self, position: int) -> int:
        """Return the epoch of one concatenated position."""
        return int(self.split_positions(np.array([position]))[0][0])

    def resize(self, epoch: int, length: int) -> list[tuple[int, int]]:
        """Return the `earlier` that keeps the lengths before `epoch`, and gives `epoch` a new `length`."""
        return [*((stop, kept) for _, stop, kept in self._iter_ranges(epoch)), (epoch + 1, length)]

    def _iter_ranges(self, stop_epoch: int) -> Iterator[tuple[int, int, int]]:
        """Yield the start, stop and epoch length of each range of epochs before `stop_epoch`."""
        start = 0
        for stop, length in [*self.earlier, (stop_epoch, self.final)]:
            if start < (stop := min(stop, stop_epoch)):
                yield start, stop, length
                start = stop
