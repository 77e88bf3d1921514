"""Reading the logs of many names at once."""

from collections.abc import Iterable
from dataclasses import replace

from mldpfs.errors import Corrupt
from mldpfs.runtime.pools import map_all
from mldpfs.spec.refs import Ref
from mldpfs.store.base import Store
from mldpfs.store.local import LocalStore
from mldpfs.versions.log.history import History, VersionRecord
from mldpfs.versions.log.log import LOGS_DIRECTORY, Log, get_name_directory, list_names
from mldpfs.versions.log.name_registry import read_registered_names


def read_histories(store: Store, names: Iterable[str] | None = None) -> dict[str, History]:
    """Return the histories of `names`, or of all names in the store. Names without versions are omitted."""
    names = list_names(store) if names is None else list(names)
    histories = map_all("objects", lambda name: History(Log(store, name).refresh().entries), names)
    return {name: history for name, history in zip(names, histories, strict=True) if history.records}


def read_confirmed_histories(store: Store) -> dict[str, History]:
    """Return the history of every name that has versions, for operations that delete data."""
    return {name: History(log.entries) for name, log in read_confirmed_logs(store).items() if _has_versions(log)}


def read_confirmed_logs(store: Store) -> dict[str, Log]:
    """Return the log of every listed or registered name, each with its end confirmed by a point read."""
    listed_names = set(list_names(store))
    names = sorted(listed_names | read_registered_names(store))
    logs = map_all("objects", lambda name: Log(store, name).refresh(confirm_end=True), names)
    for log in logs:
        # Only a directory store has empty directories: a publisher that is killed in its first commit leaves one.
        if log.name in listed_names and not log.entries and not isinstance(store, LocalStore):
            raise Corrupt(
                f"{store.url} lists {get_name_directory(LOGS_DIRECTORY, log.name)}/ but returns no log entry in it, "
                "so nothing is deleted: "
                "check the endpoint and run again, or remove that directory if it holds no log"
            )
    return dict(zip(names, logs, strict=True))


def _has_versions(log: Log) -> bool:
    return any(entry["op"] == "publish" for entry in log.entries)


def make_version_ref(name: str, record: VersionRecord, store: str | None = None) -> Ref:
    """Return the pinned reference to a version of `name`."""
    return replace(Ref.parse(name), store=store, version=tuple(record.version))


def find_pinning_packages(histories: dict[str, History], versions: Iterable[Ref]) -> list[Ref]:
    """Return the live packages that pin any of `versions`, directly or through a package. References have no store."""
    affected, pinning_packages = set(versions), []
    packages = [
        (make_version_ref(name, record), record.pins)
        for name, history in histories.items()
        for record in history.list_versions()
        if record.role == "package"
    ]
    while new_packages := [ref for ref, pins in packages if ref not in affected and affected.intersection(pins)]:
        affected.update(new_packages)
        pinning_packages += new_packages
    return pinning_packages
