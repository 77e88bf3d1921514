"""The mutable core of a stream, which `Stream` and the framework adapters drive."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mldpfs.cache.disk import derive_cache_key
from mldpfs.errors import InvalidArgument
from mldpfs.runtime.pools import map_all
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.stream import checkpoint, distributed
from mldpfs.stream.agreement import EpochAgreement, make_version_key, sync_versions, warn_versions_may_differ
from mldpfs.stream.checkpoint import StreamState
from mldpfs.stream.config.mix import Mix, list_sources
from mldpfs.stream.config.options import StreamOptions, Transform
from mldpfs.stream.config.records import StreamPlan
from mldpfs.stream.cursor import Cursor, StreamPosition
from mldpfs.stream.distributed import RankInfo
from mldpfs.stream.epoch import Epoch
from mldpfs.stream.inputs import ENDLESS_ROW_COUNT, StreamInputs
from mldpfs.stream.order.defaults import choose_shuffle
from mldpfs.stream.order.schedule import Schedule
from mldpfs.stream.order.shuffle import ShuffleParameters
from mldpfs.stream.packing.buckets import limit_lane_count
from mldpfs.stream.plan.changes import adapt_state, drop_replaced_history
from mldpfs.stream.plan.matching import check_same_sources, get_saved_plan
from mldpfs.stream.plan.planning import change_global_batch_size, get_epoch_lengths, make_plan
from mldpfs.stream.skipping.row_log import SkippedRowLog
from mldpfs.stream.stats import SourceCounter
from mldpfs.stream.transforms import iter_transformed_batches
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.settings import Settings


class StreamEngine:
    """Holds a stream's versions, rank and cursor, and plans its epochs. One thread uses it; it can be pickled."""

    def __init__(self, ref: RefLike | Mix, options: StreamOptions, settings: Settings) -> None:
        self.options = options
        self.mix = ref if isinstance(ref, Mix) else None
        # These two stay in the order of `ref`, while `inputs` adopts the order and the versions of a state.
        self._sources = list_sources(ref)
        self._versions = map_all("sources", lambda source: ResolvedVersion(source.ref, settings), self._sources)
        self._requested_refs = [source.ref for source in self._sources]
        self.inputs = StreamInputs(self._sources, self._versions, self.mix, options)
        self.cursor = Cursor(self.is_endless)
        self.counters: Counter[str] = Counter()
        self.skipped_rows = SkippedRowLog()
        self._source_counter = SourceCounter()
        self._applied_state: StreamState | None = None
        self._cached_plan: tuple[int, StreamPlan] | None = None  # with the global batch size that it is for
        # None once the versions are final: they are pinned, or the ranks have agreed on them.
        self._version_key = make_version_key(
            self._requested_refs, options.batch_size, options.shuffle, options.where, options.split
        )
        if distributed.has_key_value_store() or options.world_size:
            self.make_schedule()  # raises now if the rows cannot be divided among the ranks

    @property
    def is_endless(self) -> bool:
        return self.inputs.row_count == ENDLESS_ROW_COUNT

    def sum_counters(self) -> Counter[str]:
        """Return the counters of the batches yielded and of the objects read, in this process."""
        counters = self.counters + self._source_counter.to_counter()
        for version in self.inputs.versions:
            counters.update(version.table.objects.traffic)
        return counters

    # The rank.

    def resolve_rank(self) -> RankInfo:
        """Return this process's rank. The first call within a job also makes its ranks agree on the versions."""
        options = self.options
        rank = (
            RankInfo(int(options.rank or 0), int(options.world_size))
            if options.world_size
            else distributed.detect_rank()
        )
        if self._version_key and distributed.has_key_value_store():
            self._versions = sync_versions(self._version_key, self._versions)
            self.inputs = self._make_inputs(range(len(self._sources)), self._versions)
            self._cached_plan = self._version_key = None
        return rank

    def set_rank(self, rank_info: RankInfo) -> None:
        """Fix the rank and the versions. A worker process needs this: it must not use its parent's job connection."""
        self.options = replace(self.options, rank=rank_info.rank, world_size=rank_info.world_size)
        self._version_key = None

    def make_epoch_agreement(self) -> EpochAgreement:
        """Return the object through which the ranks confirm where they stopped an epoch of this stream."""
        refs = [replace(ref, store=None) for ref in self._requested_refs]
        return EpochAgreement(derive_cache_key(refs, self.options.shuffle, self.options.split), *self.resolve_rank())

    # Epochs.

    def make_schedule(self, origin: int = 0, epoch: int | None = None) -> Schedule:
        """Return the division into micro-batches of an epoch's positions from `origin` on.

        With `epoch`, it has the length of that epoch, which differs from the others' if a change took effect in it.
        """
        world_size, batch_size = self.resolve_rank().world_size, int(self.options.batch_size or 1)
        global_batch_size = int(self.options.global_batch_size or batch_size * world_size)
        drop_last = self.options.drop_last or self.is_endless
        row_count = self.inputs.row_count
        if epoch is not None and self._applied_state and self._applied_state.plan:
            row_count = get_epoch_lengths(self._applied_state.plan, row_count).get_length(epoch)
        return Schedule(row_count, batch_size, world_size, global_batch_size, drop_last, origin)

    def plan_next_epoch(self) -> Epoch:
        """Return what the next iteration yields. Raise InvalidArgument if the ranks may be in different epochs."""
        cursor = self.cursor
        if self.resolve_rank().world_size > 1:
            if self._version_key:
                warn_versions_may_differ(self._requested_refs)
            if cursor.unfinished and not self.is_endless:
                self.make_epoch_agreement().verify_stop(cursor.unfinished)
        epoch = self.plan_epoch(cursor.next_start)
        if not epoch.micro_batches and cursor.next_start.position and not cursor.epoch_was_set:
            return self.plan_epoch(StreamPosition(epoch.number + 1))
        return epoch

    def plan_epoch(self, start: StreamPosition) -> Epoch:
        """Return the rest of an epoch from `start`. If no micro-batch begins there, steps are counted from there."""
        global_batch_size, state, first_index = self.make_schedule().global_batch_size, self._applied_state, None
        if not state or state.global_batch_size == global_batch_size or start != state.stream_position:
            schedule = self.make_schedule(start.origin, start.epoch)
            first_index = schedule.find_micro_batch(start.position)
        if first_index is None:
            schedule, first_index = self.make_schedule(start.position, start.epoch), 0
        return Epoch(
            self.inputs,
            self._choose_shuffle(global_batch_size),
            int(self.options.seed),
            schedule,
            self.resolve_rank().rank,
            start.epoch,
            range(first_index, schedule.micro_batch_count),
            self._get_plan(global_batch_size),
            self._source_counter.get_counts(self.inputs) if self.inputs.has_source_counts else None,
        )

    def iter_batches(
        self,
        epoch: Epoch,
        micro_batches: range,
        convert: Transform | None = None,
        allow_views: bool = True,
        keep_nested: bool = False,
    ) -> Iterator[Any]:
        """Yield this rank's transformed batch of each of `micro_batches`, without moving the cursor."""
        return iter_transformed_batches(
            epoch,
            micro_batches,
            self.options,
            convert,
            allow_views and self.options.views,
            keep_nested,
            self.skipped_rows,
        )

    def _choose_shuffle(self, global_batch_size: int) -> ShuffleParameters | None:
        """Return the shuffle's parameters: those of a loaded state, or else of the options, or else the defaults."""
        if not self.options.shuffle:
            return None
        options, state = self.options, self._applied_state
        if state:
            return ShuffleParameters(int(options.seed), state.lanes, state.window, state.clustered)
        block_count = sum(source.block_count for source in self.inputs.sources)
        is_clustered = not (options.lanes or options.window) and self.inputs.clustered_column is not None
        choose = partial(choose_shuffle, int(options.seed), block_count, global_batch_size)
        shuffle = choose(options.lanes, options.window, is_clustered)
        if options.bucket_by and not options.lanes:
            lane_count = limit_lane_count(shuffle.lanes, global_batch_size)
            return choose(lane_count, options.window, is_clustered) if lane_count < shuffle.lanes else shuffle
        return shuffle

    def _get_plan(self, global_batch_size: int) -> StreamPlan:
        """Return the sources and weights over time: those of a loaded state, or else of the options."""
        if self._cached_plan is None or self._cached_plan[0] != global_batch_size:
            if self._applied_state:
                plan = change_global_batch_size(self._applied_state, self.inputs, global_batch_size)
            else:
                plan = make_plan(self.inputs, self.mix, self._choose_shuffle(global_batch_size), global_batch_size)
            self._cached_plan = global_batch_size, plan
        return self._cached_plan[1]

    # The state.

    def save_state(self, position: StreamPosition) -> StreamState:
        """Return the state of this stream at `position`."""
        global_batch_size = self.make_schedule().global_batch_size
        shuffle = self._choose_shuffle(global_batch_size) or ShuffleParameters(0, 1, 1)
        plan = self._get_plan(global_batch_size)
        weights = [plan.schedule[0][1][index] for index in plan.list_active_indices()] if self.mix else None
        has_names = any(source.has_explicit_name for source in self._sources)
        return StreamState(
            versions=[checkpoint.format_without_store(version.ref) for version in self.inputs.versions],
            digests=[checkpoint.get_digest_prefix(version) for version in self.inputs.versions],
            options=checkpoint.describe_options(self.options, self.mix, weights),
            classes=self.inputs.describe_classes(),
            lanes=shuffle.lanes,
            window=shuffle.window,
            global_batch_size=global_batch_size,
            epoch=position.epoch,
            position=position.position,
            origin=position.origin,
            clustered=shuffle.clustered,
            plan=plan if has_names or not plan.fits_format_1() else None,
            history_start=self.get_history_start(),
            replaced_versions=self._applied_state.replaced_versions if self._applied_state else [],
        )

    def get_history_start(self) -> tuple[int, int]:
        """Return the epoch and position before which the run had another order or global batch size."""
        if not (state := self._applied_state):
            return 0, 0
        if state.global_batch_size != self.make_schedule().global_batch_size:
            return state.forget_history().history_start
        return max(state.history_start, (state.epoch, state.origin) if state.origin else (0, 0))

    def load_state(self, state: StreamState, successor: bool = False, allow_changes: bool = False) -> None:
        """Check that this stream can resume a user's `state`, adopt it, and move the cursor to its position."""
        checkpoint.check_same_options(state, self.options, self.mix, allow_changes)
        if allow_changes:
            self.resolve_rank()  # so that all ranks move to the same versions
            state = adapt_state(state, self._sources, self._versions, self.mix, self.options, successor)
        if self.options.bucket_by and state.position:
            _check_same_buckets(state, self.make_schedule().global_batch_size)
        indices = check_same_sources(state, self._sources, self._versions, self.mix)
        versions = checkpoint.resolve_saved_versions(
            state, [self._versions[i] for i in indices], [self._requested_refs[i] for i in indices], successor
        )
        inputs = self._make_inputs(indices, versions)
        state = drop_replaced_history(state, inputs)
        row_count = get_epoch_lengths(get_saved_plan(state), inputs.row_count).get_length(state.epoch)
        if state.position > row_count and not successor:
            raise InvalidArgument(f"the state's position {state.position} is past the stream's {row_count} rows")
        self._adopt_state(state, inputs)
        self.cursor.seek(StreamPosition(state.epoch, min(state.position, row_count), min(state.origin, row_count)))

    def apply_state(self, state: StreamState) -> None:
        """Take all but the position from `state`, which a copy of this stream in another process saved."""
        indices = check_same_sources(state, self._sources, self._versions, self.mix)
        current = dict(zip(self.inputs.named_sources, self.inputs.versions))
        versions = [
            checkpoint.resolve_version_numbers(current[self._sources[index]], Ref.parse(text).version)
            for index, text in zip(indices, state.versions)
        ]
        self._adopt_state(state, self._make_inputs(indices, versions))

    def _adopt_state(self, state: StreamState, inputs: StreamInputs) -> None:
        """Apply what `state` holds besides its position. Checkpoints and workers both come here."""
        self.inputs = inputs.restore_classes(state.classes)
        self._applied_state, self._cached_plan, self._version_key = state, None, None

    def _make_inputs(self, indices: Sequence[int], versions: Sequence[ResolvedVersion]) -> StreamInputs:
        """Return the inputs of the sources at `indices`, which read `versions`."""
        sources = [self._sources[index] for index in indices]
        if (sources, list(versions)) == (self.inputs.named_sources, self.inputs.versions):
            return self.inputs
        return StreamInputs(sources, versions, self.mix, self.options)


def _check_same_buckets(state: StreamState, global_batch_size: int) -> None:
    """Raise InvalidArgument unless the length buckets of the state's epoch suit `global_batch_size`."""
    if state.global_batch_size != global_batch_size:
        raise InvalidArgument(
            f"bucket_by sorts rows into steps, so a state resumes only with its global_batch_size="
            f"{state.global_batch_size}, not {global_batch_size}: pass that size, with any batch_size that divides it"
        )
