"""The digest of an import's options, which the side table `imported` stores for each file.

The digest is part of the format: it is computed from fixed text, so that no Python name affects it.
"""

from mldpfs.formats.options import ReadOptions
from mldpfs.ingest.options import ImportOptions
from mldpfs.spec.objects import compute_digest

_DIGEST_LENGTH = 16


def compute_options_digest(options: ImportOptions) -> str:
    """Return the digest of the options that affect the imported rows. `progress` and `checksum` do not."""
    stored_fields: dict[str, object] = {
        "format": options.format,
        "pattern": options.pattern,
        "span": options.span,
        "last": options.last,
        "append": options.append,
        "key": options.key,
        "sort_by": options.sort_by,
        "hash_order": options.hash_order,
        "link": options.link,
        "follow_links": options.follow_links,
        "checksum": False,
        "block_bytes": options.block_bytes,
        "progress": False,
    }
    # A later option counts only when it is set, so that existing digests stay valid.
    if options.exclude:
        stored_fields["exclude"] = options.exclude
    if options.include_hidden:
        stored_fields["include_hidden"] = True
    text = (
        f"Options({_format_fields(stored_fields)}, reading=ReadOptions({_format_read_options(options.read_options)}))"
    )
    return compute_digest(text.encode())[:_DIGEST_LENGTH]


def _format_read_options(options: ReadOptions) -> str:
    stored_fields: dict[str, object] = {
        "names": options.names,
        "header": options.header,
        "separator": options.separator,
        "quote": '"' if options.quote is None else options.quote,
        "escape": options.escape,
        "decimal": options.decimal,
        "encoding": options.encoding,
        "nulls": options.nulls,
        "skip_lines": options.skip_lines,
        "types": options.types,
    }
    if options.keep_empty_rows:
        stored_fields["keep_empty_rows"] = True
    return _format_fields(stored_fields)


def _format_fields(stored_fields: dict[str, object]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in stored_fields.items())
