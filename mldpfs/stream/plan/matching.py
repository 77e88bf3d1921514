"""Matching the sources of a stream with those of a state."""

from collections.abc import Callable, Sequence

from mldpfs.errors import InvalidArgument, format_values
from mldpfs.spec.refs import Ref
from mldpfs.stream.checkpoint import StreamState, can_refer_to, format_without_store, get_digest_prefix
from mldpfs.stream.config.mix import Mix, NamedSource, Source, get_weights_by_step, name_sources
from mldpfs.stream.config.phases import is_same_ratio, normalize_weights
from mldpfs.stream.config.records import Generation, SourcePlan, StreamPlan, WeightSchedule
from mldpfs.stream.order.mixture import Phase
from mldpfs.versions.access.resolved_version import ResolvedVersion


def get_saved_plan(state: StreamState) -> StreamPlan:
    """Return the plan of `state`, or the one that its other fields imply."""
    if state.plan:
        return state.plan
    sources = [SourcePlan(name=source.name) for source in name_sources(list(map(Source, state.versions)))]
    if weights := state.options.weights:
        return StreamPlan(sources=sources, schedule=[(0, weights)], phases=[Phase(0, weights)])
    return StreamPlan(sources=sources)


def list_last_generations(state: StreamState) -> list[Generation]:
    """Return what each source of the state's plan last read, including the removed ones."""
    active = iter(state.list_generations())
    return [source.removed or next(active) for source in get_saved_plan(state).sources]


def list_schedule(mix: Mix, names: Sequence[str | None]) -> WeightSchedule:
    """Return the weights of `mix` by step, in the order of `names`. None stands for a source that it lacks."""
    return [
        (step, [weights.get(name or "", 0.0) for name in names]) for step, weights in get_weights_by_step(mix).items()
    ]


def match_sources(
    state: StreamState, sources: Sequence[NamedSource], versions: Sequence[ResolvedVersion]
) -> list[int | None]:
    """Return, for each source of the state's plan, the index of the same one in `sources`, or None.

    Sources match by name. Since a default name depends on the other sources, the rest match by their references.
    """
    saved_sources, generations = get_saved_plan(state).sources, list_last_generations(state)
    saved_refs = [Ref.parse(generation.version) for generation in generations]
    digests = list(map(get_digest_prefix, versions))

    def has_same_name(saved: int, index: int) -> bool:
        source = sources[index]
        has_ordinal = "#" in source.name and not source.has_explicit_name  # which depends on the order
        return saved_sources[saved].name == source.name and not has_ordinal

    def has_same_filter(saved: int, index: int) -> bool:
        return (saved_sources[saved].split, saved_sources[saved].where) == (sources[index].split, sources[index].where)

    def has_same_data(saved: int, index: int) -> bool:
        is_same_version = saved_refs[saved].version == versions[index].ref.version
        return generations[saved].digest == digests[index] and is_same_version and has_same_dataset(saved, index)

    def has_same_dataset(saved: int, index: int) -> bool:
        return saved_refs[saved].full_name == sources[index].ref.full_name and has_same_filter(saved, index)

    def has_compatible_ref(saved: int, index: int) -> bool:
        return can_refer_to(sources[index].ref, saved_refs[saved]) and is_unnamed_match(saved, index)

    def is_unnamed_match(saved: int, index: int) -> bool:
        return not sources[index].has_explicit_name and has_same_dataset(saved, index)

    matches: list[int | None] = [None] * len(saved_sources)
    unmatched = list(range(len(sources)))
    rules: list[Callable[[int, int], bool]] = [
        has_same_name,
        has_same_data,
        has_compatible_ref,
        is_unnamed_match,
    ]
    for is_match in rules:
        for saved in range(len(saved_sources)):
            if matches[saved] is None:
                matches[saved] = match = next((index for index in unmatched if is_match(saved, index)), None)
                if match is not None:
                    unmatched.remove(match)
    for saved, match in enumerate(matches):
        if match is not None and not has_same_dataset(saved, match):
            old, new = saved_sources[saved], sources[match]
            raise InvalidArgument(
                f"the state was saved on {saved_refs[saved]} with split={old.split!r} and where={old.where!r} as the "
                f"source {old.name!r}, which is now {format_without_store(new.ref)} with split={new.split!r} and "
                f"where={new.where!r}: to read those rows from their start, give the Source another name"
            )
    return matches


def check_same_sources(
    state: StreamState, sources: Sequence[NamedSource], versions: Sequence[ResolvedVersion], mix: Mix | None
) -> list[int]:
    """Return the index in `sources` of each of the state's versions. Raise unless the sources and weights are equal."""
    plan, matches = get_saved_plan(state), match_sources(state, sources, versions)
    indices = [match for index in plan.list_active_indices() if (match := matches[index]) is not None]
    remedy = ", or allow_changes=True to continue with the new ones" if mix else ""
    if not len(indices) == len(sources) == len(state.versions):
        refs = [format_without_store(source.ref) for source in sources]
        raise InvalidArgument(
            f"the state was saved on {format_values(state.versions)}, and this stream reads {format_values(refs)}: "
            f"pass the same references{remedy}"
        )
    if mix:
        names = [None if match is None else sources[match].name for match in matches]
        schedule = list_schedule(mix, names)
        if not is_same_schedule(plan.schedule, schedule):
            raise InvalidArgument(
                f"the state was saved with weights={_describe_schedule(plan.schedule, names)}, "
                f"not {_describe_schedule(schedule, names)}: pass the same weights and schedule{remedy}"
            )
    return indices


def is_same_schedule(first: WeightSchedule, second: WeightSchedule) -> bool:
    """Return whether two schedules have the same steps, and the same proportions at each."""
    return len(first) == len(second) and all(
        first_step == second_step and is_same_ratio(first_weights, second_weights)
        for (first_step, first_weights), (second_step, second_weights) in zip(first, second)
    )


def _describe_schedule(schedule: WeightSchedule, names: Sequence[str | None]) -> str:
    def describe_weights(weights: list[float]) -> str:
        return format_values(
            f"{name}: {weight:.6g}" for name, weight in zip(names, normalize_weights(weights)) if weight
        )

    return "; ".join(f"[{describe_weights(weights)}] from step {step:,}" for step, weights in schedule[:4])
