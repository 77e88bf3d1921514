"""The status and inherited terms of the versions that a new version is derived from."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from mldpfs.errors import Conflict, InvalidArgument
from mldpfs.runtime.pools import map_all
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.store.base import Store
from mldpfs.versions.log.history import History, VersionRecord
from mldpfs.versions.log.log import Log
from mldpfs.versions.settings import Settings


def make_relative_ref(ref: RefLike, store: str | None) -> Ref:
    """Return the pinned `ref`, without its store if that is `store`, so that the store can be moved."""
    parsed = Ref.parse(ref)
    if not parsed.pinned:
        raise InvalidArgument(f"{parsed} is not a pinned reference: pin it with `mldpfs resolve`")
    return replace(parsed, store=None) if parsed.store == store else parsed


class UpstreamLogs:
    """The current logs of a new version's pins and inputs, and of a part's dataset.

    They are read after the publisher's claim, so a version that is live here keeps its objects until the commit.
    """

    def __init__(self, target: Ref, store: Store, settings: Settings, refs: Iterable[Ref]) -> None:
        self._target = target
        self._store = store
        self._settings = settings
        self._histories: dict[str, History] = {}
        refs = list(refs)
        names = [_format_name(ref) for ref in refs]
        if target.part:
            names.append(target.name)
        self._read(names)
        self._inherited: dict[str, Any] = {}
        for ref in refs:
            record = self._histories[_format_name(ref)].resolve(replace(ref, store=ref.store or store.url))
            if not record.is_live:
                raise Conflict(f"{ref} was purged during the publish of {target}, and nothing was published: run again")
            for name, terms in record.entry.get("inherits", {}).items():
                upstream_ref = replace(Ref.parse(name), store=Ref.parse(name).store or ref.store)
                self._inherited[str(upstream_ref).removeprefix(f"{store.url}/")] = terms
        if target.part and (dataset := self._histories[target.name].get_newest()):
            self._inherited.update(dataset.entry.get("inherits", {}))

    @property
    def dataset_history(self) -> History:
        """The history of a part's dataset. It is empty if the new version is not a part."""
        return self._histories[self._target.name] if self._target.part else History([])

    def collect_inherited_terms(self, previous: VersionRecord | None) -> dict[str, Any]:
        """Return the current terms of every other name that governs the new version, by name."""
        recorded_terms = {**(previous.entry.get("inherits", {}) if previous else {}), **self._inherited}
        self._read(name for name in recorded_terms if "/" not in name)
        current_terms = {name: history.terms.to_dict() for name, history in self._histories.items() if history.records}
        return {
            name: terms
            for name, terms in sorted((recorded_terms | current_terms).items())
            if name != self._target.full_name
        }

    def _read(self, names: Iterable[str]) -> None:
        """Read the histories of the `names` that have not been read yet."""

        def read(name: str) -> History:
            ref = Ref.parse(name)
            store = self._settings.open_reader(ref.store).store if ref.store else self._store
            return History(Log(store, ref.full_name).refresh(confirm_end=True).entries)

        unread = list(dict.fromkeys(name for name in names if name not in self._histories))
        self._histories.update(zip(unread, map_all("objects", read, unread), strict=True))


def _format_name(ref: Ref) -> str:
    """Return `ref` as text, without its version."""
    return str(replace(ref, version=()))
