"""The paths that an import skips: hidden files, and those that `exclude` matches."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

from mldpfs.errors import InvalidArgument, format_values
from mldpfs.formats.hidden_files import is_skipped_name

log = logging.getLogger("mldpfs")

_HIDDEN = "as hidden (`include_hidden=True` keeps them)"
_EXCLUDED = "for matching `exclude=`"
_MAX_EXAMPLE_COUNT = 3


class Exclusions:
    """Decides which paths to skip, and counts them. A skipped directory counts once.

    As in .gitignore, a glob without a slash matches a name at any depth, any other matches from the source's root,
    and a final slash restricts it to directories.
    """

    def __init__(self, globs: Sequence[str] = (), include_hidden: bool = False) -> None:
        self.include_hidden = include_hidden
        self._globs = [(_split_glob(glob), glob.endswith("/")) for glob in globs]
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = {_HIDDEN: [], _EXCLUDED: []}
        self._is_directory_skipped: dict[tuple[str, str], bool] = {}

    @property
    def skipped_count(self) -> int:
        return self._counts.total()

    def should_skip(self, path: str, is_directory: bool, keep_hidden: bool = False) -> bool:
        """Return whether to skip `path`, given that no directory above it is skipped."""
        if is_skipped_name(path.rpartition("/")[2]) and not (self.include_hidden or keep_hidden):
            reason = _HIDDEN
        elif self._globs and self._matches_globs(path, is_directory):
            reason = _EXCLUDED
        else:
            return False
        self._counts[reason] += 1
        if self._counts[reason] <= _MAX_EXAMPLE_COUNT:
            self._examples[reason].append(path)
        return True

    def should_skip_listed(self, root: str, path: str, is_directory: bool) -> bool:
        """Return whether to skip `path` from a flat listing of `root`, for its own name or a directory's above it."""
        end = 0
        while end := (path + "/" if is_directory else path).find("/", end) + 1:
            directory = path[: end - 1]
            if (root, directory) not in self._is_directory_skipped:
                self._is_directory_skipped[root, directory] = self.should_skip(directory, True)
            if self._is_directory_skipped[root, directory]:
                return True
        return not is_directory and self.should_skip(path, False)

    def describe_skipped(self) -> list[str]:
        return [
            f"skipped {count:,} file(s) or directories {reason}, such as {format_values(self._examples[reason])}"
            for reason, count in self._counts.items()
        ]

    def log_skipped(self) -> None:
        for description in self.describe_skipped():
            log.warning("%s", description)

    def _matches_globs(self, path: str, is_directory: bool) -> bool:
        names = unicodedata.normalize("NFC", path).split("/")
        return any(
            _matches_names(parts, names)
            for parts, needs_directory in self._globs
            if is_directory or not needs_directory
        )


def _split_glob(glob: str) -> list[str]:
    """Return one glob for each path component, where `**` stands for any number of components."""
    normalized = unicodedata.normalize("NFC", glob).replace("[^", "[!").rstrip("/")
    parts = [part for part in normalized.split("/") if part not in ("", ".")]
    if not parts or ".." in parts:
        raise InvalidArgument(f"`exclude` must be a glob below the source, such as '*.tmp' or 'raw/old', got {glob!r}")
    return parts if "/" in normalized else ["**", *parts]


def _matches_names(parts: Sequence[str], names: Sequence[str]) -> bool:
    consumed_counts = {0}
    for part in parts:
        if part == "**":
            consumed_counts = set(range(min(consumed_counts), len(names) + 1))
        else:
            consumed_counts = {
                count + 1 for count in consumed_counts if count < len(names) and fnmatchcase(names[count], part)
            }
        if not consumed_counts:
            return False
    return len(names) in consumed_counts
