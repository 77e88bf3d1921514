"""The class numbers that `encode` yields: a version's own, a mixture's, a given list's or a saved state's."""

import copy
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import from_indices, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.errors import BadData, InvalidArgument, format_values
from mldpfs.spec.refs import Ref
from mldpfs.stream.checkpoint import Renumbering
from mldpfs.stream.config.options import Encode
from mldpfs.table.classes.lookup import MAX_CLASSES, arrange_classes, list_classes, list_distinct_values
from mldpfs.table.classes.numbering import get_class_limit
from mldpfs.table.query.view import View
from mldpfs.versions.access.resolved_version import ResolvedVersion

log = logging.getLogger("mldpfs")


def parse_encode(encode: Encode) -> dict[str, Sequence[Any] | None]:
    """Return the columns to encode, each with the classes that the user listed, if any."""
    if isinstance(encode, Mapping):
        return dict(encode)
    return dict.fromkeys([encode] if isinstance(encode, str) else encode or ())


def is_one_dataset(versions: Sequence[ResolvedVersion]) -> bool:
    """Return whether all are versions, parts or packages of one dataset."""

    def get_dataset(version: ResolvedVersion) -> tuple[str | None, str]:
        recipe = version.table.manifest.meta.get("recipe")
        return version.ref.store, Ref.parse(recipe["dataset"]).name if recipe else version.ref.name

    return len(set(map(get_dataset, versions))) == 1


class ClassEncoding:
    """The classes of one column by number, over all sources of a stream. A number may be null: it is not yielded."""

    def __init__(
        self, views: Sequence[View], column: str, listed: Sequence[Any] | None, same_dataset: bool = True
    ) -> None:
        self._column = column
        self._is_listed = listed is not None
        source_classes = [list_classes(view.table, column) for view in views]
        self._source_classes = [numbering.cast(source_classes[0].type) for numbering in source_classes]
        self._is_format_1 = False
        if listed is not None:
            self.classes = self._convert_listed(listed, views)
            return
        for view, view_classes in zip(views, source_classes, strict=True):
            if len(view_classes) > get_class_limit(view.table, column):
                log.warning(
                    "the column %r holds identifiers or text, whose class numbers can differ between versions and "
                    "packages: fix them with encode={%r: [...]}",
                    *[column] * 2,
                )
                break
        merged = _merge_by_number(self._source_classes) if same_dataset else None
        self.classes = pa.concat_arrays(self._source_classes).drop_null().unique().sort() if merged is None else merged

    def describe(self) -> Renumbering | None:
        """Return what a state needs to restore these numbers, or None if format 1 implies them."""
        import pyarrow.compute as pc

        if self._is_format_1 or (len(self._source_classes) == 1 and self.classes is self._source_classes[0]):
            return None
        renumbering, is_identity = [], True
        for source_classes in self._source_classes:
            stream_numbers = pc.index_in(source_classes, self.classes, skip_nulls=True)
            source_numbers = np.flatnonzero(to_numpy(stream_numbers.is_valid()))
            numbers = to_numpy(stream_numbers.drop_null()).astype(np.int64)
            is_identity &= (
                np.array_equal(source_numbers, numbers) and stream_numbers.null_count == source_classes.null_count
            )
            renumbering.append(_compress_to_ranges(source_numbers, numbers))
        return None if is_identity else renumbering

    def restore(self, renumbering: Renumbering | None, views: Sequence[View]) -> None:
        """Adopt the numbers of a saved state: the result of `describe` when it was saved."""
        import pyarrow.compute as pc

        saved = _merge_as_format_1(self._source_classes) if renumbering is None else self._expand(renumbering)
        if self._is_listed or renumbering is not None:
            present_values = pa.concat_arrays(
                [list_distinct_values(view, self._column).cast(saved.type) for view in views]
            )
            numbers = pc.index_in(present_values, saved)
            if numbers.null_count or (
                self._is_listed and not numbers.equals(pc.index_in(present_values, self.classes))
            ):
                raise InvalidArgument(
                    f"the state was saved with other class numbers for the column {self._column!r}: "
                    "resume it with the same encode="
                )
        self.classes, self._is_format_1 = saved, renumbering is None

    def describe_extension(self, earlier: "ClassEncoding") -> Renumbering | None:
        """Return what `describe` gives once the classes of `earlier` keep their numbers, and new ones follow them."""
        import pyarrow.compute as pc

        extended, saved = copy.copy(self), earlier.classes.cast(self.classes.type)
        if (merged := _merge_by_number([saved, self.classes])) is None:
            present = self.classes.drop_null()
            merged = pa.concat_arrays([saved, present.filter(pc.invert(pc.is_in(present, saved)))])
        extended.classes = merged
        return extended.describe()

    def _expand(self, renumbering: Renumbering) -> pa.Array:
        """Return the classes by number that `renumbering` describes."""
        class_counts = [sum(count for _, _, count in ranges) for ranges in renumbering]
        if len(renumbering) != len(self._source_classes) or max(class_counts) > MAX_CLASSES:
            raise InvalidArgument(f"the state's class numbers for the column {self._column!r} are malformed")
        values, numbers = [self._source_classes[0][:0]], [np.zeros(0, np.int64)]
        for source_classes, ranges in zip(self._source_classes, renumbering, strict=True):
            for source_start, start, count in ranges:
                values.append(source_classes[source_start : source_start + count])
                numbers.append(start + np.flatnonzero(to_numpy(values[-1].is_valid())))
        all_numbers = np.concatenate(numbers)
        return arrange_classes(pa.concat_arrays(values).drop_null(), all_numbers, int(all_numbers.max(initial=-1)) + 1)

    def _convert_listed(self, listed: Any, views: Sequence[View]) -> pa.Array:
        """Return the user's `listed` classes as an array. Raise unless they cover the values of `views`."""
        import pyarrow.compute as pc

        option, data_type = f"encode[{self._column!r}]", self._source_classes[0].type
        if isinstance(listed, str | bytes) or not isinstance(listed, Sequence | np.ndarray | pa.Array):
            raise InvalidArgument(f"{option} must be a list of classes in the order of their numbers, got {listed!r}")
        try:
            result = pa.array(listed, data_type)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise InvalidArgument(f"{option} must list values of the column's type, {data_type}: {error}") from error
        if len(result.drop_null().unique()) < len(result) - result.null_count:
            raise InvalidArgument(f"{option} lists a class more than once: {format_values(result.to_pylist())}")
        for view in views:
            values = list_distinct_values(view, self._column).cast(data_type)
            if len(unlisted := values.filter(pc.invert(pc.is_in(values, result)))):
                raise BadData(
                    f"the column {self._column!r} holds {format_values(unlisted[:99].to_pylist())}, "
                    f"which {option} does not list: add them, or exclude their rows with `where=`"
                )
        return result


def _merge_by_number(numberings: Sequence[pa.Array]) -> pa.Array | None:
    """Return the one numbering of which each is a part, or None if they disagree."""
    if len(numberings) == 1:
        return numberings[0]
    values = pa.concat_arrays(numberings).drop_null()
    numbers = np.concatenate([np.flatnonzero(to_numpy(numbering.is_valid())) for numbering in numberings])
    merged = arrange_classes(values, numbers, max(map(len, numberings)))
    is_consistent = merged.take(from_indices(numbers)).equals(values) and len(values.unique()) == len(
        np.unique(numbers)
    )
    return merged if is_consistent else None


def _merge_as_format_1(numberings: Sequence[pa.Array]) -> pa.Array:
    """Return each source's new classes after those of the sources before it. An erased class keeps its number."""
    import pyarrow.compute as pc

    if (merged := _merge_by_number(numberings)) is not None:
        return merged
    result = numberings[0]
    for numbering in numberings[1:]:
        result = pa.concat_arrays([result, numbering.filter(pc.invert(pc.is_in(numbering, result, skip_nulls=True)))])
    return result


def _compress_to_ranges(source_numbers: Indices, numbers: Indices) -> list[list[int]]:
    """Return the mapping from `source_numbers` to `numbers` as ranges of consecutive numbers."""
    starts = np.flatnonzero((np.diff(source_numbers, prepend=-2) != 1) | (np.diff(numbers, prepend=-2) != 1))
    counts = np.diff(starts, append=len(numbers))
    ranges: list[list[int]] = np.column_stack([source_numbers[starts], numbers[starts], counts]).tolist()
    return ranges
