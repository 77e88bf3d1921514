"""The pinned versions that an annotation, a split or a package is made from."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from mldpfs.errors import InvalidArgument
from mldpfs.runtime.pools import map_all
from mldpfs.spec.manifest import Manifest
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.table.query.view import SELECTIVITY_KEY
from mldpfs.table.storage.table import Table
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.settings import Settings

# Keys of a manifest's `meta`.
MADE_ON_KEY = "made_on"  # the dataset version that a part's rows are aligned with
COMPUTED_FROM_KEY = "computed_from"  # the inputs of a part's `map` results
RULE_KEY = "rule"  # of a split
RECIPE_KEY = "recipe"  # of a package


class Member(NamedTuple):
    """A pinned reference and its table."""

    ref: Ref
    table: Table

    @classmethod
    def open(cls, ref: RefLike, settings: Settings) -> "Member":
        pinned = ResolvedVersion(ref, settings)
        return cls(pinned.ref, pinned.table)

    @classmethod
    def open_all(cls, refs: Iterable[RefLike], settings: Settings) -> list["Member"]:
        return map_all("blocks", lambda ref: cls.open(ref, settings), refs)

    @property
    def name(self) -> str:
        """The pinned reference without the store, whose URL may change."""
        return str(replace(self.ref, store=None))


def copy_description(base: Table | None, manifest: Manifest) -> Manifest:
    """Return `manifest` with the metadata of `base` that belongs to the name, such as the description and tags."""
    base_meta = {} if base is None else base.manifest.meta
    inherited = {
        name: value
        for name, value in base_meta.items()
        if name not in (MADE_ON_KEY, COMPUTED_FROM_KEY, RULE_KEY, RECIPE_KEY, SELECTIVITY_KEY)
    }
    return replace(manifest, meta=inherited | manifest.meta)


def apply_default_store(ref: RefLike, other: Ref) -> Ref:
    """Return `ref`, in the store of `other` unless it names a store itself."""
    parsed = Ref.parse(ref)
    return replace(parsed, store=parsed.store or other.store)


def open_dataset_of_part(part: Ref, settings: Settings, version: RefLike | None = None) -> Member:
    """Open the dataset that `part` belongs to: the given `version`, or else the newest."""
    if part.part is None:
        raise InvalidArgument(
            f"an annotation or a split must be named DATASET:PART, such as {part.name}:labels, got {part.name!r}"
        )
    dataset = Member.open(
        Ref(part.store, part.name) if version is None else apply_default_store(version, part), settings
    )
    if (dataset.ref.store, dataset.ref.full_name) != (part.store, part.name):
        raise InvalidArgument(f"{part} is part of {Ref(part.store, part.name)}, not of {dataset.ref}")
    if recipe := dataset.table.manifest.meta.get(RECIPE_KEY):
        raise InvalidArgument(f"{dataset.ref} is a package: annotate or split its dataset, {recipe['dataset']}")
    return dataset
