"""The public interface of a stream. `StreamEngine` implements it."""

from collections.abc import Iterator
from typing import Any

from typing_extensions import Unpack

from mldpfs.spec.refs import Ref, RefLike
from mldpfs.stream.checkpoint import State, parse_state, serialize_state
from mldpfs.stream.config.options import Mix, StreamKeywords, StreamOptions, check_keywords, split_settings
from mldpfs.stream.config.validation import check_integer
from mldpfs.stream.engine import StreamEngine
from mldpfs.stream.provenance.mixin import ProvenanceMixin
from mldpfs.stream.stats import summarize_counters
from mldpfs.stream.step_skipping import follow_skips, skip_steps
from mldpfs.stream.tracking import track_position


class Stream(ProvenanceMixin):
    """Batches of a version as dicts of NumPy arrays: every row once an epoch, over all ranks.

    Use a stream from one thread at a time. It can be pickled and forked; its iterators cannot.

    Args:
        ref: The dataset, package or `Mix` to read.
        batch_size: The rows in each rank's batch. None yields single rows.
        shuffle: Read each epoch in a new order, instead of the stored order.
        seed: The seed of the shuffle, the mixture and the transforms.
        drop_last: Omit the last global batch of an epoch if it is incomplete.
        **options: See `StreamKeywords`.

    Raises:
        InvalidArgument: An option is invalid, no row is selected, or the rows cannot be divided among the ranks.
        TypeError: A keyword is unknown.
    """

    def __init__(
        self,
        ref: RefLike | Mix,
        batch_size: int | None = 64,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        **options: Unpack[StreamKeywords],
    ) -> None:
        check_keywords(Stream, options, StreamKeywords.__optional_keys__)
        keywords, settings = split_settings(options)
        validated = StreamOptions(batch_size=batch_size, shuffle=shuffle, seed=seed, drop_last=drop_last, **keywords)
        self.engine = StreamEngine(ref, validated, settings)

    @property
    def refs(self) -> list[Ref]:
        """The pinned reference of each source."""
        self.engine.resolve_rank()
        return [version.ref for version in self.engine.inputs.versions]

    @property
    def ref(self) -> Ref:
        """The pinned reference of the only source. A mixture raises AttributeError."""
        if self.engine.mix:
            raise AttributeError("a mixture has several versions: use .refs")
        return self.refs[0]

    def __len__(self) -> int:
        """Return the number of batches in a whole epoch, on each rank."""
        if self.engine.is_endless:
            raise TypeError("an endless mixture has no length")
        return self.engine.make_schedule().micro_batch_count

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return follow_skips(self.engine.cursor, self._start_iteration)

    def _start_iteration(self) -> Iterator[Any]:
        epoch = self.engine.plan_next_epoch()
        return track_position(self.engine, epoch, self.engine.iter_batches(epoch, epoch.micro_batches))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration. A position that was loaded in that epoch is kept.

        An endless mixture that has begun continues instead.

        Args:
            epoch: The epoch's number, from 0.

        Raises:
            InvalidArgument: `epoch` is not an integer from 0 to 2^31.
        """
        check_integer("epoch", epoch, minimum=0, maximum=1 << 31, optional=False)
        self.engine.cursor.set_epoch(int(epoch))

    def skip_steps(self, step_count: int) -> None:
        """Move forward from the last batch yielded, without reading. A running iteration continues from there.

        Args:
            step_count: The number of optimizer steps to omit. They may extend into later epochs.

        Raises:
            InvalidArgument: `step_count` is not an integer from 0 to 2^40.
        """
        skip_steps(self.engine, step_count)

    def get_skipped_rows(self) -> list[dict[str, Any]]:
        """List the rows that `on_error="skip"` has omitted on this rank, each once.

        Returns:
            For each row its `ref`, `row_index` and `message`, and the `epoch` and `position` of its first skip.
        """
        return self.engine.skipped_rows.get_records()

    def state_dict(self) -> State:
        """Save the position after the last batch yielded.

        Returns:
            A small dict of JSON values, the same on every rank.
        """
        return serialize_state(self.engine.save_state(self.engine.cursor.current))

    def load_state_dict(self, state: State, successor: bool = False, allow_changes: bool = False) -> None:
        """Resume a state on its versions, with any number of ranks and any batch size.

        Args:
            state: A result of `state_dict()`.
            successor: If `erase` purged the state's version, continue on its replacement. That has another order, so
                the rest of the epoch has the same length but may repeat some rows and miss others.
            allow_changes: Continue on this stream's weights, sources, pack length and versions, where they differ from
                the state's. A newer version must have every earlier row at its row index.

        Raises:
            InvalidArgument: The state is malformed, or was saved on other data or with options that change the order.
        """
        self.engine.load_state(parse_state(state), successor, allow_changes)

    def stats(self) -> dict[str, Any]:
        """Report what this process has read since the stream was made.

        Returns:
            `batches`, `rows`, `skipped_rows`, `repeated_rows`, `waited_seconds`, `hit_rate`, `bytes` by origin,
            `fetched_over_share`, the rows and tokens of each of the `sources`, and `advice`.
        """
        return (
            summarize_counters(self.engine.sum_counters(), self.engine.inputs) | self.engine.skipped_rows.get_counts()
        )
