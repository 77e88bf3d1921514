"""The stored digest of import options must equal that of format 1 stores."""

import pytest

from mldpfs.ingest.options import ImportOptions
from mldpfs.ingest.options_digest import compute_options_digest

CSV_ARGUMENTS = {
    "format": "csv",
    "key": "id",
    "sort_by": "id",
    "nulls": "NA",
    "types": {"id": "int32"},
    "separator": "tab",
}


def compute_digest(**arguments):
    return compute_options_digest(ImportOptions.pop_from({"pattern": "span-{SPAN}/*", **arguments}))


def test_digest_equals_released_digest():
    assert compute_digest() == compute_digest(progress=True, checksum=True) == "0c5de3b3e01f0e84"
    assert compute_digest(**CSV_ARGUMENTS) == "7b2910176f632cfb"


@pytest.mark.parametrize("arguments", [{"exclude": "*.tmp"}, {"include_hidden": True}, {"keep_empty_rows": True}])
def test_later_option_changes_digest_when_set(arguments):
    assert compute_digest(**arguments) != compute_digest()
