"""Checks that a reference which a pipeline recorded still identifies the same rows."""

from typing_extensions import Unpack

from mldpfs.api.dataset import Dataset
from mldpfs.api.dataset import open as open_dataset
from mldpfs.errors import Conflict
from mldpfs.versions.settings_keywords import SettingsKeywords


def get_manifest_digest(dataset: Dataset) -> str:
    """Return the digest of the version's manifest, which identifies its content."""
    return str(dataset.pinned.record.manifest_id.digest)


def open_verified(ref: str, digest: str | None, **settings: Unpack[SettingsKeywords]) -> Dataset:
    """Open `ref`, and raise Conflict if `digest` is given and differs from that of its manifest.

    A store that was deleted and recreated reuses its version numbers for different rows.
    """
    dataset = open_dataset(ref, **settings)
    if digest not in (None, get_manifest_digest(dataset)):
        raise Conflict(f"{ref} no longer holds the rows that the pipeline recorded: rerun the step that published it")
    return dataset
