"""The rows of each epoch of one source, across the changes that it went through."""

from collections.abc import Sequence
from typing import NamedTuple

from mldpfs.stream.config.records import SourceChange, SourcePlan
from mldpfs.stream.inputs import StreamInputs
from mldpfs.stream.loading.row_source import StreamSource
from mldpfs.stream.order.epoch_lengths import EpochLengths
from mldpfs.stream.order.shuffle import EpochOrder, ShuffleParameters
from mldpfs.stream.packing.source import PackedSource
from mldpfs.stream.plan.growth import rebase_view, select_added_rows
from mldpfs.stream.plan.repacking import UnreadTokens, repack_unread_tokens
from mldpfs.table.query.view import View


class Section(NamedTuple):
    """Consecutive positions of a source's epoch that have one order. An epoch without changes has one section."""

    start: int
    source: StreamSource
    repacked_at: int = 1 << 62  # the position from which sections with another pack length replaced this one

    @property
    def stop(self) -> int:
        return min(self.start + self.source.row_count, self.repacked_at)


class SourceTimeline:
    """The epochs of the source `input_index` of `inputs`. An epoch's order has the number `first_epoch + epoch`."""

    def __init__(
        self,
        inputs: StreamInputs,
        input_index: int,
        plan: SourcePlan,
        shuffle: ShuffleParameters | None,
        first_epoch: int = 0,
    ) -> None:
        self._inputs, self._input_index, self._plan = inputs, input_index, plan
        self._shuffle, self._first_epoch = shuffle, first_epoch
        self._source = inputs.sources[input_index]
        self.lengths = EpochLengths(plan.epoch_lengths, self._source.row_count)

    def make_order(self, source: StreamSource, epoch: int) -> EpochOrder:
        """Return the order of `source`, which is that of a section of `epoch`."""
        return source.make_order(self._shuffle, self._first_epoch + epoch)

    def list_sections(self, epoch: int, include_repacked: bool = False) -> list[Section]:
        """Return the non-empty sections of `epoch`. Those with an earlier pack length need `include_repacked`."""
        changes = [change for change in self._plan.changes if change.epoch >= epoch]
        if not changes:
            return [Section(0, self._source)]
        inputs = self._inputs
        pack_lengths = [*(change.previous.pack_length for change in changes), inputs.pack_length]
        view = self._open_view(changes[0])
        sections = [Section(0, inputs.make_source(view, pack_lengths[0]))]
        sections = [section for section in sections if section.source.row_count]
        repacked: list[Section] = []
        for change, following, pack_length in zip(changes, [*changes[1:], None], pack_lengths[1:]):
            is_repacked = pack_length != change.previous.pack_length
            if change.epoch > epoch:
                sections = [] if is_repacked and not include_repacked else sections
            elif is_repacked:
                repacked += [section._replace(repacked_at=change.start) for section in sections]
                sections = self._repack_sections(sections, change, pack_length)
            else:
                earlier, view = view, self._open_view(following)
                sections.append(
                    Section(change.start, inputs.make_source(select_added_rows(earlier, view), pack_length))
                )
            sections = [section for section in sections if section.source.row_count]
        return repacked + sections if include_repacked else sections

    def _open_view(self, change: SourceChange | None) -> View:
        """Return the current values of the rows that the source had before `change`, or that it has now."""
        if change is None:
            return self._source.view
        return rebase_view(self._inputs.open_earlier_view(self._input_index, change.previous), self._source.view)

    def _repack_sections(self, sections: Sequence[Section], change: SourceChange, length: int | None) -> list[Section]:
        """Return sections of the tokens that were unread at `change`, in sequences of `length`."""
        repacked, start = [], change.start
        for section in sections:
            assert isinstance(section.source, PackedSource)
            order = self.make_order(section.source, change.epoch)
            unread = UnreadTokens(section.source, order, section.start, change.unread_positions)
            order_key = self._shuffle and tuple(self._shuffle), self._first_epoch + change.epoch
            source = repack_unread_tokens(self._inputs, unread, order_key, length)
            repacked.append(Section(start, source))
            start += source.row_count
        return repacked
