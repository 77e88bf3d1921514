"""A stream source whose rows are drawn by weight."""

from mldpfs.errors import InvalidArgument
from mldpfs.stream.config.options import StreamOptions
from mldpfs.stream.loading.blocks import BatchColumns
from mldpfs.stream.loading.row_source import RowSource
from mldpfs.stream.order.shuffle import EpochOrder, ShuffleParameters
from mldpfs.stream.sampling.order import SampledOrder
from mldpfs.stream.sampling.weights import ClassWeights, ColumnWeights, RowWeights
from mldpfs.table.query.view import View


class SampledSource(RowSource):
    """A source whose epoch has as many rows as its view, drawn with replacement by `weights`."""

    def __init__(self, view: View, columns: BatchColumns, weights: RowWeights) -> None:
        super().__init__(view, columns)
        self._weights = weights

    def make_order(self, shuffle: ShuffleParameters | None, epoch: int) -> EpochOrder:
        assert shuffle, "`check_sampling_options` requires it"
        if not self.row_count:
            return super().make_order(shuffle, epoch)
        return SampledOrder(self._weights, self.view.block_row_counts, shuffle, epoch)


def make_row_source(view: View, columns: BatchColumns, options: StreamOptions) -> RowSource:
    """Return the source of the rows of `view`, which samples them if `options` say so."""
    if options.balance_by:
        return SampledSource(view, columns, ClassWeights(view, options.balance_by))
    if options.weight_by:
        return SampledSource(view, columns, ColumnWeights(view, options.weight_by))
    return RowSource(view, columns)


def check_sampling_options(options: StreamOptions) -> None:
    """Raise InvalidArgument if `balance_by` or `weight_by` conflicts with another of `options`."""
    given = [f"`{name}={column!r}`" for name in ("balance_by", "weight_by") if (column := getattr(options, name))]
    if len(given) > 1:
        raise InvalidArgument(f"pass either {given[0]} or {given[1]}, not both")
    if given and not options.shuffle:
        raise InvalidArgument(f"{given[0]} draws rows at random: pass `shuffle=True` with it")
    if given and options.pack:
        raise InvalidArgument(
            f"{given[0]} cannot be combined with `pack=`: weight groups of documents with a Mix of filtered sources"
        )
