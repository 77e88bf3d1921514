"""Validates and sets the terms of use of a name."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import date
from typing import Any

from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import InvalidArgument, format_values
from mldpfs.spec.refs import Ref
from mldpfs.spec.terms import parse_expiry, validate_names, validate_text
from mldpfs.versions.access.cache_eviction import load_table
from mldpfs.versions.access.policy import AccessPolicy
from mldpfs.versions.commit.lifecycle import Lifecycle
from mldpfs.versions.log.history import History
from mldpfs.versions.log.offline_cache import read_log
from mldpfs.versions.log.store_histories import read_histories


def update_terms(
    objects: ObjectReader,
    target: Ref,
    licence: str | None,
    purposes: str | Iterable[str] | None,
    expires: str | date | None,
    personal: str | Iterable[str] | None,
    reason: str,
    single_writer: bool,
) -> dict[str, dict[str, Any]]:
    """Set the terms that are not None, and return all terms that apply to `target`, as `mldpfs.terms` does."""
    history = History(read_log(objects, target)[0].entries)
    matching = history.list_versions(target.version)
    record = history.get_newest(target.version) or (matching[-1] if matching else history.resolve(target))
    changes: dict[str, Any] = {}
    if licence is not None:
        changes["licence"] = validate_text(licence, "a licence") or None
    if purposes is not None:
        changes["purposes"] = validate_names(purposes, "a purpose")
    if expires is not None:
        changes["expires"] = parse_expiry(expires) if expires else None
    if personal is not None:
        changes["personal"] = validate_names(personal, "a column's name")
        unknown_columns = set(changes["personal"]) - set(history.terms.personal)
        for version in reversed(history.list_versions()):
            if not unknown_columns:
                break
            unknown_columns -= set(load_table(objects, version).manifest.schema.names)
        if unknown_columns:
            raise InvalidArgument(
                f"no version of {target.full_name} has the column {format_values(sorted(unknown_columns))}"
            )
    if changes:
        if target.version:
            raise InvalidArgument(f"terms cover every version: set them on {replace(target, version=())}")
        Lifecycle(target, objects, reason, single_writer).set_terms(changes)
    names = [target.full_name, *(name for name in record.entry.get("inherits", ()) if "/" not in name)]
    policy = AccessPolicy(replace(target, version=tuple(record.version)), read_histories(objects.store, names), None)
    return {name: terms.to_dict() for name, terms in policy.terms.items()}
