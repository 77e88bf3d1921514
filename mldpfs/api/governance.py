"""Lifecycle, terms of use, erasure, gc, lineage and the audit trail."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import date
from functools import partial
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from mldpfs.errors import InvalidArgument
from mldpfs.governance.audit import read_audit_trail
from mldpfs.governance.gc import DEFAULT_CLAIM_WAIT_SECONDS, Collected, collect_garbage
from mldpfs.governance.lineage import record_training_run, trace_lineage
from mldpfs.governance.run_inputs import list_run_inputs, resolve_run_inputs, save_streams
from mldpfs.governance.terms import update_terms
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.versions.commit.lifecycle import Lifecycle
from mldpfs.versions.settings import Settings
from mldpfs.versions.settings_keywords import SettingsKeywords, SettingsKeywordsWithoutStore

if TYPE_CHECKING:
    import pyarrow as pa

    from mldpfs.governance.erase import Erasure


def archive(
    ref: RefLike,
    reason: str = "",
    *,
    all_versions: bool = False,
    single_writer: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> list[Ref]:
    """Hide the newest matching version from `latest` and from listings. A pinned reference can still read it.

    Args:
        ref: The version, such as `pets` or `pets@1.2.0`.
        reason: The reason to record in the audit trail.
        all_versions: Apply to every matching version.
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **settings: See `SettingsKeywords`.

    Returns:
        The archived versions.

    Raises:
        NotFound: No version matches the reference.
    """
    return Lifecycle(*Settings(**settings).connect(ref), reason, single_writer).archive(all_versions)


def restore(
    ref: RefLike,
    reason: str = "",
    *,
    all_versions: bool = False,
    single_writer: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> list[Ref]:
    """Make the newest matching archived version visible again.

    Args:
        ref: The version, such as `pets` or `pets@1.2.0`.
        reason: The reason to record in the audit trail.
        all_versions: Apply to every matching version.
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **settings: See `SettingsKeywords`.

    Returns:
        The restored versions.

    Raises:
        NotFound: No version matches the reference.
    """
    return Lifecycle(*Settings(**settings).connect(ref), reason, single_writer).restore(all_versions)


def purge(
    ref: RefLike,
    reason: str = "",
    *,
    all_versions: bool = False,
    cascade: bool = False,
    dry_run: bool = False,
    single_writer: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> list[Ref]:
    """Make a version permanently unreadable. `gc` then frees its bytes.

    Args:
        ref: The version, such as `pets` or `pets@1.2.0`.
        reason: The reason to record in the audit trail.
        all_versions: Apply to every matching version.
        cascade: Also purge the packages that pin it.
        dry_run: Return the result without changing anything.
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **settings: See `SettingsKeywords`.

    Returns:
        The purged versions.

    Raises:
        InvalidArgument: `ref` matches several versions without `all_versions`, or a live package pins one without
            `cascade`.
        NotFound: No version matches the reference.
    """
    lifecycle = Lifecycle(*Settings(**settings).connect(ref), reason, single_writer)
    versions = lifecycle.plan_purge(all_versions, cascade)
    if not dry_run:
        lifecycle.purge(versions)
    return versions


def erase(
    ref: RefLike,
    keys: Any,
    reason: str = "",
    *,
    on: str | None = None,
    dry_run: bool = False,
    wait: float = DEFAULT_CLAIM_WAIT_SECONDS,
    drafts: str | None = None,
    single_writer: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> "Erasure":
    """Permanently remove rows from every version, annotation, package and draft of a dataset.

    Args:
        ref: The dataset's name.
        keys: One key or a list of keys. A key has the type of the key column, or is its text, as on the command line.
        reason: The reason to record in the audit trail.
        on: The key column, if older versions had another one.
        dry_run: Return the result without changing anything.
        wait: The maximum number of seconds to wait for publishes that are in progress.
        drafts: A PostgreSQL URL, for writers on many machines, or the path of an SQLite file (`MLDPFS_DRAFTS`).
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **settings: See `SettingsKeywords`.

    Returns:
        A report of what was erased.

    Raises:
        Conflict: Publishes that are in progress still hold the rows. Run the same call again.
        InvalidArgument: `ref` has a part or a version, or a key has another type.
    """
    from mldpfs.governance.erase import Eraser  # slow to import
    from mldpfs.stream.provenance.saved_runs import find_exposure
    from mldpfs.table.index.key_conversion import KeyText, list_keys

    keys = [KeyText(key) if isinstance(key, str) else key for key in list_keys(keys)]
    target, objects = Settings(**settings).connect(ref)
    eraser = Eraser(
        objects, target, keys, on, partial(find_exposure, replace(Settings(**settings), store=target.store))
    )
    return eraser.erasure if dry_run else eraser.run(reason, wait, drafts, single_writer)


def gc(
    store: str | os.PathLike[str] | None = None,
    *,
    dry_run: bool = False,
    wait: float = DEFAULT_CLAIM_WAIT_SECONDS,
    **settings: Unpack[SettingsKeywordsWithoutStore],
) -> Collected:
    """Delete the objects that no live version needs.

    Args:
        store: The store's URL or directory. By default, `MLDPFS_STORE`.
        dry_run: Return the result without changing anything.
        wait: The maximum number of seconds to wait for publishes that are in progress.
        **settings: See `SettingsKeywords`.

    Returns:
        A report of what was deleted.

    Raises:
        StoreUnavailable: The store did not respond before the timeout.
    """
    return collect_garbage(Settings(**settings).open_reader(None if store is None else os.fspath(store)), dry_run, wait)


def terms(
    ref: RefLike,
    *,
    licence: str | None = None,
    purposes: str | Iterable[str] | None = None,
    expires: str | date | None = None,
    personal: str | Iterable[str] | None = None,
    reason: str = "",
    single_writer: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> dict[str, dict[str, Any]]:
    """Get or set the terms of use of a name. None leaves a term unchanged, and an empty value removes it.

    Args:
        ref: The name. It may include a version if no term is set.
        licence: The licence, as text.
        purposes: The purposes for which the data may be read.
        expires: The date on which reading ends.
        personal: The columns that hold personal data.
        reason: The reason to record in the audit trail.
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **settings: See `SettingsKeywords`.

    Returns:
        All terms that apply to `ref`, including inherited ones, by the name that they were set on.

    Raises:
        InvalidArgument: A value is invalid, or terms are set on a reference with a version.
        NotFound: No version matches the reference.
    """
    target, objects = Settings(**settings).connect(ref)
    return update_terms(objects, target, licence, purposes, expires, personal, reason, single_writer)


def audit(ref: RefLike, **settings: Unpack[SettingsKeywords]) -> list[dict[str, Any]]:
    """List the changes, recorded reads and training runs of a name, oldest first.

    Args:
        ref: The name, optionally with a version.
        **settings: See `SettingsKeywords`.

    Returns:
        A dict for each event, with `time`, `author`, `action`, `name`, `version` and the fields of its action.

    Raises:
        NotFound: No version matches the reference.
    """
    target, objects = Settings(**settings).connect(ref)
    return read_audit_trail(objects.store, target)


def lineage(
    ref: RefLike, *, up: bool = True, down: bool = True, depth: int | None = None, **settings: Unpack[SettingsKeywords]
) -> dict[str, Any]:
    """Trace what a version was made from, and what was made from it.

    Args:
        ref: The version, such as `pets` or `pets@1.2.0`.
        up: Follow inputs.
        down: Follow derived versions and training runs.
        depth: The maximum number of edges from `ref`. By default there is no limit.
        **settings: See `SettingsKeywords`.

    Returns:
        A graph, as a dict with `nodes` and `edges`.

    Raises:
        InvalidArgument: `depth` is negative.
        NotFound: No version matches the reference.
    """
    if depth is not None and depth < 0:
        raise InvalidArgument(f"`depth` must be at least 0, got {depth}")
    target, objects = Settings(**settings).connect(ref)
    return trace_lineage(objects.store, target, up, down, depth)


def record_run(
    model: str, inputs: Any, details: Mapping[str, Any] | None = None, **settings: Unpack[SettingsKeywords]
) -> str:
    """Record that a model was trained on some versions, with the current state of each stream among them.

    Args:
        model: The model's name.
        inputs: Datasets, streams, loaders or pinned references, singly or in a list.
        details: Any values that JSON can represent, such as hyperparameters.
        **settings: See `SettingsKeywords`.

    Returns:
        The ID of the run.

    Raises:
        InvalidArgument: `inputs` is empty, or has a reference that is not pinned.
        NotFound: No version matches the reference.
    """
    items = list_run_inputs(inputs)
    return record_training_run(
        model, resolve_run_inputs(items, Settings(**settings)), details or {}, save_streams(items)
    )


def trace(
    state: Mapping[str, Any],
    *,
    step: int | None = None,
    key: Any = None,
    epoch: int | None = None,
    drop_last: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> "pa.Table | list[int]":
    """List the rows of a step, or the steps of a row, in the run that saved a stream's state.

    Args:
        state: A result of `state_dict()`.
        step: The optimizer step whose rows to list.
        key: The key of the row whose steps to find.
        epoch: The epoch's number. The default is the state's epoch.
        drop_last: Whether the run passed `drop_last=True`, which affects the last steps of an epoch.
        **settings: See `SettingsKeywords`. A state names no store.

    Returns:
        What `Stream.get_step_rows` returns for `step`, or `Stream.find_row_steps` for `key`.

    Raises:
        InvalidArgument: The state is malformed, or the epoch has no such step.
        NotFound: The store lacks a version of the state, or no source has the key.
    """
    from mldpfs.stream.provenance.saved_runs import trace_state  # slow to import

    return trace_state(state, step, key, epoch, drop_last, Settings(**settings))
