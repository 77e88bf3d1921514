"""Resolves the inputs of a training run to pinned references."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mldpfs.errors import InvalidArgument, NotFound, NotPermitted
from mldpfs.governance.lineage import RecordedStream
from mldpfs.spec.refs import Ref
from mldpfs.store.base import Store
from mldpfs.versions.log.history import History
from mldpfs.versions.log.offline_cache import read_log
from mldpfs.versions.settings import Settings


def resolve_run_inputs(inputs: list[Any], settings: Settings) -> list[tuple[Ref, Store]]:
    """Return the pinned reference and the store of each version in a result of `list_run_inputs`."""
    resolved = []
    for ref in (ref for item in inputs for ref in getattr(item, "refs", [item])):
        target, objects = settings.connect(ref)
        if not target.pinned:
            raise InvalidArgument(f"{ref} may have moved on since the run read it: give the stream or dataset itself")
        History(read_log(objects, target)[0].entries).resolve(target)
        resolved.append((target, objects.store))
    for ref in (ref for item in inputs if hasattr(item, "engine") for ref in _list_earlier_versions(item)):
        with suppress(NotFound, NotPermitted):  # a state names no store, and the version may be purged
            resolved += resolve_run_inputs([ref], settings)
    if not resolved:
        raise InvalidArgument("a run needs at least one input")
    return resolved


def _list_earlier_versions(stream: Any) -> list[Ref]:
    """Return the versions that a resume removed from a stream or replaced, in the store of its first source."""
    state = stream.state_dict()
    sources = state.get("plan", {}).get("sources", [])
    versions = [source["removed"]["version"] for source in sources if "removed" in source]
    versions += state.get("replaced_versions", [])
    return [replace(Ref.parse(version), store=stream.refs[0].store) for version in versions]


def save_streams(inputs: list[Any]) -> list[RecordedStream]:
    """Return the streams in a result of `list_run_inputs`, except those whose version the run also read otherwise."""
    streams = [item for item in inputs if hasattr(item, "engine")]
    other_names = {Ref.parse(item).full_name for item in inputs if not hasattr(item, "engine")}
    saved = [RecordedStream(stream.refs, stream.state_dict(), stream.engine.options.drop_last) for stream in streams]
    return [stream for stream in saved if other_names.isdisjoint(ref.full_name for ref in stream.refs)]


def list_run_inputs(inputs: Any) -> list[Any]:
    """Return the streams and the other references in a dataset, stream, loader or reference, or in a list of them."""
    if isinstance(inputs, str | os.PathLike | Ref) or (hasattr(inputs, "engine") and hasattr(inputs, "refs")):
        return [inputs]
    if isinstance(inputs, list | tuple | set):
        return [item for each in inputs for item in list_run_inputs(each)]
    for attribute in ("stream", "refs", "ref", "dataset"):  # a loader around a stream, a dataset, a DataLoader
        if hasattr(inputs, attribute):
            return list_run_inputs(getattr(inputs, attribute))
    raise InvalidArgument(f"a run's input is a dataset, a stream or a pinned reference, not a {type(inputs).__name__}")
