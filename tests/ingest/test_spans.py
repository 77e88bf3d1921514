"""Selecting TFX spans."""

import fsspec
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.errors import BadData, InvalidArgument, NotFound
from mldpfs.ingest.listing.spans import select_spans
from tests.formats.helpers import run_cli

PATTERN = "span-{SPAN}/v{VERSION}/*"
PATHS = ["span-2/v1/a", "span-9/v3/a", "span-10/v9/a", "span-10/v10/a", "span-10/v10/b", "span-11/a", "span-x/v1/a"]


def select_numbers(pattern, paths, **options):
    return [(span.number, span.version) for span in select_spans(pattern, [pa.array(paths, pa.string())], **options)]


def test_spans_and_versions_compare_as_integers():
    assert select_numbers(PATTERN, PATHS) == [(10, 10)]
    assert select_numbers(PATTERN, PATHS, span="9") == [(9, 3)]
    assert select_numbers(PATTERN, PATHS, last=2) == [(9, 3), (10, 10)]
    assert select_numbers(PATTERN, PATHS, span=9, last=5) == [(2, 1), (9, 3)]


def test_span_pattern_supports_globs_and_captures():
    assert select_numbers("./{SPAN}/{part:1}[a-c]", ["1/xa", "2/xd", "3/xya"]) == [(1, None)]


def test_span_captures_support_widths_and_dates():
    assert select_numbers("{SPAN:2}{VERSION:1}.csv", ["071.csv", "072.csv", "9999.csv"]) == [(7, 2)]
    days = ["1970-01-02/a", "1971-01-01/x/a", "1970-12-31/a"]
    assert select_numbers("{YYYY}-{MM}-{DD}/**", days) == [(365, None)]
    assert select_numbers("{YYYY}-{MM}-{DD}/*", days, span="1970-01-02") == [(1, None)]


@pytest.mark.parametrize(
    ("pattern", "paths", "options", "error"),
    [
        ("v{VERSION}/*", PATHS, {}, InvalidArgument),
        ("{SPAN}/{YYYY}{MM}{DD}", PATHS, {}, InvalidArgument),
        ("{YYYY}-{MM}/*", PATHS, {}, InvalidArgument),
        ("{SPAN}/{SPAN}", PATHS, {}, InvalidArgument),
        ("{SPAN:0}/*", PATHS, {}, InvalidArgument),
        (PATTERN, PATHS, {"span": "soon"}, InvalidArgument),
        (PATTERN, PATHS, {"span": 3}, NotFound),
        (PATTERN, [], {}, NotFound),
        (PATTERN, ["span-1/v1/a", "span-01/v1/b"], {}, BadData),
        ("{YYYY}{MM}{DD}", ["20250230"], {}, BadData),
    ],
)
def test_invalid_span_selection_is_rejected(pattern, paths, options, error):
    with pytest.raises(error):
        select_numbers(pattern, paths, **options)


def test_one_repeated_command_is_continuous_ingestion(s3_store):
    def write_span(path, n):
        with fsspec.open(f"{s3_store}/in/{path}/data.csv", "w") as file:
            file.write(f"n\n{n}\n")

    def run_import(*options):
        dataset = mldpfs.open(
            run_cli("import", f"{s3_store}/in", "t", "--format", "csv", "--pattern", PATTERN, *options)
        )
        spans = [(span["span"], span["version"]) for span in dataset.pinned.table.manifest.meta["spans"]]
        return dataset.ref.version, dataset.to_arrow().to_pydict(), spans

    write_span("span-9/v1", 1)
    assert run_import() == run_import() == ((1, 0, 0), {"n": [1]}, [(9, 1)])
    write_span("span-10/v1", 2)
    write_span("span-10/v2", 3)
    assert run_import() == run_import() == ((1, 1, 0), {"n": [3]}, [(10, 2)])
    _, rows, spans = run_import("--last", 2)
    assert (sorted(rows["n"]), spans) == ([1, 3], [(9, 1), (10, 2)])
    assert run_import("--span", 9)[1:] == ({"n": [1]}, [(9, 1)])
    assert run_import("--append") == run_import("--append") == ((1, 4, 0), {"n": [1, 3]}, [(9, 1), (10, 2)])
