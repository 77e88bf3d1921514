"""Four processes write to one draft of a 10-million-row dataset in S3. Each put is durable when it returns."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from benchmarks.bench import Bench
from benchmarks.cases import MLDPFS_SIDE, Case, Metric, Side
from benchmarks.suites.platform_ import Contender
from tests.support.postgres import run_postgres


def _measure_draft_writes(bench: Bench, dataset: Contender, use_postgres: bool) -> dict[str, float]:
    dataset.prepare()
    with bench.create_scratch_directory() as scratch, ExitStack() as servers:
        drafts = servers.enter_context(run_postgres()).url if use_postgres else str(scratch / "drafts.sqlite")
        env = bench.get_s3().env | {
            "MLDPFS_STORE": bench.get_s3().get_url(dataset.prefix),
            "MLDPFS_CACHE_DIR": str(scratch / "cache"),
            "MLDPFS_DRAFTS": drafts,
            "MLDPFS_AUDIT_READS": "0",  # the dataset is reused between runs
        }
        seconds = 1 if bench.quick else 4
        return dict(
            bench.call(f"{__name__}.writers:measure_write_rates", env=env, row_count=dataset.row_count, seconds=seconds)
        )


def _make_side_factory(use_postgres: bool) -> Callable[[Bench], list[Side]]:
    def build_sides(bench: Bench) -> list[Side]:
        dataset = Contender(bench, MLDPFS_SIDE, delayed=False)
        return [
            Side(
                MLDPFS_SIDE,
                "4 writers",
                partial(_measure_draft_writes, bench, dataset, use_postgres),
                prepare=dataset.prepare,
            )
        ]

    return build_sides


CASES = [
    Case(
        database.lower(),
        [
            Metric(
                f"{target_name} {batch_size}",
                f"Draft in {database}: {target_name} {description}",
                "rows/s",
                target,
                against=None,
            )
            for target_name in ("rows", "labels")
            for batch_size, description, target in [(1000, "in batches of 1,000", 20_000), (1, "singly", 2_000)]
        ],
        _make_side_factory(database == "PostgreSQL"),
    )
    for database in ("SQLite", "PostgreSQL")
]
