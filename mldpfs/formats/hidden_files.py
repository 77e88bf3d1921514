"""Names of the files that tools create in data directories, which every import skips."""

_SKIPPED_NAMES = frozenset({".git", ".env", ".DS_Store", "__MACOSX", "Thumbs.db", ".ipynb_checkpoints"})
_APPLE_DOUBLE_PREFIX = "._"


def is_skipped_name(name: str) -> bool:
    """Return whether a file or directory called `name` is skipped unless `include_hidden` is set."""
    return name in _SKIPPED_NAMES or name.startswith(_APPLE_DOUBLE_PREFIX)
