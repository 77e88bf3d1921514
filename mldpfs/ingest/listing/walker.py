"""Walks local directories, handling symbolic links, special files and excluded directories."""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from mldpfs.errors import BadData
from mldpfs.external.file_info import format_local_version
from mldpfs.ingest.listing.exclusions import Exclusions

FILE_MODE, EXECUTABLE_MODE, DIRECTORY_MODE = 0o100644, 0o100755, 0o040755

ListingEntry = tuple[str, int, str, int]  # the path under the root, size, version and mode

_FINE_TICK_SECONDS = 0.02  # the kernel's clock for timestamps ticks at least 100 times a second
_COARSE_TICK_SECONDS = 2.0  # FAT's
_CLOCK_SKEW_SECONDS = 60


class DirectoryWalker:
    """Lists the local files of one import."""

    def __init__(
        self, sources: Sequence[str], excluded_directories: Sequence[str], follow_links: bool, exclusions: Exclusions
    ) -> None:
        self._exclusions = exclusions
        self._source_prefixes = tuple(_with_trailing_slash(os.path.realpath(source)) for source in sources)
        self._excluded_directories = {os.path.realpath(directory) for directory in excluded_directories}
        self._follow_links = follow_links
        self._tick_seconds = 0.0
        self._recent_threshold = time.time() - _CLOCK_SKEW_SECONDS

    def walk(self, root: str, should_include: Callable[[str, bool], bool]) -> Iterator[ListingEntry]:
        """Yield the files and empty directories under `root` that `should_include(path, is_directory)` accepts."""
        # Each directory is stacked with the real paths of itself and its ancestors.
        stack: list[tuple[str, tuple[str, ...]]] = [("", (os.path.realpath(root),))]
        while stack:
            prefix, ancestors = stack.pop()
            is_empty = True
            # Scan through a descriptor, so that the kernel does not resolve the whole path for each file.
            descriptor = os.open(_with_trailing_slash(root) + prefix, os.O_RDONLY | os.O_DIRECTORY)
            try:
                with os.scandir(descriptor) as entries:
                    for entry in entries:
                        path = prefix + entry.name
                        if self._exclusions.should_skip(
                            path, entry.is_dir(follow_symlinks=False) or _is_link_to_directory(entry)
                        ):
                            continue
                        if entry.is_file(follow_symlinks=False):
                            is_empty = False
                            if should_include(path, False):
                                yield self.build_entry(path, entry.stat())
                        elif not (should_include(path, True) or should_include(path, False)):
                            is_empty = False
                        elif real_path := self._resolve_entry(_with_trailing_slash(root) + path, entry, ancestors):
                            is_empty = False
                            if entry.is_dir():
                                stack.append((path + "/", (*ancestors, real_path)))
                            elif should_include(path, False):
                                yield self.build_entry(path, entry.stat())
            finally:
                os.close(descriptor)
            if is_empty and prefix:
                yield prefix[:-1], 0, "", DIRECTORY_MODE

    def build_entry(self, path: str, status: os.stat_result) -> ListingEntry:
        """Return the entry for a regular file, and track the timestamp resolution if it changed recently."""
        if not stat.S_ISREG(status.st_mode):
            raise BadData(f"{path} is a socket, pipe or device, which cannot be imported: move it out of the source")
        if status.st_ctime > self._recent_threshold:
            self._tick_seconds = max(
                self._tick_seconds, _FINE_TICK_SECONDS if status.st_ctime_ns % 10**9 else _COARSE_TICK_SECONDS
            )
        return (
            path,
            status.st_size,
            format_local_version(status),
            EXECUTABLE_MODE if status.st_mode & stat.S_IXUSR else FILE_MODE,
        )

    def wait_for_timestamp_tick(self) -> None:
        """Sleep for one tick of the filesystem's clock, so that any later write changes a listed file's version."""
        time.sleep(self._tick_seconds)

    def _resolve_entry(self, display_path: str, entry: os.DirEntry[str], ancestors: tuple[str, ...]) -> str | None:
        """Return the real path of `entry`, or None to skip it. Raise BadData for an invalid symbolic link."""
        real_path = _with_trailing_slash(ancestors[-1]) + entry.name
        if not entry.is_symlink():
            return None if real_path in self._excluded_directories else real_path
        try:
            real_path = os.path.realpath(real_path, strict=True)
        except OSError as error:
            problem = "circular" if error.errno == errno.ELOOP else "broken"
            raise BadData(
                f"{display_path} is a {problem} symbolic link ({error.strerror}): fix it or remove it"
            ) from None
        if any(_with_trailing_slash(directory).startswith(_with_trailing_slash(real_path)) for directory in ancestors):
            raise BadData(f"{display_path} is a circular symbolic link, to a parent directory: remove it")
        if not (self._follow_links or _with_trailing_slash(real_path).startswith(self._source_prefixes)):
            raise BadData(
                f"{display_path} is a symbolic link to {real_path}, outside the sources, and could publish a secret: "
                "remove it, or pass `follow_links=True`"
            )
        excluded_prefixes = (
            _with_trailing_slash(directory)
            for directory in self._excluded_directories
            if not any(root.startswith(_with_trailing_slash(directory)) for root in self._source_prefixes)
        )
        return None if _with_trailing_slash(real_path).startswith(tuple(excluded_prefixes)) else real_path


def _is_link_to_directory(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):  # a circular link is reported only if it is not skipped
        return entry.is_symlink() and entry.is_dir()
    return False


def _with_trailing_slash(path: str) -> str:
    return path.rstrip("/") + "/"
