"""A stream's current position, and the position at which its next iteration starts."""

from typing import NamedTuple


class StreamPosition(NamedTuple):
    """A point between two micro-batches, the same on every rank."""

    epoch: int = 0
    position: int = 0  # the rows of this epoch that all ranks have yielded
    origin: int = 0  # the position from which steps are counted: 0, or where the global batch size changed


class UnfinishedEpoch(NamedTuple):
    """An iteration that stopped before the end of its epoch."""

    epoch: int
    batch_count: int | None  # yielded before the stop; None where a framework prefetches an unknown number


class Cursor:
    """Tracks the position of a stream across iterations."""

    def __init__(self, is_endless: bool = False) -> None:
        self.is_endless = is_endless  # then an iteration continues where the last one stopped
        self.current = StreamPosition()  # after the last batch yielded
        self.next_start = StreamPosition()
        self.epoch_was_set = False
        self.unfinished: UnfinishedEpoch | None = None  # the last iteration, if it stopped early
        self.seek_count = 0  # lets an iteration detect that the cursor was moved after it began
        self.skipped_to: StreamPosition | None = None  # by the last skip_steps, which a running iteration follows

    def seek(self, position: StreamPosition, epoch_was_set: bool = False) -> None:
        """Make the next iteration start at `position`."""
        self.current = self.next_start = position
        self.epoch_was_set = epoch_was_set
        self.unfinished = None
        self.seek_count += 1

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration read `epoch`, keeping a start position within it or in an endless one."""
        keeps_position = self.next_start.epoch == epoch or (self.is_endless and self.next_start.position > 0)
        self.seek(self.next_start if keeps_position else StreamPosition(epoch), epoch_was_set=True)

    def record_endless_progress(self, position: StreamPosition, seek_count: int) -> None:
        """Make the next iteration of an endless mixture start at `position`, unless `seek_count` is out of date."""
        if seek_count == self.seek_count and position > self.next_start:
            self.next_start = position

    def record_iteration(self, epoch: int, seek_count: int, unfinished: UnfinishedEpoch | None = None) -> None:
        """Make the next iteration read the epoch after `epoch`, unless `seek_count` is out of date."""
        if seek_count != self.seek_count or self.is_endless:
            return
        if epoch >= self.next_start.epoch:
            self.next_start, self.epoch_was_set = StreamPosition(epoch + 1), False
        if epoch + 1 == self.next_start.epoch:
            self.unfinished = unfinished
