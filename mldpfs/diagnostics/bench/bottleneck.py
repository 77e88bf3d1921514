"""Identifies the bottleneck of a measurement: the resource with the highest utilization."""

from mldpfs.diagnostics.bench.measurements import Measurement
from mldpfs.spec.byte_sizes import format_size

Bottleneck = tuple[str, str]  # the resource's name, and a sentence with the evidence and the remedy

_BOTTLENECK_FRACTION = 0.5
_NEGLIGIBLE_FETCH_RATIO = 0.1  # bytes fetched per byte delivered


def find_cold_bottleneck(
    measurement: Measurement,
    store_rates: dict[str, float] | None,
    disk_rate: float | None,
    core_count: int,
    decodes_images: bool,
) -> Bottleneck:
    """Return the bottleneck of a run that started with an empty cache and downloaded from the store.

    `store_rates` and `disk_rate` are the results of `time_store`, or None if they were not measured.
    """
    fetch_rate, busy_cores = (
        measurement.fetched_bytes / measurement.seconds,
        measurement.cpu_seconds / measurement.seconds,
    )
    evidence = f"downloading, verifying and decompressing kept {busy_cores:.1f} of {core_count} cores busy"
    cpu_bottleneck = (
        _describe_decoding_bottleneck(busy_cores, core_count)
        if decodes_images
        else ("cpu", f"{evidence}: run `mldpfs prefetch` before the job")
    )
    utilizations = {cpu_bottleneck: busy_cores / core_count}
    if store_rates:
        max_store_rate = max(store_rates["one_connection"], store_rates["many_connections"])
        evidence = f"it fetched {_format_rate(fetch_rate)}, and the store delivers {_format_rate(max_store_rate)}"
        utilizations["store", f"{evidence}: read fewer columns, prefetch, or put `mldpfs serve` nearby"] = (
            fetch_rate / max_store_rate
        )
    if disk_rate:
        evidence = f"it fetched {_format_rate(fetch_rate)}, and the cache's disk writes {_format_rate(disk_rate)}"
        utilizations["disk", f"{evidence}: set MLDPFS_CACHE_DIR to a faster one"] = fetch_rate / disk_rate
    if max(utilizations.values()) >= _BOTTLENECK_FRACTION:
        return max(utilizations, key=utilizations.__getitem__)
    if measurement.first_seconds >= _BOTTLENECK_FRACTION * measurement.seconds:
        evidence = f"the first data took {measurement.first_seconds:.2f} s of {measurement.seconds:.2f} s"
        return "start-up", f"{evidence}: the run is too short to measure"
    latency_text = f", {1000 * store_rates['latency_seconds']:.0f} ms each" if store_rates else ""
    return (
        "latency",
        f"it mostly waited for the store's responses{latency_text}: prefetch, or put `mldpfs serve` nearby",
    )


def find_warm_bottleneck(measurement: Measurement, by_mount: bool, decodes_images: bool, core_count: int) -> Bottleneck:
    """Return the bottleneck of a run whose data was already in the cache or in a local store."""
    busy_cores = measurement.cpu_seconds / measurement.seconds
    if measurement.fetched_bytes > _NEGLIGIBLE_FETCH_RATIO * measurement.size_bytes:
        return (
            "store",
            f"it still fetched {format_size(measurement.fetched_bytes)}: raise --seconds, or MLDPFS_CACHE_SIZE",
        )
    if busy_cores < _BOTTLENECK_FRACTION:
        return "waiting", f"it kept only {busy_cores:.1f} cores busy: the disk is slow, or other programs use the cores"
    evidence = f"it kept {busy_cores:.1f} of {core_count} cores busy"
    if by_mount:
        return "cpu", f"{evidence} with system calls and copies: read with more workers, or stream"
    if decodes_images:
        return _describe_decoding_bottleneck(busy_cores, core_count)
    return "cpu", f"{evidence} making batches: use larger batches, fewer columns, or views=True for binary cells"


def _describe_decoding_bottleneck(busy_cores: float, core_count: int) -> Bottleneck:
    return "decoding", f"it kept {busy_cores:.1f} of {core_count} cores busy: publish smaller images, or use more cores"


def _format_rate(bytes_per_second: float) -> str:
    return f"{format_size(bytes_per_second)}/s"
