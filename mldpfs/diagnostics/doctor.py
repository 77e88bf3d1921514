"""`mldpfs doctor`: checks FUSE, the cache, credentials and the store. It prints no secret and leaves no file."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from typing_extensions import Unpack

from mldpfs.cache.disk import DiskCache
from mldpfs.errors import AccessDenied, MldpfsError
from mldpfs.fuse.checks import check_fuse
from mldpfs.spec.byte_sizes import format_size
from mldpfs.store.base import Store
from mldpfs.store.local import LocalStore
from mldpfs.store.retry import DOCTOR_HINT
from mldpfs.versions.commit.claims import acquire_claim
from mldpfs.versions.log.log import list_names
from mldpfs.versions.settings import Settings
from mldpfs.versions.settings_keywords import SettingsKeywords

_RETRY_TIMEOUT_SECONDS = 3
_SMALL_CACHE_BYTES = 1 << 30  # a shuffled stream uses 32 to 256 blocks at a time


class Finding(NamedTuple):
    """The result of one check, with the remedy unless `status` is "ok"."""

    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str = ""

    def to_dict(self) -> dict[str, str]:
        """Return the finding as `mldpfs doctor --json` prints it."""
        return {"check": self.check, "status": self.status, "detail": self.detail, "remedy": self.remedy}


def run_checks(**keywords: Unpack[SettingsKeywords]) -> list[Finding]:
    """Run every check with these settings. An error in one check becomes a finding, and the others still run."""
    settings = Settings(**keywords)
    checks: dict[str, Callable[[Settings], Iterator[Finding]]] = {
        "fuse": _check_fuse,
        "cache": _check_cache,
        "store": _check_store,
    }
    findings: list[Finding] = []
    for name, check in checks.items():
        try:
            findings.extend(check(settings))
        except (MldpfsError, OSError) as error:
            findings.append(Finding(name, "failed", str(error).replace(DOCTOR_HINT, "")))
    return findings


def _check_fuse(_: Settings) -> Iterator[Finding]:
    """Check that this user can mount. A failure is only a warning, because only `mount` needs FUSE."""
    try:
        check_fuse()
    except MldpfsError as error:
        yield Finding("fuse", "warning", str(error))
    else:
        yield Finding("fuse", "ok", "this user can mount")


def _check_cache(settings: Settings) -> Iterator[Finding]:
    """Check that the cache directory is writable, and that its size limit is adequate and fits on the disk."""
    cache = DiskCache(settings.cache_dir, settings.cache_size)
    remedy = "set MLDPFS_CACHE_DIR to a writable directory on a local disk"
    try:
        cache.prepare()
        with tempfile.TemporaryFile(dir=cache.root, buffering=0) as probe:
            probe.write(b"probe")
    except OSError as error:
        yield Finding("cache", "failed", f"{cache.directory} cannot be used ({error})", remedy)
        return
    used_bytes, free_bytes = cache.measure_usage()[1], shutil.disk_usage(cache.root).free
    detail = f"{cache.directory} holds {format_size(used_bytes)} of at most {format_size(cache.max_bytes)}"
    if cache.max_bytes > used_bytes + free_bytes:
        yield Finding(
            "cache", "warning", f"{detail}, but only {format_size(free_bytes)} is free", "lower MLDPFS_CACHE_SIZE"
        )
    elif cache.max_bytes < _SMALL_CACHE_BYTES:
        remedy = "raise MLDPFS_CACHE_SIZE, or free disk space"
        yield Finding("cache", "warning", f"{detail}, so data may be downloaded repeatedly", remedy)
    else:
        yield Finding("cache", "ok", detail)


def _check_store(settings: Settings) -> Iterator[Finding]:
    """Check the credentials, time a listing of the store, and check that it accepts a publish."""
    store = settings.open_reader().store.with_retry_timeout(_RETRY_TIMEOUT_SECONDS)
    if store.url.startswith(("s3://", "s3a://")):
        yield (credentials := _check_credentials(settings.storage_options or {}))
        if credentials.status == "failed":
            return
    if isinstance(store, LocalStore) and not os.path.isdir(store.url):
        yield _check_missing_directory(Path(store.url))
        return
    names = list_names(store)
    start = time.perf_counter()
    list_names(store)  # again, now that the client is connected
    location = f"{store.url} at {store.endpoint}" if store.endpoint else store.url
    milliseconds = 1000 * (time.perf_counter() - start)
    yield Finding("store", "ok", f"{location} lists {len(names):,} names in {milliseconds:.0f} ms")
    yield _check_publishing(store)


def _check_missing_directory(directory: Path) -> Finding:
    """Check that a local store that does not exist yet can be created."""
    ancestor = next(path for path in [directory, *directory.parents] if path.exists())
    if ancestor.is_dir() and os.access(ancestor, os.W_OK):
        return Finding("store", "ok", f"{directory} will be created by the first publish")
    return Finding(
        "store", "failed", f"{directory} cannot be created in {ancestor}", "set MLDPFS_STORE to a writable directory"
    )


def _check_publishing(store: Store) -> Finding:
    """Take and release a claim, which is the first step of every publish and tests create-only writes."""
    try:
        with acquire_claim(store, "doctor", single_writer=False):
            return Finding("publishing", "ok", "the store can be written, and creates files atomically")
    except AccessDenied:
        return Finding("publishing", "warning", "the store is read-only to you", "to publish, ask for write access")
    except LookupError as error:
        return Finding("publishing", "failed", str(error))
    except (MldpfsError, OSError) as error:
        return Finding("publishing", "warning", str(error))


def _check_credentials(storage_options: dict[str, Any]) -> Finding:
    """Check that botocore finds S3 credentials, and report their source."""
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

    from mldpfs.store.s3.config import resolve_s3_config  # slow to import

    remedy = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; for a public bucket, FSSPEC_S3_ANON=true"
    try:
        credentials = resolve_s3_config(storage_options).load_credentials()
        if credentials is None:
            return Finding("credentials", "ok", "anonymous")
        credentials.get_frozen_credentials()
    except NoCredentialsError:
        return Finding("credentials", "failed", "none were found", remedy)
    except (BotoCoreError, ClientError, MldpfsError) as error:
        return Finding("credentials", "failed", str(error), remedy)
    if credentials.method == "explicit":
        return Finding("credentials", "ok", "from the storage options")
    return Finding("credentials", "ok", f"found by botocore's provider {credentials.method!r}")
