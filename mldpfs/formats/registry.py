"""The format names and their file suffixes. The command line imports this at start-up, so it must not load Arrow."""

from mldpfs.external.urls import strip_url_query

FORMAT_SUFFIXES = {
    "parquet": (".parquet", ".parq", ".pq"),
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "webdataset": (".tar",),
    "tfrecord": (".tfrecord", ".tfrecords", ".tfrec"),
    "coco": (),
}
READABLE_FORMATS = tuple(FORMAT_SUFFIXES)
WRITABLE_FORMATS = tuple(name for name in FORMAT_SUFFIXES if name != "coco")
CODECS_BY_SUFFIX = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".xz": "xz",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
}
PARQUET_MAGIC = b"PAR1"


def split_codec(path: str) -> tuple[str, str | None]:
    """Return `path` without its compression suffix, and the codec that the suffix names or None."""
    path = strip_url_query(path)
    if path.lower().endswith(".tgz"):
        return path[:-4] + ".tar", "gzip"
    stem, dot, suffix = path.rpartition(".")
    codec = CODECS_BY_SUFFIX.get(dot + suffix.lower())
    return (stem if codec else path), codec


def get_format_by_suffix(path: str) -> str | None:
    """Return the format that the suffix of `path` names, ignoring a compression suffix."""
    name = split_codec(path)[0].lower()
    return next((format for format, suffixes in FORMAT_SUFFIXES.items() if name.endswith(suffixes)), None)
