"""Making the ranks of a job agree on versions and epochs, through the key-value store of its framework."""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from mldpfs.cache.disk import derive_cache_key
from mldpfs.errors import InvalidArgument
from mldpfs.spec.refs import Ref
from mldpfs.stream import distributed
from mldpfs.stream.checkpoint import resolve_version_numbers
from mldpfs.stream.cursor import UnfinishedEpoch
from mldpfs.versions.access.resolved_version import ResolvedVersion

TIMEOUT_SECONDS = 20.0  # for the other ranks to reach the same call

# By agreement key: how often this process has opened those references, and the versions that it last got.
_last_agreed: dict[str, tuple[int, str]] = {}


def make_version_key(requested: Sequence[Ref], *options: object) -> str | None:
    """Return the key that identifies a dataset on every rank, or None if all of `requested` are pinned."""
    if all(ref.pinned for ref in requested):
        return None
    return derive_cache_key([replace(ref, store=None) for ref in requested], *options)


def sync_versions(key: str, versions: Sequence[ResolvedVersion]) -> list[ResolvedVersion]:
    """Return the versions that every rank reads, given those that this rank resolved.

    The first open of `key` takes the versions of the first rank to get there, without waiting. A later open keeps the
    versions of the one before it unless all ranks make it together, so an extra open on one rank cannot split them.
    """
    resolved = " ".join(str(replace(version.ref, store=None)) for version in versions)
    open_count, previous = _last_agreed.get(key, (0, resolved))
    decision_key = f"versions/{key}/{open_count}"
    proposed = previous
    if resolved != previous:
        rank, world_size = distributed.detect_rank()
        distributed.set_if_absent(f"{decision_key}/{rank}", "waiting")
        rank_keys = [f"{decision_key}/{other_rank}" for other_rank in range(world_size)]
        if distributed.wait_for_keys(rank_keys, TIMEOUT_SECONDS, cancel_key=decision_key):
            proposed = resolved
    agreed = distributed.set_if_absent(decision_key, proposed)
    _last_agreed[key] = open_count + 1, agreed
    if agreed == previous != resolved:
        warnings.warn(
            f"reading {agreed}, which this job opened earlier, because not all ranks opened {resolved} together: "
            "to read the newer version, pass it pinned",
            stacklevel=4,
        )
    return [
        resolve_version_numbers(version, Ref.parse(ref).version)
        for version, ref in zip(versions, agreed.split(), strict=True)
    ]


def warn_versions_may_differ(requested: Sequence[Ref]) -> None:
    """Warn that the ranks resolve `requested` separately, for lack of a key-value store."""
    warnings.warn(
        f"the ranks cannot agree on a version of {', '.join(map(str, requested))}, and a publish during "
        "start-up would split them: pin it before the job with `mldpfs resolve`",
        stacklevel=4,
    )


class EpochAgreement:
    """Confirms that all ranks stopped an unfinished epoch of the stream `stream_key` at the same batch."""

    def __init__(self, stream_key: str, rank: int, world_size: int) -> None:
        self._stream_key = stream_key
        self._rank, self._world_size = rank, world_size
        self._pid = os.getpid()

    def report_stop(self, unfinished: UnfinishedEpoch) -> None:
        """Tell the other ranks where this one stopped. A forked child must not use its parent's connection."""
        if os.getpid() == self._pid and distributed.has_key_value_store():
            with suppress(RuntimeError):  # the job has ended, so no rank will ask
                distributed.set_if_absent(self._make_key(unfinished, self._rank), "stopped")

    def verify_stop(self, unfinished: UnfinishedEpoch) -> None:
        """Raise InvalidArgument unless every rank reports the same stop within TIMEOUT_SECONDS."""
        cause = "the other ranks cannot be asked whether they did too"
        if distributed.has_key_value_store() and distributed.detect_rank().world_size >= self._world_size:
            self.report_stop(unfinished)
            if distributed.wait_for_keys(
                [self._make_key(unfinished, rank) for rank in range(self._world_size)], TIMEOUT_SECONDS
            ):
                return
            cause = f"not all ranks reported the same stop within {TIMEOUT_SECONDS:g} seconds"
        batches = f" after {unfinished.batch_count} batches" if unfinished.batch_count else ""
        raise InvalidArgument(
            f"rank {self._rank} of {self._world_size} stopped epoch {unfinished.epoch}{batches}, and {cause}. Ranks in "
            "different epochs repeat and miss rows: call set_epoch(n) on every rank before each iteration "
            "(in TensorFlow, dataset.stream.set_epoch(n))"
        )

    def _make_key(self, unfinished: UnfinishedEpoch, rank: int) -> str:
        return f"epochs/{self._stream_key}/{unfinished.epoch}/{unfinished.batch_count}/{rank}"
