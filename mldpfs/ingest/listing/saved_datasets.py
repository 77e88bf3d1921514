"""The Arrow files in a Hugging Face dataset's directory that are not its rows."""

import json
import logging
import re
from collections.abc import Iterable
from contextlib import suppress

from mldpfs.errors import AccessDenied, BadData, format_values
from mldpfs.external.reader import ExternalFileReader

log = logging.getLogger("mldpfs")

_CACHE_FILE = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")
_SAVED_FILE = re.compile(r"(cache-.*|data-\d+-of-\d+|dataset)\.arrow")


def find_stale_arrow_files(outside: ExternalFileReader, urls: Iterable[str]) -> set[str]:
    """Return the `urls` that `Dataset.map` cached, or that the `state.json` of `save_to_disk` does not list."""
    arrow_files = [(url, *url.rpartition("/")[::2]) for url in urls if url.endswith(".arrow")]
    directories = {directory for _, directory, name in arrow_files if _SAVED_FILE.fullmatch(name)}
    listed = {directory: _read_data_file_names(outside, directory) for directory in directories}
    stale = set()
    for url, directory, name in arrow_files:
        names = listed.get(directory)
        if _CACHE_FILE.fullmatch(name) if names is None else name not in names:
            stale.add(url)
    if stale:
        examples = format_values(sorted(stale), 3)
        log.warning("skipped %d Arrow file(s) that are not rows of the Hugging Face dataset: %s", len(stale), examples)
    return stale


def _read_data_file_names(outside: ExternalFileReader, directory: str) -> set[str] | None:
    state_file = None
    with suppress(AccessDenied):  # S3 denies access to a missing key without ListBucket
        state_file = outside.stat_file(f"{directory}/state.json")
    if state_file is None:
        return None
    try:
        state = json.loads(bytes(outside.read(state_file, 0, state_file.size)))
        return {entry["filename"] for entry in state["_data_files"]} if "_data_files" in state else None
    except (ValueError, KeyError, TypeError) as error:
        raise BadData(
            f"{state_file.url} does not list the dataset's files ({error}): save the dataset again"
        ) from error
