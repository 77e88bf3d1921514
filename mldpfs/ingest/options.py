"""The options of an import."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any

from mldpfs.errors import InvalidArgument, format_values
from mldpfs.formats.options import ReadOptions
from mldpfs.formats.registry import READABLE_FORMATS
from mldpfs.spec.byte_sizes import parse_size
from mldpfs.spec.manifest import BLOCK_BYTES


@dataclass(frozen=True)
class ImportOptions:
    """The validated options of an import, which `mldpfs.import_data` documents."""

    format: str | None = None
    pattern: str | None = None
    span: int | str | None = None
    last: int = 1
    append: bool = False
    key: str | None = None
    sort_by: tuple[str, ...] = ()
    hash_order: bool = False
    link: bool = False
    follow_links: bool = False
    exclude: tuple[str, ...] = ()
    include_hidden: bool = False
    checksum: bool = False
    block_bytes: int = BLOCK_BYTES
    progress: bool = False
    read_options: ReadOptions = field(default_factory=ReadOptions)

    def __post_init__(self) -> None:
        if self.sort_by and self.hash_order:
            raise InvalidArgument("rows have one order: set `sort_by=` or `hash_order=True`, not both")
        if self.link and self.checksum:
            raise InvalidArgument("`link=True` reads no file and `checksum=True` reads them all: set only one")
        if self.format not in (None, "files", *READABLE_FORMATS):
            raise InvalidArgument(
                f"there is no format {self.format!r}: choose from {format_values(['files', *READABLE_FORMATS], 20)}"
            )
        if self.link and self.format not in (None, "files"):
            raise InvalidArgument(f"`link=True` imports files, and cannot be used with `format={self.format!r}`")
        if not 64 <= self.block_bytes <= 128 << 20:
            raise InvalidArgument(f"`block_size=` must be from 64 bytes to 128MiB, got {self.block_bytes:,} bytes")

    @classmethod
    def pop_from(cls, arguments: dict[str, Any]) -> "ImportOptions":
        """Remove the import and read options from the keyword `arguments`, and return them parsed."""
        sort_by, size = arguments.pop("sort_by", None) or (), arguments.pop("block_size", BLOCK_BYTES)
        exclude = arguments.pop("exclude", None)
        globs = (exclude,) if isinstance(exclude, str) else exclude or ()
        if not isinstance(globs, Collection) or not all(isinstance(glob, str) for glob in globs):
            raise InvalidArgument(f"`exclude` must be a glob or a list of globs, got {exclude!r}")
        return cls(
            **{option.name: arguments.pop(option.name) for option in fields(cls) if option.name in arguments},
            sort_by=(sort_by,) if isinstance(sort_by, str) else tuple(sort_by),
            exclude=tuple(globs),
            block_bytes=parse_size(size),
            read_options=ReadOptions.pop_from_arguments(arguments),
        )
