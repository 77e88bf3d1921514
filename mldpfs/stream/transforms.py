"""Applying transforms to raw batches."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mldpfs.arrow.hashing import derive_key, hash_indices
from mldpfs.arrow.to_numpy import slice_values, unnest_ragged
from mldpfs.images.row_origins import RowOrigins
from mldpfs.stream.config.options import StreamOptions, Transform
from mldpfs.stream.epoch import Epoch, RawBatch
from mldpfs.stream.loading.prefetcher import iter_in_background
from mldpfs.stream.packing.batch_layout import has_transformers_layout, make_padder
from mldpfs.stream.packing.transformers_layout import add_attention_arguments
from mldpfs.stream.skipping.rejected_rows import SkippingPipeline
from mldpfs.stream.skipping.row_log import SkippedRowLog

_PREFETCH_BATCHES = 2


def iter_transformed_batches(
    epoch: Epoch,
    micro_batches: range,
    options: StreamOptions,
    convert: Transform | None,
    use_views: bool,
    keep_nested: bool,
    skipped_rows: SkippedRowLog | None = None,
) -> Iterator[Any]:
    """Return this rank's batches of `micro_batches`, transformed.

    `convert` makes a framework's values, and runs before and after the user's transforms. With `keep_nested`, each
    ragged column stays one `Ragged` instead of a list of rows. `skipped_rows` records what `on_error` omits.

    Leading built-in transforms, such as Images, are pure and take whole batches, so they run in advance on a thread.
    Any other runs when its batch is requested, because it may use the program's global random state.
    """
    transforms, schema = options.transforms, epoch.inputs.columns.schema
    built_in = tuple(takewhile(is_built_in, transforms))
    view_columns = schema.names if use_views else [name for decoder in built_in for name in decoder.view_columns]  # type: ignore[attr-defined]
    key = derive_key("transform", epoch.seed, epoch.number)
    pad = make_padder(options, schema)
    unnests = not keep_nested and any(getattr(each, "storage_type", each).num_fields for each in schema.types)

    def read_batches(plan: Epoch, indices: range) -> Iterator[RawBatch]:
        raw_batches: Iterator[RawBatch] = plan.iter_raw_batches(indices, view_columns)
        if pad:
            raw_batches = (raw._replace(columns=pad(raw.columns)) for raw in raw_batches)
        return (raw._replace(columns=unnest_ragged(raw.columns)) for raw in raw_batches) if unnests else raw_batches

    steps = transforms[len(built_in) :]
    if convert:
        steps = (convert, *steps, convert) if steps else (convert,)
    if has_transformers_layout(options):
        steps = (add_attention_arguments, *steps)
    single = options.batch_size is None
    apply = _bind_transforms(steps, epoch, key, single)
    if skipped_rows is not None and transforms and options.on_error == "skip":
        decoders = [_bind_transforms([decoder], epoch, key, single=False) for decoder in built_in]
        pipeline = SkippingPipeline(epoch, read_batches, decoders, apply, is_packed=options.pack is not None)
        return pipeline.iter_batches(micro_batches, skipped_rows, options.max_error_rate)
    raw_batches = read_batches(epoch, micro_batches)
    if built_in:
        decode = _bind_transforms(built_in, epoch, key, single=False)
        raw_batches = iter_in_background(
            (raw._replace(columns=decode(raw.columns, raw)) for raw in raw_batches), _PREFETCH_BATCHES
        )
    if steps or single:
        return (apply(raw.columns, raw) for raw in raw_batches)
    return (raw.columns for raw in raw_batches)


def is_built_in(transform: Transform) -> bool:
    """Return whether `transform` is a pure decoder of whole NumPy batches, such as Images."""
    return hasattr(transform, "view_columns")


class TransformChain:
    """Applies transforms in order, and passes each the `seeds`, `rng` and `rows` that its signature names."""

    def __init__(self, transforms: Sequence[Transform]) -> None:
        self._steps = [(transform, _find_requested_arguments(transform)) for transform in transforms]
        self.needs_seeds = any({"seeds", "rng"} & names for _, names in self._steps)
        self.needs_rows = any("rows" in names for _, names in self._steps)
        self.needs_origins = any("origins" in names for _, names in self._steps)

    def apply(
        self,
        batch: Any,
        seeds: NDArray[Any] | None,
        row_indices: NDArray[Any] | None,
        single: bool,
        origins: RowOrigins | None = None,
    ) -> Any:
        """Return the transformed `batch`. With `single` it is one row, and the arrays have one element."""
        arguments: dict[str, Any] = {"origins": origins}
        for name, values in ("seeds", seeds), ("rows", row_indices):
            if values is not None:
                arguments[name] = values[0] if single else values
        for transform, names in self._steps:
            if "rng" in names and "rng" not in arguments and seeds is not None:
                arguments["rng"] = np.random.default_rng(seeds[0])
            batch = transform(batch, **{name: arguments[name] for name in names})
        return batch


def _bind_transforms(
    transforms: Sequence[Transform], epoch: Epoch, key: int, single: bool
) -> Callable[[Any, RawBatch], Any]:
    """Return a function that applies `transforms` to a batch, with seeds derived from `key` and its positions."""
    chain = TransformChain(transforms)
    origins = RowOrigins.from_views([source.view for source in epoch.inputs.sources]) if chain.needs_origins else None

    def apply(batch: Any, raw: RawBatch) -> Any:
        seeds = hash_indices(raw.chunk.positions[raw.chunk_slice], key) if chain.needs_seeds else None
        return chain.apply(
            slice_values(batch, 0) if single else batch,
            seeds,
            raw.get_row_indices() if chain.needs_rows else None,
            single,
            origins and _add_view_identities(origins, raw),
        )

    return apply


def _add_view_identities(origins: RowOrigins, raw: RawBatch) -> RowOrigins:
    """Return `origins` with the identity of the view from which each row of `raw` was read."""
    blocks, block_indices, _ = raw.chunk.locations
    identities = [blocks[index].view_identity for index in block_indices[raw.chunk_slice].tolist()]
    return origins._replace(view_identities=identities)


def _find_requested_arguments(transform: Transform) -> set[str]:
    """Return which of `rng`, `seeds` and `rows` the signature of `transform` names and leaves unbound."""
    if is_built_in(transform) and getattr(transform, "cache_decoded", False):
        return {"seeds", "rows", "origins"}
    with suppress(ValueError):  # some built-in functions have no signature
        # A torch module accepts any arguments, and passes them to `forward`.
        parameters = list(inspect.signature(getattr(transform, "forward", transform)).parameters)
        bound = transform.keywords if isinstance(transform, partial) else ()
        return {"rng", "seeds", "rows"}.intersection(parameters[1:]).difference(bound)
    return set()
