"""Reading logs through a copy in the disk cache, which is used while the store is unavailable."""

import json
import logging
from dataclasses import replace

from mldpfs.arrow.arrays import as_bytes
from mldpfs.cache.disk import derive_cache_key
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import AccessDenied, NotPermitted, StoreUnavailable
from mldpfs.spec.refs import Ref, Version
from mldpfs.versions.log.history import History
from mldpfs.versions.log.log import Log

OPEN_TIMEOUT_SECONDS = 10  # shorter than for data: a wrong endpoint should not look like a hang
_OFFLINE_TIMEOUT_SECONDS = 1  # with a cached log to fall back on: one throttled request is not an outage


def read_log(objects: ObjectReader, ref: Ref) -> tuple[Log, bool]:
    """Return the log, and whether it came from the store. In an outage, a pinned `ref` gets the cached log."""
    cached_log = load_cached_log(objects, ref.full_name)
    can_wait = not (ref.pinned and Version(*ref.version) in History(cached_log.entries).records)
    try:
        return _fetch_log(objects, ref.full_name, can_wait or _is_endpoint_unknown(objects, ref.full_name)), True
    except StoreUnavailable as error:
        if not can_wait:
            if _is_endpoint_unknown(objects, ref.full_name):
                logging.getLogger("mldpfs").warning(
                    f"{ref} opens from a log that an earlier release cached without recording its endpoint"
                )
            return cached_log, False
        if not ref.pinned and (record := History(cached_log.entries).get_newest(ref.version)):
            raise StoreUnavailable(f"{error}; {replace(ref, version=record.version)} opens from the cache") from error
        raise


def read_upstream_log(objects: ObjectReader, name: str, online: bool) -> Log:
    """Return the log of a name whose terms are inherited. It is empty if this reader never had access to it."""
    cached_log = load_cached_log(objects, name)
    try:
        return _fetch_log(objects, name, not cached_log.entries) if online else cached_log
    except (AccessDenied, NotPermitted):
        return cached_log
    except StoreUnavailable:
        if cached_log.entries:
            return cached_log
        raise


def load_cached_log(objects: ObjectReader, name: str) -> Log:
    """Return the cached log of `name`, which is empty if there is none."""
    entries = objects.cache.get(_build_key(objects, name))
    if entries is None:
        entries = objects.cache.get(_build_legacy_key(objects, name))
    return Log(objects.store, name, None if entries is None else json.loads(entries.tobytes()))


def cache_log(objects: ObjectReader, log: Log) -> None:
    """Replace the cached copy of `log`."""
    if log.entries:
        objects.cache.replace(_build_key(objects, log.name), as_bytes(json.dumps(log.entries).encode()))
        objects.cache.discard(_build_legacy_key(objects, log.name))


def _fetch_log(objects: ObjectReader, name: str, can_wait: bool) -> Log:
    """Read the log from the store and cache it. Without `can_wait`, use the short timeout."""
    timeout_seconds = OPEN_TIMEOUT_SECONDS if can_wait else _OFFLINE_TIMEOUT_SECONDS
    log = Log(objects.store.with_retry_timeout(timeout_seconds), name).refresh()
    cache_log(objects, log)
    return log


def _build_key(objects: ObjectReader, name: str) -> str:
    return derive_cache_key("log by resolved endpoint", objects.store.url, objects.store.endpoint, name)


def _build_legacy_key(objects: ObjectReader, name: str) -> str:
    """Return the cache key of format 1, which omits an endpoint from a profile or from AWS_ENDPOINT_URL_S3."""
    return derive_cache_key("log", objects.store.url, objects.store.legacy_endpoint or "", name)


def _is_endpoint_unknown(objects: ObjectReader, name: str) -> bool:
    """Return whether the only cached log has a legacy key that another endpoint could have written."""
    legacy_endpoint = objects.store.legacy_endpoint
    is_ambiguous = legacy_endpoint is not None and legacy_endpoint.rstrip("/") != objects.store.endpoint
    return is_ambiguous and _build_key(objects, name) not in objects.cache
