"""The private APIs of the standard library that the CSV reader uses."""

import csv
import io

from mldpfs.formats.csv.dialect import csv_parser
from mldpfs.formats.input_file import MAX_RECORD_BYTES


def test_csv_extension_module_has_per_instance_state():
    assert csv_parser.field_size_limit() == MAX_RECORD_BYTES != csv.field_size_limit()


def test_text_wrapper_reads_blocks_of_chunk_size():
    file = io.BytesIO(b"a\n" * 100_000)
    text_file = io.TextIOWrapper(file, "utf-8")
    text_file._CHUNK_SIZE = 50_000
    text_file.readline()
    assert file.tell() == 50_000
