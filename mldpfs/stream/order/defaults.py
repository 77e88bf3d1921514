"""The default parameters of a shuffle, which depend on whether the rows are clustered."""

from collections.abc import Sequence

from mldpfs.runtime.pools import map_all
from mldpfs.stream.order.shuffle import (
    ShuffleParameters,
    choose_clustered_shuffle,
    choose_lane_count,
    choose_window_size,
)
from mldpfs.table.inspect.clustering import find_clustered_column
from mldpfs.table.query.view import View

_MIN_SOURCE_FRACTION = 0.05  # a source with less weight has too few rows in a batch for their order to matter


def find_source_clustering(views: Sequence[View], weights: Sequence[float] | None) -> str | None:
    """Return a column by which one of the main sources of a stream is clustered, or None."""
    weights = weights or [1.0] * len(views)
    min_weight = _MIN_SOURCE_FRACTION * sum(weights)
    main_views = [view for view, weight in zip(views, weights) if weight >= min_weight]
    return next(filter(None, map_all("blocks", find_clustered_column, main_views)), None)


def choose_shuffle(
    seed: int, block_count: int, global_batch_size: int, lanes: int | None, window: int | None, is_clustered: bool
) -> ShuffleParameters:
    """Return the parameters of a new stream's shuffle. `lanes` and `window` are the user's, if any."""
    if is_clustered and not (lanes or window):
        return choose_clustered_shuffle(seed, block_count, global_batch_size)
    lane_count = int(lanes or choose_lane_count(block_count, global_batch_size))
    return ShuffleParameters(seed, lane_count, int(window or choose_window_size(block_count, lane_count)))
