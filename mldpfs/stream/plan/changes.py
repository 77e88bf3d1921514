"""`allow_changes=True`: converting a state into one for other weights, sources, versions or another pack length."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from mldpfs.arrow.hashing import Indices
from mldpfs.errors import InvalidArgument
from mldpfs.spec.refs import Ref
from mldpfs.stream.checkpoint import (
    Renumbering,
    StreamState,
    describe_options,
    format_without_store,
    get_digest_prefix,
    open_generation,
)
from mldpfs.stream.config.mix import Mix, NamedSource
from mldpfs.stream.config.options import StreamOptions
from mldpfs.stream.config.phases import apply_schedule
from mldpfs.stream.config.records import Generation, SourceChange, SourcePlan, StreamPlan
from mldpfs.stream.encoding import ClassEncoding
from mldpfs.stream.inputs import StreamInputs, select_source_rows
from mldpfs.stream.order.epoch_lengths import EpochLengths
from mldpfs.stream.order.shuffle import ShuffleParameters
from mldpfs.stream.plan.growth import check_rows_kept, rebase_view, select_added_rows
from mldpfs.stream.plan.matching import get_saved_plan, list_last_generations, list_schedule, match_sources
from mldpfs.stream.plan.planning import get_counted_epoch, make_step_counter, plan_sources
from mldpfs.stream.plan.position_map import make_mixture_order, make_timeline
from mldpfs.table.query.view import View
from mldpfs.versions.access.resolved_version import ResolvedVersion


def adapt_state(
    state: StreamState,
    sources: Sequence[NamedSource],
    versions: Sequence[ResolvedVersion],
    mix: Mix | None,
    options: StreamOptions,
    successor: bool,
) -> StreamState:
    """Return a state at the position of `state` that a stream of `sources` at `versions` resumes without changes."""
    matches = match_sources(state, sources, versions)
    if not mix and matches != [0]:
        return state  # which `check_same_sources` rejects
    matches += sorted(set(range(len(sources))).difference(matches))
    indices = [match for match in matches if match is not None]
    inputs = StreamInputs([sources[i] for i in indices], [versions[i] for i in indices], mix, options)
    adapted = _StateAdapter(state, inputs, [match is not None for match in matches], mix, successor).adapt()
    if not options.bucket_by or _describe_order(adapted) == _describe_order(state):
        return adapted
    if state.position:
        raise InvalidArgument(
            f"bucket_by={options.bucket_by!r} sorts the rows of many steps together, so a change in mid-epoch would "
            "repeat rows: pass the saved sources, versions and weights, or plan the change with Mix(schedule=)"
        )
    return adapted.forget_history()  # the size of a pool depends on the versions


def _describe_order(state: StreamState) -> tuple[object, ...]:
    return state.versions, state.options.mixture_row_count, get_saved_plan(state).phases


def drop_replaced_history(state: StreamState, inputs: StreamInputs) -> StreamState:
    """Return `state` without the history of the sources whose version an erasure has replaced."""
    if state.versions != [format_without_store(version.ref) for version in inputs.versions]:
        state = state.forget_history()
    if not state.plan:
        return state
    sources = list(state.plan.sources)
    for index, saved, version in zip(state.plan.list_active_indices(), state.versions, inputs.versions):
        if saved != format_without_store(version.ref):
            sources[index] = replace(sources[index], changes=[], epoch_lengths=[])
    return replace(state, plan=replace(state.plan, sources=sources))


class _StateAdapter:
    """Converts `state` for `inputs`. `is_active` has an entry for each saved source, followed by the new ones."""

    def __init__(
        self, state: StreamState, inputs: StreamInputs, is_active: Sequence[bool], mix: Mix | None, successor: bool
    ) -> None:
        self._state, self._inputs, self._mix, self._successor = state, inputs, mix, successor
        self._saved_plan, self._generations = get_saved_plan(state), list_last_generations(state)
        self._is_active = is_active
        self._input_indices = {int(index): rank for rank, index in enumerate(np.flatnonzero(is_active))}
        options = inputs.options
        self._shuffle = (
            ShuffleParameters(int(options.seed), state.lanes, state.window, state.clustered)
            if options.shuffle
            else None
        )
        self._epoch = get_counted_epoch(state)
        self._repacked_indices: list[int] = []
        self._has_lost_history, self._replaced_versions = False, list(state.replaced_versions)

    def adapt(self) -> StreamState:
        """Return the converted state."""
        state, inputs, plan = self._state, self._inputs, self._saved_plan
        if self._mix:
            plan = replace(plan, row_count=self._get_saved_row_count())
            start = EpochLengths(plan.epoch_lengths, plan.row_count or 0).get_start(self._epoch) + state.position
            unread = make_mixture_order(plan, state.lanes, int(inputs.options.seed)).list_unread_positions(start)
        else:
            unread = [np.array([state.position])]
        initial = plan_sources(inputs, self._shuffle)
        sources = [
            self._adapt_source(index, unread[index])
            if index < len(plan.sources)
            else initial[self._input_indices[index]]
            for index in range(len(self._is_active))
        ]
        if self._mix:
            plan = self._adapt_phases(plan, sources, self._mix)
        else:
            plan = replace(plan, sources=sources, row_count=inputs.row_count)
        weights = [plan.schedule[0][1][index] for index in self._input_indices] if self._mix else None
        return replace(
            state.forget_history() if self._has_lost_history else state,
            versions=[format_without_store(version.ref) for version in inputs.versions],
            digests=list(map(get_digest_prefix, inputs.versions)),
            options=describe_options(inputs.options, self._mix, weights),
            classes=self._adapt_classes(),
            plan=plan,
            replaced_versions=self._replaced_versions,
        )

    def _adapt_phases(self, saved: StreamPlan, sources: list[SourcePlan], mix: Mix) -> StreamPlan:
        """Return the plan of `sources`, in which the weights of `mix` apply from the state's position on."""
        state, inputs, epoch = self._state, self._inputs, self._epoch
        schedule = list_schedule(mix, [None if source.removed else source.name for source in sources])
        padding = [0.0] * (len(sources) - len(saved.sources))
        phases = [replace(phase, weights=phase.weights + padding) for phase in saved.phases]
        plan = replace(saved, sources=sources, row_count=inputs.row_count, schedule=schedule, phases=phases)
        if saved.row_count != inputs.row_count:
            step = make_step_counter(saved, inputs, state.global_batch_size).find_step(epoch, state.origin)
            lengths = EpochLengths(saved.epoch_lengths, saved.row_count or 0)
            epoch_lengths = lengths.resize(epoch, max(inputs.row_count, state.position))
            plan = replace(plan, epoch_lengths=epoch_lengths, step_origin=(step, epoch, state.origin))
        counter = make_step_counter(plan, inputs, state.global_batch_size)
        phases = apply_schedule(phases, schedule, counter, epoch, state.position, self._repacked_indices)
        return replace(plan, phases=phases)

    def _get_saved_row_count(self) -> int:
        """Return the length of the mixture's epochs when the state was saved, which format 1 does not store."""
        state, row_count = self._state, self._state.options.mixture_row_count
        if self._saved_plan.row_count is not None:
            return self._saved_plan.row_count
        if row_count is not None:
            return self._inputs.row_count if row_count == "endless" else row_count
        if not state.epoch:  # only the position matters, so removed sources need not be readable
            return max(self._inputs.row_count, state.position)
        return sum(map(self._count_earlier_rows, range(len(self._generations))))

    def _count_earlier_rows(self, index: int) -> int:
        """Return the length that an epoch of the source at `index` had in its last generation."""
        view, pack = self._open_earlier_view(index), self._inputs.options.pack
        if not pack:
            return len(view)
        return self._inputs.make_source(view.select(pack.columns[:1]), self._generations[index].pack_length).row_count

    def _open_earlier_view(self, index: int) -> View:
        """Return the rows that the source at `index` selected in its last generation."""
        source, generation = self._saved_plan.sources[index], self._generations[index]
        version = open_generation(generation, self._inputs.versions[self._input_indices.get(index, 0)])
        named = NamedSource(source.name, version.ref, source.split, source.where)
        return select_source_rows(named, version, self._inputs.options)

    def _adapt_source(self, index: int, unread: Indices) -> SourcePlan:
        """Return the plan of a saved source, whose lanes have read up to the positions `unread`."""
        source, generation = self._saved_plan.sources[index], self._generations[index]
        if not self._is_active[index]:
            return replace(source, removed=generation)
        inputs, input_index = self._inputs, self._input_indices[index]
        version = inputs.versions[input_index]
        source = replace(source, name=inputs.named_sources[input_index].name, removed=None)
        current = Generation(format_without_store(version.ref), get_digest_prefix(version), inputs.pack_length)
        if current == generation:
            return source
        # The position after the last one that any lane has read.
        read_stop = max(0, int(unread.max()) - len(unread) + 1)
        if not read_stop or (self._successor and self._is_replaced(generation, version)):
            was_read = bool(read_stop or (self._state.epoch and not self._mix))
            self._has_lost_history |= was_read
            if was_read and generation.version != current.version:
                self._replaced_versions.append(generation.version)
            return replace(source, changes=[], epoch_lengths=[])
        lengths = EpochLengths(source.epoch_lengths, self._count_earlier_rows(index))
        epoch = lengths.find_epoch(read_stop - 1) if self._mix else self._state.epoch
        if generation.version != current.version or generation.digest != current.digest:
            source = self._add_rows(index, source, lengths, epoch)
        if generation.pack_length != current.pack_length:
            epoch_start = lengths.get_start(epoch) if self._mix else 0
            previous = replace(current, pack_length=generation.pack_length)
            source = self._repack(index, source, previous, lengths, epoch, unread - epoch_start)
        return source

    def _is_replaced(self, generation: Generation, version: ResolvedVersion) -> bool:
        """Return whether an erasure has replaced the version of `generation`."""
        ref = dataclasses.replace(Ref.parse(generation.version), store=version.ref.store)
        return ResolvedVersion.open_successor(ref, version.settings).ref != ref

    def _add_rows(self, index: int, source: SourcePlan, lengths: EpochLengths, epoch: int) -> SourcePlan:
        """Return `source` with the rows that its current version adds at the end of `epoch`."""
        inputs, generation, options = self._inputs, self._generations[index], self._inputs.options
        earlier, view = self._open_earlier_view(index), inputs.views[self._input_indices[index]]
        description = f"from {generation.version} to {inputs.versions[self._input_indices[index]].ref}"
        if column := options.balance_by or options.weight_by:
            raise InvalidArgument(
                f"cannot move {description} in mid-epoch, because rows are sampled by the column {column!r}: "
                "pass the saved version, or start the new one without a state"
            )
        order_columns = options.pack.columns[:1] if options.pack else list(filter(None, [options.bucket_by]))
        check_rows_kept(earlier, view, order_columns, description)
        added = inputs.make_source(select_added_rows(rebase_view(earlier, view), view), generation.pack_length)
        start = lengths.get_length(epoch)
        changes = [*source.changes, SourceChange(generation, epoch, start)]
        return replace(source, changes=changes, epoch_lengths=lengths.resize(epoch, start + added.row_count))

    def _repack(
        self, index: int, source: SourcePlan, previous: Generation, lengths: EpochLengths, epoch: int, unread: Indices
    ) -> SourcePlan:
        """Return `source` with the unread tokens of `epoch` in sequences of the current length."""
        self._repacked_indices.append(index)
        lane_count = len(unread)
        unread_by_residue = np.maximum(unread, 0)[np.argsort(unread % lane_count)]
        epoch_start = lengths.get_start(epoch) if self._mix else 0
        start = (int(unread.max()) + epoch_start) // lane_count * lane_count - epoch_start
        source = replace(
            source, changes=[*source.changes, SourceChange(previous, epoch, start, unread_by_residue.tolist())]
        )
        plan = replace(self._saved_plan, sources=[source] * len(self._saved_plan.sources))
        timeline = make_timeline(
            self._inputs, plan, index, self._input_indices[index], self._shuffle, self._state.epoch
        )
        row_count = sum(section.source.row_count for section in timeline.list_sections(epoch))
        return replace(source, epoch_lengths=lengths.resize(epoch, start + row_count))

    def _adapt_classes(self) -> dict[str, Renumbering]:
        """Return class numbers for the new sources and versions, in which every saved class keeps its number."""
        classes = {}
        for column, encoding in self._inputs.encodings.items():
            views = [self._open_earlier_view(index) for index in self._saved_plan.list_active_indices()]
            if not all(column in view.columns for view in views):
                continue  # a new column, which has no saved numbers
            earlier = ClassEncoding(views, column, None)
            earlier.restore(self._state.classes.get(column), views)
            if (renumbering := encoding.describe_extension(earlier)) is not None:
                classes[column] = renumbering
        return classes
