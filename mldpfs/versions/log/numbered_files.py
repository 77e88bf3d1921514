"""Directories of create-only files that are numbered from 1 without gaps, so that a point read finds their end."""

import re

from mldpfs.store.base import Store

_FILE_NAME = re.compile(r"[0-9]{10}")


def format_numbered_path(directory: str, number: int) -> str:
    return f"{directory}/{number:010}"


def list_numbered_files(store: Store, directory: str, confirm_end: bool) -> dict[int, int]:
    """Return the size in bytes of each file in `directory`, by number.

    With `confirm_end`, also request the files after the last listed one until the store reports one as missing. The
    result is then complete even if the listing was empty or truncated.
    """
    sizes = {int(file.name): file.size for file in store.list_directory(directory) if _FILE_NAME.fullmatch(file.name)}
    next_number = max(sizes, default=0) + 1
    while confirm_end and (size := store.get_size(format_numbered_path(directory, next_number))) is not None:
        sizes[next_number] = size
        next_number += 1
    return sizes
