"""A stream's options and their validation.

A new option is declared twice: in `StreamKeywords` for callers, and in `StreamOptions` with its default.
"""

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Literal

from mldpfs.errors import InvalidArgument
from mldpfs.spec.byte_sizes import parse_size
from mldpfs.stream.config.mix import Mix as Mix
from mldpfs.stream.config.pack import Pack
from mldpfs.stream.config.validation import check_integer
from mldpfs.stream.order.shuffle import MAX_LANES
from mldpfs.versions.settings import Settings
from mldpfs.versions.settings_keywords import SettingsKeywords

Transform = Callable[..., Any]
Encode = str | Sequence[str] | Mapping[str, Sequence[Any] | None] | None  # columns, or each with its classes

MAX_BATCH_SIZE = 1 << 26


class RowKeywords(SettingsKeywords, total=False):
    """The options that select and convert rows, in streams and in `MapDataset`. Includes `SettingsKeywords`.

    Attributes:
        columns: The columns to read. The default is all of them.
        where: A SQL condition that selects rows.
        split: Select the rows with this value in the column `split`.
        encode: Columns to yield as int64 class numbers, or `{column: [classes]}` to fix the numbers.
        fill_null: `{column: value}`: the replacement for nulls.
        as_python: Columns to yield as lists of Python values, such as chat messages as lists of dicts.
        transform: A function, or a list of functions, applied to each batch.
    """

    columns: Sequence[str] | None
    where: str | None
    split: str | None
    encode: Encode
    fill_null: Mapping[str, Any] | None
    as_python: Sequence[str] | None
    transform: Transform | Sequence[Transform] | None


class StreamKeywords(RowKeywords, total=False):
    """The keyword options of `Stream`, `StreamingDataset` and `make_dataset`. Includes `RowKeywords`.

    Attributes:
        global_batch_size: The rows in an optimizer step: a multiple of the default, `batch_size * world_size`.
        rank: The data-parallel rank of this process. The default is detected from the job.
        world_size: The number of data-parallel ranks. The default is detected from the job.
        pack: Pack a column of token lists into sequences.
        views: Yield large binary cells as read-only `memoryview`s of the cache.
        lanes: The number of lanes of the shuffle. The default depends on the data.
        window: The number of blocks in a lane's shuffle window. The default depends on the data.
        prefetch_size: The limit on the blocks that one process loads in advance, in bytes or as in `"2GiB"`.
        on_error: `"skip"` omits a row that a decoder or transform rejects, instead of raising.
        max_error_rate: With `on_error="skip"`, the fraction of skipped rows above which the stream raises.
        balance_by: A column: sample its classes in equal fractions.
        weight_by: A column of sampling weights.
        bucket_by: A list column: rows of similar length share a batch.
        pad: `{column: value}`: yield these list columns as padded arrays, with `attention_mask`.
        source_column: The name of an added column that holds the name of each row's source.
    """

    global_batch_size: int | None
    rank: int | None
    world_size: int | None
    pack: Pack | None
    views: bool
    lanes: int | None
    window: int | None
    prefetch_size: int | str | None
    on_error: Literal["raise", "skip"]
    max_error_rate: float
    balance_by: str | None
    weight_by: str | None
    bucket_by: str | None
    pad: Mapping[str, Any] | None
    source_column: str | None


@dataclass(frozen=True, kw_only=True)
class RowOptions:
    """The validated values of `RowKeywords`, without the settings."""

    columns: Sequence[str] | None = None
    where: str | None = None
    split: str | None = None
    encode: Encode = None
    fill_null: Mapping[str, Any] | None = None
    as_python: Sequence[str] | None = None
    transform: Transform | Sequence[Transform] | None = None

    @property
    def transforms(self) -> tuple[Transform, ...]:
        transform: Any = self.transform
        if isinstance(transform, list | tuple):
            return tuple(transform)
        return () if transform is None else (transform,)

    def __post_init__(self) -> None:
        if not all(map(callable, self.transforms)):
            raise InvalidArgument(f"transform must be a function or a list of functions, got {self.transform!r}")
        if self.fill_null and not isinstance(self.fill_null, Mapping):
            raise InvalidArgument(f"fill_null must map columns to values, as in {{'age': -1}}, got {self.fill_null!r}")


@dataclass(frozen=True, kw_only=True)
class StreamOptions(RowOptions):
    """The validated positional parameters and `StreamKeywords` of a stream, without the settings."""

    batch_size: int | None
    shuffle: bool
    seed: int
    drop_last: bool
    global_batch_size: int | None = None
    rank: int | None = None
    world_size: int | None = None
    pack: Pack | None = None
    views: bool = False
    lanes: int | None = None
    window: int | None = None
    prefetch_size: int | str | None = None
    on_error: Literal["raise", "skip"] = "raise"
    max_error_rate: float = 0.01
    balance_by: str | None = None
    weight_by: str | None = None
    bucket_by: str | None = None
    pad: Mapping[str, Any] | None = None
    source_column: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("batch_size", self.batch_size, maximum=MAX_BATCH_SIZE)
        check_integer("global_batch_size", self.global_batch_size, maximum=1 << 40)
        check_integer("seed", self.seed, minimum=-(1 << 63), maximum=(1 << 64) - 1, optional=False)
        check_integer("world_size", self.world_size, maximum=1 << 24)
        check_integer("lanes", self.lanes, maximum=MAX_LANES)
        check_integer("window", self.window, maximum=1 << 24)
        if (self.rank is None) != (self.world_size is None):
            raise InvalidArgument(
                f"pass both rank and world_size, or neither: got rank={self.rank} and world_size={self.world_size}"
            )
        check_integer("rank", self.rank, minimum=0, maximum=(self.world_size or 1) - 1)
        if not self.shuffle and (self.lanes or self.window):
            raise InvalidArgument("lanes and window configure the shuffle: pass `shuffle=True` with them")
        if self.prefetch_size is not None:
            parse_size(self.prefetch_size)
        if self.on_error not in ("raise", "skip"):
            raise InvalidArgument(f"on_error must be 'raise' or 'skip', got {self.on_error!r}")
        if not (isinstance(self.max_error_rate, Real) and 0 <= self.max_error_rate <= 1):
            raise InvalidArgument(f"max_error_rate must be a number from 0 to 1, got {self.max_error_rate!r}")
        for name in ("balance_by", "weight_by", "bucket_by", "source_column"):
            if not isinstance(column := getattr(self, name), str | None) or column == "":
                raise InvalidArgument(f"{name} must be the name of a column, got {column!r}")
        if not isinstance(self.pad, Mapping | None):
            raise InvalidArgument(f"pad must map columns to values, as in {{'input_ids': 0}}, got {self.pad!r}")
        if not isinstance(self.pack, Pack | None):
            raise InvalidArgument(f"pack must be a Pack, as in mldpfs.Pack('tokens', 4096), got {self.pack!r}")
        if self.pack and self.as_python:
            raise InvalidArgument(f"a packed stream yields arrays: omit as_python={self.as_python!r}")
        if self.pack and (self.encode or self.fill_null or list(self.columns or ()) not in ([], self.pack.columns)):
            raise InvalidArgument(
                f"a packed stream reads only the columns {self.pack.columns}: omit columns, encode and fill_null"
            )


def check_keywords(function: Callable[..., Any], keywords: Mapping[str, Any], known_names: Collection[str]) -> None:
    """Raise TypeError, suggesting the nearest name, if `function` got `keywords` that are not in `known_names`."""
    for name in keywords:
        if name not in known_names:
            parameters = inspect.signature(function).parameters.values()
            candidates = {*known_names, *(each.name for each in parameters if each.kind is not each.VAR_KEYWORD)}
            nearest = difflib.get_close_matches(name, candidates, n=1)
            remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"It accepts {', '.join(sorted(candidates))}."
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}. {remedy}")


def split_settings(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], Settings]:
    """Return the `keywords` that are options, and the settings that the others make."""
    setting_names = {field.name for field in fields(Settings)}
    options = {name: value for name, value in keywords.items() if name not in setting_names}
    return options, Settings(**{name: value for name, value in keywords.items() if name in setting_names})
