"""The serialized state of a stream, and the checks before a stream resumes it.

The `name` of each field is part of the format. A new field needs a default, so that older states load, and a feature
in docs/format.md if older releases must not ignore it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from mldpfs.errors import InvalidArgument, format_values
from mldpfs.runtime.pools import map_all
from mldpfs.spec.json_validation import (
    CLASSES_FEATURE,
    CLUSTERED_FEATURE,
    PACKING_FEATURE,
    PLAN_FEATURE,
    SAMPLING_FEATURE,
    check_format,
    describe_format,
)
from mldpfs.spec.refs import Ref
from mldpfs.stream.config.mix import Mix
from mldpfs.stream.config.options import StreamOptions
from mldpfs.stream.config.records import Generation, StreamPlan
from mldpfs.stream.cursor import StreamPosition
from mldpfs.stream.order.mixture import Weights
from mldpfs.stream.order.shuffle import MAX_LANES
from mldpfs.table.classes.lookup import MAX_CLASSES
from mldpfs.versions.access.resolved_version import ResolvedVersion

State = dict[str, Any]

_Count = Annotated[int, Meta(ge=0, le=1 << 62)]
_PositiveCount = Annotated[int, Meta(ge=1, le=1 << 62)]
_ClassNumber = Annotated[int, Meta(ge=0, lt=MAX_CLASSES)]
# For each source, its ranges of [first class number in the source, first class number in the stream, count].
Renumbering = list[list[Annotated[list[_ClassNumber], Meta(min_length=3, max_length=3)]]]

_DIGEST_PREFIX_LENGTH = 32


class SavedOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The options that determine the order, and so must be equal when a stream resumes."""

    shuffle: bool = field(name="shuffle")
    seed: int | None = field(name="seed")  # None if nothing depends on it
    where: str | None = field(name="where")
    split: str | int | None = field(name="split")
    weights: Weights | None = field(name="weights")  # at step 0
    mixture_row_count: int | Literal["endless"] | None = field(name="mix_rows")
    pack: tuple[str, int, int | None, bool] | None = field(name="pack")  # column, length, eos, drop_last
    strategy: Literal["concatenate", "best_fit"] = field(name="strategy", default="concatenate")
    truncate: bool = field(name="truncate", default=False)
    bucket_by: str | None = field(name="bucket_by", default=None)
    balance_by: str | None = field(name="balance_by", default=None)
    weight_by: str | None = field(name="weight_by", default=None)


class StreamState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that a stream with the same options needs to continue: in a checkpoint, or in a worker process."""

    versions: list[str] = field(name="versions")
    digests: list[str] = field(name="digests")
    options: SavedOptions = field(name="options")
    classes: dict[str, Renumbering] = field(name="classes", default_factory=dict)
    lanes: Annotated[int, Meta(ge=1, le=MAX_LANES)] = field(name="lanes")
    window: _PositiveCount = field(name="window")
    global_batch_size: _PositiveCount = field(name="global_batch_size")
    epoch: _Count = field(name="epoch")
    position: _Count = field(name="position")
    origin: _Count = field(name="origin")
    clustered: bool = field(name="clustered", default=False)
    plan: StreamPlan | None = field(name="plan", default=None)  # None if the other fields imply it
    # The epoch and position before which the run had another order or global batch size than this state describes.
    history_start: tuple[_Count, _Count] = field(name="history_start", default=(0, 0))
    # What the run read before `history_start`. The later versions need not have their rows.
    replaced_versions: list[str] = field(name="replaced_versions", default_factory=list)

    def __post_init__(self) -> None:
        if len(self.versions) != len(self.digests):
            raise ValueError("`versions` and `digests` differ in length")
        if self.origin > self.position:
            raise ValueError("`origin` is greater than `position`")
        weights, plan = self.options.weights, self.plan
        if weights is not None and (len(weights) != len(self.versions) or not any(weights)):
            raise ValueError("`weights` must have a number for each of `versions`, not all 0")
        if weights is None and len(plan.sources if plan else self.versions) != 1:
            raise ValueError("`versions` must have one entry, as the stream is no mixture")
        if plan and (
            len(plan.list_active_indices()) != len(self.versions)
            or not bool(weights) == bool(plan.phases) == bool(plan.schedule)
            or any(self.lanes % (source.lanes or 1) for source in plan.sources)
        ):
            raise ValueError("`plan` does not match `versions`, `weights` and `lanes`")

    @property
    def pack_length(self) -> int | None:
        return self.options.pack[1] if self.options.pack else None

    def forget_history(self) -> "StreamState":
        """Return this state with `history_start` at its position."""
        return msgspec.structs.replace(self, history_start=(self.epoch, self.position))

    def list_generations(self) -> list[Generation]:
        """Return what each source that is not removed reads now."""
        return [Generation(*pair, self.pack_length) for pair in zip(self.versions, self.digests)]

    @property
    def stream_position(self) -> StreamPosition:
        return StreamPosition(self.epoch, self.position, self.origin)


def serialize_state(state: StreamState) -> State:
    """Return `state` as the dict of JSON values that `state_dict()` gives."""
    options = state.options
    features = {
        CLASSES_FEATURE: state.classes,
        CLUSTERED_FEATURE: state.clustered,
        PACKING_FEATURE: options.strategy != "concatenate" or options.truncate or options.bucket_by,
        PLAN_FEATURE: state.plan,
        SAMPLING_FEATURE: options.balance_by or options.weight_by,
    }
    values = to_json_values(state)
    if not any(state.history_start):  # msgspec omits a tuple only if it is the default object itself
        values.pop("history_start", None)
    return {**describe_format([name for name, is_used in features.items() if is_used]), **values}


def parse_state(state: Any) -> StreamState:
    """Validate a result of `state_dict()`. Raise InvalidArgument if it is malformed."""
    try:
        document = to_json_values(state)
        check_format(document, "this loader state")
        return msgspec.convert(document, StreamState)
    except (msgspec.MsgspecError, KeyError, TypeError, UnicodeError, RecursionError) as error:
        actual = f"keys {list(state)[:8]}" if isinstance(state, Mapping) else type(state).__name__
        raise InvalidArgument(
            f"state is malformed ({error}): pass the result of a stream's state_dict(), got {actual}"
        ) from error


def to_json_values(value: Any) -> Any:
    """Return `value` as plain dicts, lists and scalars. Checkpoint libraries may have made arrays of its numbers."""

    def convert(item: Any) -> Any:
        return item.tolist() if hasattr(item, "tolist") else dict(item) if isinstance(item, Mapping) else list(item)

    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=convert))


def describe_options(options: StreamOptions, mix: Mix | None, weights: Weights | None) -> SavedOptions:
    """Return the options that a state records. `weights` are those of `mix` at step 0, in the state's order."""
    pack = options.pack
    return SavedOptions(
        shuffle=bool(options.shuffle),
        seed=int(options.seed) if options.shuffle or mix or options.transforms else None,
        where=to_json_values(options.where),
        split=to_json_values(options.split),
        weights=weights,
        mixture_row_count=("endless" if mix.endless else mix.rows and int(mix.rows)) if mix else None,
        pack=(str(pack.columns[0]), int(pack.length), pack.eos and int(pack.eos), bool(options.drop_last))
        if pack
        else None,
        strategy=pack.strategy if pack else "concatenate",
        truncate=bool(pack and pack.overlong == "truncate"),
        bucket_by=options.bucket_by,
        balance_by=options.balance_by,
        weight_by=options.weight_by,
    )


def check_same_options(state: StreamState, options: StreamOptions, mix: Mix | None, allow_changes: bool) -> None:
    """Raise InvalidArgument if `state` was saved with options, other than the weights, that give another order."""
    if (state.options.weights is None) != (mix is None):
        raise InvalidArgument(
            f"the state was saved {'without' if mix else 'with'} a Mix, on {format_values(state.versions)}: "
            "a stream cannot change between a mixture and a single reference"
        )
    saved: dict[str, Any] = _list_options(state.options) | {"lanes": state.lanes, "window": state.window}
    current: dict[str, Any] = _list_options(describe_options(options, mix, state.options.weights))
    current |= {"lanes": options.lanes or state.lanes, "window": options.window or state.window}
    if saved["seed"] is None or current["seed"] is None:
        del saved["seed"]
    differences = [name for name, value in saved.items() if value != current[name]]
    changeable = set()
    if (
        saved["pack"]
        and current["pack"]
        and saved["pack"][:1] + saved["pack"][2:] == current["pack"][:1] + current["pack"][2:]
    ):
        changeable.add("pack")
    if "endless" not in (saved["mix_rows"], current["mix_rows"]):
        changeable.add("mix_rows")
    if rejected := [name for name in differences if not (allow_changes and name in changeable)]:
        described = "; ".join(f"{name}={saved[name]!r}, not {current[name]!r}" for name in rejected)
        alternative = ", or pass allow_changes=True" if changeable.issuperset(rejected) else ""
        raise InvalidArgument(f"the state was saved with {described}: resume it with the same options{alternative}")


def _list_options(options: SavedOptions) -> dict[str, Any]:
    """Return every option by its stored name, including those that a state omits."""
    fields = msgspec.structs.fields(options)
    return {each.encode_name: to_json_values(getattr(options, each.name)) for each in fields}


def format_without_store(ref: Ref) -> str:
    """Return `ref` as text that is the same on every machine, wherever each finds the store."""
    return str(replace(ref, store=None))


def get_digest_prefix(version: ResolvedVersion) -> str:
    """Return the part of the manifest's digest that a state records."""
    return version.record.manifest_id.digest[:_DIGEST_PREFIX_LENGTH]


def resolve_saved_versions(
    state: StreamState, versions: Sequence[ResolvedVersion], requested_refs: Sequence[Ref], successor: bool
) -> list[ResolvedVersion]:
    """Return the versions of `state`. Raise InvalidArgument unless `requested_refs` can refer to them."""
    saved_refs = [Ref.parse(text) for text in state.versions]
    for requested, saved in zip(requested_refs, saved_refs, strict=True):
        if not can_refer_to(requested, saved):
            raise InvalidArgument(
                f"the state was saved on {saved}, and this stream reads {format_without_store(requested)}: pass the "
                "same references, or allow_changes=True to move to a version with appended rows or new labels"
            )

    def resolve(index: int) -> ResolvedVersion:
        version = resolve_version_numbers(versions[index], saved_refs[index].version, successor)
        if version.ref.version == saved_refs[index].version:
            _check_digest(version, state.digests[index])
        return version

    return map_all("sources", resolve, range(len(versions)))


def can_refer_to(requested: Ref, pinned: Ref) -> bool:
    """Return whether `requested` could have resolved to `pinned`, in any store."""
    return requested.full_name == pinned.full_name and pinned.version[: len(requested.version)] == requested.version


def open_generation(generation: Generation, related: ResolvedVersion) -> ResolvedVersion:
    """Open the version of `generation` in the store of `related`. No row of it may reach the user."""
    ref = replace(Ref.parse(generation.version), store=related.ref.store)
    version = related if ref == related.ref else ResolvedVersion(ref, related.settings, metadata_only=True)
    _check_digest(version, generation.digest)
    return version


def _check_digest(version: ResolvedVersion, digest: str) -> None:
    if not version.record.manifest_id.digest.startswith(digest):
        raise InvalidArgument(
            f"the state was saved on another store's {format_without_store(version.ref)}: "
            f"{version.ref} holds other data"
        )


def resolve_version_numbers(
    version: ResolvedVersion, version_numbers: tuple[int, ...], successor: bool = False
) -> ResolvedVersion:
    """Return the version with `version_numbers` of the same name; with `successor`, its replacement if purged."""
    ref = replace(version.ref, version=version_numbers)
    if successor:
        return ResolvedVersion.open_successor(ref, version.settings)
    return version if ref == version.ref else ResolvedVersion(ref, version.settings)
