"""The name registry: a record of the store's names that does not depend on a listing of `logs/`."""

import json
import uuid
from collections.abc import Collection
from typing import TypedDict

import msgspec

from mldpfs.errors import Corrupt
from mldpfs.runtime.pools import map_all
from mldpfs.spec.json_validation import MAX_DOCUMENT_BYTES, load_document
from mldpfs.spec.refs import Ref
from mldpfs.store.base import Store
from mldpfs.versions.log.numbered_files import format_numbered_path, list_numbered_files

REGISTRY_DIRECTORY = "gc/names"


class _RegistryFile(TypedDict):
    """The key that readers require of a registry file."""

    names: list[str]


def register_names(store: Store, names: Collection[str]) -> None:
    """Append `names` to the registry. A name may be registered more than once."""
    body = json.dumps({"id": uuid.uuid4().hex, "names": sorted(names)}).encode()
    number = max(list_numbered_files(store, REGISTRY_DIRECTORY, confirm_end=True), default=0) + 1
    while not store.put_if_absent(format_numbered_path(REGISTRY_DIRECTORY, number), body):
        number += 1


def read_registered_names(store: Store) -> set[str]:
    """Return every registered name. A name whose first commit failed has no log."""

    def read_names(number: int) -> list[str]:
        path = format_numbered_path(REGISTRY_DIRECTORY, number)
        try:
            size = min(sizes.get(number, MAX_DOCUMENT_BYTES), MAX_DOCUMENT_BYTES + 1)
            document = msgspec.convert(load_document(store.read(path, 0, size).tobytes(), path), _RegistryFile)
            return [Ref.parse(name).full_name for name in document["names"]]
        except (FileNotFoundError, ValueError):
            raise Corrupt(
                f"{store.url}/{path} is missing or corrupt: restore it from a backup, "
                f"or delete {REGISTRY_DIRECTORY}/ while nobody publishes; gc rebuilds it"
            ) from None

    sizes = list_numbered_files(store, REGISTRY_DIRECTORY, confirm_end=True)
    numbers = range(1, max(sizes, default=0) + 1)
    return {name for names in map_all("requests", read_names, numbers) for name in names}
