"""WebDataset: tar files in which adjacent members such as `KEY.jpg` and `KEY.cls` form one sample."""

import re
import sys
import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.float_cast import cast_without_overflow
from mldpfs.arrow.text import format_cells, to_decoded_array
from mldpfs.arrow.types import is_any_binary, is_number
from mldpfs.errors import BadData, format_values
from mldpfs.formats.base_reader import CHUNK_BYTES, FormatReader, check_column_names, log
from mldpfs.formats.input_file import InputFile
from mldpfs.formats.webdataset.tar import iter_members
from mldpfs.spec.path_encoding import decode_path

KEY_COLUMN = "__key__"
_MEMBER_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_UNSAFE_KEY = re.compile(r"^/|(^|/)\.\.(/|$)|\.[^/]*$|/$|^$|[\0\\]|^__[^/]*__(/|$)")
_UNSAFE_EXTENSION = re.compile(r"[/\\\0]|^$")
_FILE_EXTENSION = re.compile(rb"\.([A-Za-z0-9]{1,10})$")
_SKIPPED_MEMBERS = None  # the key in `type_observations` of the members that belong to no sample


class WebDatasetReader(FormatReader):
    """Reads each sample as a row, with one binary column for each extension."""

    has_partition_columns = False

    def parse_file(self, source: InputFile) -> Iterator[pa.Table]:
        samples: list[dict[str, Any]] = []
        size_bytes = 0
        first_extensions: dict[str, str] = {}  # of the first sample with each key
        for name, data in iter_members(source):
            match = None if source.is_hidden_member(name) else _MEMBER_NAME.fullmatch(name)
            if data is None or not match or match[2] == KEY_COLUMN:
                self.record_observation(_SKIPPED_MEMBERS, str(source), name)
                continue
            key, extension = match[1], match[2].lower()
            if not samples or samples[-1][KEY_COLUMN] != key:
                if samples:
                    _check_members_are_adjacent(source, samples[-1], first_extensions)
                if size_bytes > 2 * CHUNK_BYTES:
                    yield self._build_table(source, samples)
                    samples, size_bytes = [], 0
                samples.append({KEY_COLUMN: key})
            if extension in samples[-1]:
                raise source.make_parse_error(f"member {name!r}", f"the sample has the extension {extension!r} twice")
            samples[-1][extension] = data
            size_bytes += len(data) + tarfile.BLOCKSIZE
        if samples:
            _check_members_are_adjacent(source, samples[-1], first_extensions)
            yield self._build_table(source, samples)

    def infer_fields(self) -> list[pa.Field]:
        if skipped_members := self.type_observations.get(_SKIPPED_MEMBERS):
            log.warning(
                "skipped links, hidden members and members not named KEY.EXTENSION, such as %s",
                format_values(skipped_members.values(), 3),
            )
        return [pa.field(name, _get_column_type(name)) for name in self._get_column_names()]

    def convert_column(self, column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
        if is_number(field.type) or field.type == pa.bool_():
            column = pc.ascii_trim_whitespace(column.cast(pa.string()))
        return cast_without_overflow(column, field.type)

    def _get_column_names(self) -> list[str]:
        return [name for name in self.type_observations if name is not _SKIPPED_MEMBERS]

    def _build_table(self, source: InputFile, samples: list[dict[str, Any]]) -> pa.Table:
        names = list(dict.fromkeys(chain.from_iterable(samples)))
        for name in names:
            self.record_observation(name, None)
        check_column_names(source, "members", self._get_column_names())
        return pa.table(
            {name: pa.array([sample.get(name) for sample in samples], _get_column_type(name)) for name in names}
        )


def _get_column_type(name: str) -> pa.DataType:
    return pa.string() if name == KEY_COLUMN else pa.binary()


def _check_members_are_adjacent(source: InputFile, sample: dict[str, Any], first_extensions: dict[str, str]) -> None:
    """Raise BadData if `sample` continues an earlier one. A repeated key that repeats an extension is a new sample."""
    key, extensions = sample[KEY_COLUMN], sample.keys() - {KEY_COLUMN}
    if key not in first_extensions:
        first_extensions[key] = sys.intern("/".join(extensions))
    elif extensions.isdisjoint(first_extensions[key].split("/")):
        raise source.make_parse_error(
            f"member {f'{key}.{min(extensions)}'!r}",
            f"the members of the sample {key!r} are not adjacent: create the archive with `tar --sort=name`",
        )


def write_webdataset(file: IO[bytes], schema: pa.Schema, tables: Iterable[pa.Table], first_row_index: int = 0) -> None:
    """Write each row as a sample. Its key is the column `__key__`, or else its row index.

    In a dataset of files, the column `data` is written with the extension of the row's `path`.
    """
    names = [name for name in schema.names if name != KEY_COLUMN]
    extension_counts = Counter(name.lower() for name in names)
    if invalid_names := [
        name for name in names if _UNSAFE_EXTENSION.search(name) or extension_counts[name.lower()] > 1
    ]:
        raise BadData(f"column names become case-insensitive member extensions: rename {format_values(invalid_names)}")
    has_file_columns = {"path", "size", "data"} <= set(names)
    is_file_dataset = has_file_columns and schema.field("path").type in (pa.string(), pa.large_string())
    previous_key = None
    for table in tables:
        if KEY_COLUMN in schema.names:
            keys = format_cells(table[KEY_COLUMN]).to_pylist()
        else:
            keys = [f"{row_index:09d}" for row_index in range(first_row_index, first_row_index + len(table))]
        first_row_index += len(table)
        blocks = []
        for key, *cells in zip(keys, *(_encode_cells(table[name]) for name in names)):
            members = {name: cell for name, cell in zip(names, cells) if cell is not None}
            if key is None or key == previous_key or _UNSAFE_KEY.search(key) or not members:
                raise BadData(
                    f"the row with the key {key!r} cannot be a WebDataset sample: it needs a value, and a unique key "
                    f"that is a relative path with no dot in its name; omit {KEY_COLUMN} to number the rows"
                )
            previous_key = key
            if is_file_dataset and "data" in members:
                match = _FILE_EXTENSION.search(members.get("path", b""))
                if match and (extension := match[1].decode().lower()) not in extension_counts:
                    members[extension] = members.pop("data")
            for extension, content in members.items():
                header = tarfile.TarInfo(decode_path(f"{key}.{extension}"))
                header.size = len(content)
                blocks += [header.tobuf(tarfile.GNU_FORMAT), content, bytes(-len(content) % tarfile.BLOCKSIZE)]
        file.write(b"".join(blocks))
    file.write(bytes(2 * tarfile.BLOCKSIZE))


def _encode_cells(column: pa.ChunkedArray) -> list[bytes | None]:
    """Return binary cells unchanged, and others as UTF-8 text."""
    array = to_decoded_array(column)
    if not is_any_binary(array.type):
        array = format_cells(array).cast(pa.large_binary())
    cells: list[bytes | None] = array.to_pylist()
    return cells
