"""Cache entries that do not fit on disk, shared in memory between the processes of one user.

The workers of a rank read the same blocks at the same time. Without this, each would download and hold its own copy
of every block that a full cache rejects. An entry is a memfd of the process that downloaded it, and a symbolic link to
that descriptor under /proc names it. The kernel frees it with its last mapping, so a killed process leaks only a link.
"""

import os
import resource
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from mldpfs.arrow.arrays import Bytes, BytesLike
from mldpfs.cache.mmap_files import map_file
from mldpfs.runtime.memory import map_descriptor

_MAX_DESCRIPTOR_FRACTION = 0.5  # of RLIMIT_NOFILE: the rest is left to the program


class OverflowEntries:
    """The in-memory entries that the links in one directory name. Without memfd and /proc there are none."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._has_removed_stale_links = False

    def get(self, key: str, is_intact: Callable[[Bytes], bool]) -> Bytes | None:
        """Return a mapping of the entry if a running process has it and `is_intact` accepts it, or else None."""
        link = self._directory / key
        with suppress(OSError):
            # The link's process may have ended, and another may have its id.
            if os.readlink(os.readlink(link)) == _get_memfd_path(key):
                # The descriptor may have another key's entry by now, so verification is recorded per link.
                return map_file(str(link), is_intact)
        return None

    def create(self, key: str, contents: Iterable[BytesLike]) -> Bytes | None:
        """Store `contents`, and return a mapping. Other processes can open the entry while that is referenced."""
        if not hasattr(os, "memfd_create"):
            return None
        self._remove_stale_links()
        descriptor, link = os.memfd_create(f"mldpfs-{key}"), self._directory / key
        entry = None
        try:
            if descriptor < _MAX_DESCRIPTOR_FRACTION * resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
                with open(descriptor, "wb", closefd=False) as file:
                    file.writelines(contents)  # type: ignore[arg-type]
                link.unlink(missing_ok=True)
                link.symlink_to(_get_descriptor_path(descriptor))
                entry = map_descriptor(descriptor, os.fstat(descriptor).st_size)
        finally:
            if entry is None:
                os.close(descriptor)
        if entry is not None:
            weakref.finalize(entry, _close_entry, descriptor, link)
        return entry

    def _remove_stale_links(self) -> None:
        """Create the directory, and remove the links that killed processes left. This runs once."""
        if not self._has_removed_stale_links:
            self._directory.mkdir(exist_ok=True)
            self._has_removed_stale_links = True
            for link in self._directory.iterdir():
                if not os.path.exists(link):
                    link.unlink(missing_ok=True)


def _get_descriptor_path(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _get_memfd_path(key: str) -> str:
    return f"/memfd:mldpfs-{key} (deleted)"


def _close_entry(descriptor: int, link: Path) -> None:
    """Close the descriptor of an entry. Remove its link, unless that names another process, such as the parent."""
    with suppress(OSError):
        if os.readlink(link) == _get_descriptor_path(descriptor):
            link.unlink()
    os.close(descriptor)
