"""Filters a listing by pattern and span, and adds the captures as columns."""

import logging
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.errors import InvalidArgument, NotFound
from mldpfs.ingest.listing import spans
from mldpfs.ingest.listing.pattern import Pattern
from mldpfs.ingest.listing.walker import DIRECTORY_MODE
from mldpfs.ingest.options import ImportOptions
from mldpfs.runtime.progress import track_progress

log = logging.getLogger("mldpfs")

CAPTURE_PREFIX = "\0captured "  # prefix of the capture columns in a listing


class ListingFilter:
    """Applies `pattern`, `span` and `last` to a listing. The filtered `listing` can be iterated once."""

    def __init__(self, listing: Iterable[pa.Table], options: ImportOptions) -> None:
        if (options.span is not None or options.last != 1) and not spans.has_spans(options.pattern):
            raise InvalidArgument("`span=` and `last=` need a `pattern=` with {SPAN}, or with {YYYY}, {MM} and {DD}")
        self.spans: list[dict[str, int | None]] = []
        self.listing = _report_progress(listing, options.progress)
        patterns = [] if options.pattern is None else [options.pattern]
        if options.pattern and spans.has_spans(options.pattern):
            tables = list(self.listing)
            files = (combine_chunks(rows["path"].filter(_mask_files(rows))) for rows in tables)
            selected_spans = spans.select_spans(
                options.pattern, files, options.span, options.last, options.include_hidden
            )
            self.spans = [{"span": span.number, "version": span.version} for span in selected_spans]
            self.listing, patterns = iter(tables), [span.pattern for span in selected_spans]
        self._patterns = [Pattern(text, include_hidden=options.include_hidden) for text in patterns]
        self.capture_schema = pa.schema(dict.fromkeys(self._patterns[0].capture_names if patterns else (), pa.string()))
        if patterns:
            self.listing = self._filter_by_patterns(self.listing)

    def _filter_by_patterns(self, listing: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Yield the matching files, with a column for each capture and the index of their span."""
        matched_count, unmatched_count, example = 0, 0, None
        for rows in listing:
            rows = rows.filter(_mask_files(rows))
            for span_index, pattern in enumerate(self._patterns):
                matches = pattern.matches(combine_chunks(rows["path"]))
                matched_rows, rows = rows.filter(matches), rows.filter(pc.invert(matches))
                for name, values in pattern.extract_captures(combine_chunks(matched_rows["path"])).items():
                    matched_rows = matched_rows.append_column(CAPTURE_PREFIX + name, values)
                matched_count += len(matched_rows)
                yield matched_rows.append_column("span", pa.repeat(span_index, len(matched_rows)))
            unmatched_count += len(rows)
            example = example or (rows["path"][0].as_py() if len(rows) else None)
        text = self._patterns[0].text
        if not matched_count:
            remedy = f"it must match a whole path below the source, such as {example!r}" if example else "there is none"
            raise NotFound(f"no file matches the pattern {text!r}: {remedy}")
        if unmatched_count and not self.spans:
            log.warning(
                "left out %s of the files, such as %r, for not matching %r", f"{unmatched_count:,}", example, text
            )


def _mask_files(rows: pa.Table) -> pa.ChunkedArray:
    return pc.not_equal(rows["mode"], DIRECTORY_MODE)


def _report_progress(listing: Iterable[pa.Table], show_progress: bool) -> Iterator[pa.Table]:
    with track_progress(show_progress, "Listing", " files") as advance:
        for rows in listing:
            advance(len(rows))
            yield rows
