"""gokart: a task parameter that specifies what to read, and a target that publishes a task's output."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import pyarrow as pa
from gokart import TaskOnKart
from gokart.target import TargetOnKart
from luigi.task import flatten
from typing_extensions import Unpack

from mldpfs.api.dataset import Dataset
from mldpfs.catalog.dataset_writer import commit_rows, write_rows
from mldpfs.errors import InvalidArgument, NotFound, NotPermitted
from mldpfs.formats.python.data import convert_to_tables
from mldpfs.pipelines.version_digest import get_manifest_digest, open_verified
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.commit.publisher import open_publisher
from mldpfs.versions.settings import Settings
from mldpfs.versions.settings_keywords import SettingsKeywords


@dataclass(frozen=True, init=False)
class Read:
    """An immutable selection of columns and rows from a version, which is pinned on construction.

    Args:
        ref: The version to read.
        columns: Names of the columns to read. By default, all columns.
        where: SQL condition that selects rows.
        split: Name of the split to read.
        digest: The manifest digest of a pinned `ref`. If it is given, the store is not contacted.
        **settings: See `SettingsKeywords`. They do not affect equality or the task's id.

    Raises:
        InvalidArgument: `columns` is a string.
        NotFound: The version does not exist.
    """

    ref: str
    digest: str
    columns: tuple[str, ...] | None
    where: str | None
    split: str | None
    settings: SettingsKeywords = field(compare=False, repr=False)

    def __init__(
        self,
        ref: RefLike,
        columns: Sequence[str] | None = None,
        where: str | None = None,
        split: str | None = None,
        *,
        digest: str | None = None,
        **settings: Unpack[SettingsKeywords],
    ) -> None:
        if isinstance(columns, str):
            raise InvalidArgument(f"`columns=` must be a list of names, not the string {columns!r}: pass [{columns!r}]")
        if digest is None or not Ref.parse(ref).pinned:
            dataset = Dataset(ResolvedVersion(ref, Settings(**settings), metadata_only=True))
            ref, digest = dataset.ref, get_manifest_digest(dataset)
        columns = None if columns is None else tuple(columns)
        vars(self).update(ref=str(ref), digest=digest, columns=columns, where=where, split=split, settings=settings)

    def gokart_serialize(self) -> str:
        """Return the JSON text that gokart hashes into the task's id."""
        selection = {"columns": self.columns, "where": self.where, "split": self.split}
        return json.dumps({"ref": self.ref, "digest": self.digest, **selection}, sort_keys=True)

    @classmethod
    def gokart_deserialize(cls, text: str) -> "Read":
        """Parse the value of a task parameter.

        Args:
            text: The result of `gokart_serialize`, or a plain reference as typed on a command line.

        Returns:
            The selection, with default settings.
        """
        return cls(**json.loads(text)) if text.startswith("{") else cls(text)

    def open(self) -> Dataset:
        """Open the whole version, ignoring the selection.

        Returns:
            The pinned version.

        Raises:
            Conflict: The reference now identifies different rows, because the store was recreated.
        """
        return open_verified(self.ref, self.digest, **self.settings)

    def to_arrow(self) -> pa.Table:
        """Return the selected rows and columns as an Arrow table."""
        return self.open().to_arrow(self.columns, self.where, self.split)

    def to_pandas(self) -> Any:
        """Return the selected rows and columns as a pandas DataFrame."""
        return self.to_arrow().to_pandas()

    @property
    def options(self) -> dict[str, Any]:
        """The selection and settings as keywords, for `Stream(read.ref, **read.options)` and the loaders."""
        return {"columns": self.columns, "where": self.where, "split": self.split, **self.settings}


class VersionTarget(TargetOnKart):  # type: ignore[misc]
    """A gokart target that publishes a version when it is dumped, and opens that version when it is loaded.

    A marker file in gokart's workspace records the task's version. Removing the target removes only the marker.

    Args:
        task: The task whose output this is.
        ref: The name to publish to.
        key: Name of the key column.
        **settings: See `SettingsKeywords`.
    """

    def __init__(
        self, task: TaskOnKart, ref: RefLike, key: str | None = None, **settings: Unpack[SettingsKeywords]
    ) -> None:
        self._task = task
        self._key = key
        self._settings = settings
        self._ref = Settings(**settings).connect(ref)[0]
        self._marker = task.make_target(f"mldpfs/{self._ref.name}/{type(task).__name__}.txt")

    def _read_marker(self) -> Read:
        """Return the version that the marker file records."""
        return Read(**json.loads(self._marker._load()[0]), **self._settings)

    def _exists(self) -> bool:
        """Return whether the marker names a version of this target that is still readable and unchanged."""
        if not self._marker.exists():
            return False
        recorded = self._read_marker()
        try:
            dataset = Dataset(ResolvedVersion(recorded.ref, Settings(**self._settings), metadata_only=True))
        except (NotFound, NotPermitted):
            return False
        return replace(dataset.ref, version=()) == self._ref and get_manifest_digest(dataset) == recorded.digest

    def _load(self) -> Dataset:
        return self._read_marker().open()

    def _dump(self, obj: Any, task_params: dict[str, str] | None = None, **_: Any) -> None:
        """Publish `obj` with the task's parameters and inputs as lineage, and write the marker."""
        task = self._task
        lineage = {
            "name": task.get_task_family(),
            "id": task.make_unique_id(),
            "parameters": task_params or task.to_str_params(only_significant=True, only_public=True),
        }
        with open_publisher(
            self._ref, Settings(**self._settings), message=f"{lineage['name']} {lineage['id']}"
        ) as publisher:
            manifest = write_rows(publisher, *convert_to_tables(obj), self._key, append=False)
            ref = commit_rows(publisher, manifest, append=False, inputs=_collect_input_refs(task, set()), task=lineage)
        self._marker._dump(Read(ref, **self._settings).gokart_serialize())

    def _remove(self) -> None:
        self._marker._remove()

    def _get_task_lock_params(self) -> Any:
        return self._marker._get_task_lock_params()

    def _last_modification_time(self) -> datetime:
        time: datetime = self._marker.last_modification_time()
        return time

    def _path(self) -> str:
        return str(self._marker.path())


def _collect_input_refs(task: Any, visited_task_ids: set[str]) -> list[str]:
    """Return the versions that `task` reads, following its dependencies until one publishes a version."""
    refs = [value.ref for value in task.param_kwargs.values() if isinstance(value, Read)]
    for dependency in flatten(task.requires()):
        if dependency.task_id not in visited_task_ids:
            visited_task_ids.add(dependency.task_id)
            published = [
                target._read_marker().ref
                for target in flatten(dependency.output())
                if isinstance(target, VersionTarget)
            ]
            refs += published or _collect_input_refs(dependency, visited_task_ids)
    return refs
