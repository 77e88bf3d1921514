"""Tokenize a corpus on local disk with all cores. Loading the tokenizer is not timed; storing the tokens is."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench, read_into_page_cache
from benchmarks.cases import MLDPFS_SIDE, Case, Metric, Side

TOKENIZER_SIDE = "tokenizer alone"
_SIDES_MODULE = f"{__name__}.sides"


def _prepare_data(bench: Bench) -> Path:
    def build(directory: Path) -> None:
        env = {"MLDPFS_CACHE_DIR": str(directory / "cache")}
        row_count = 200 if bench.quick else 12_000
        bench.call(f"{_SIDES_MODULE}:create_corpus", env=env, directory=str(directory), row_count=row_count)

    return bench.ensure_data("tokenize", build, version="1")


def _measure_side(bench: Bench, function: str, options: dict[str, int]) -> dict[str, float]:
    directory = _prepare_data(bench)
    read_into_page_cache(directory)
    with bench.create_scratch_directory() as scratch:
        env = {"MLDPFS_CACHE_DIR": str(scratch / "cache"), "HF_HOME": str(scratch / "hf"), "HF_HUB_OFFLINE": "1"}
        rate = bench.call(
            f"{_SIDES_MODULE}:{function}", env=env, directory=str(directory), scratch=str(scratch), **options
        )
    return {"tokenizer": rate, "peer": rate}


def _build_sides(bench: Bench) -> list[Side]:
    core_count = len(os.sched_getaffinity(0))
    settings = [
        (MLDPFS_SIDE, "measure_mldpfs", {}),
        (TOKENIZER_SIDE, "measure_tokenizer", {"batch_size": 1024}),
        ("HF datasets", "measure_hf_datasets", {"batch_size": 1000, "num_proc": 0}),
    ]
    if bench.sweep:
        settings += [
            (MLDPFS_SIDE, "measure_mldpfs", {"num_workers": core_count}),
            *((TOKENIZER_SIDE, "measure_tokenizer", {"batch_size": size}) for size in (256, 4096)),
            *(
                ("HF datasets", "measure_hf_datasets", {"batch_size": size, "num_proc": process_count})
                for size, process_count in [(250, 0), (4000, 0), (250, core_count), (1000, core_count)]
            ),
        ]
    return [
        Side(
            name,
            ", ".join(f"{option}={value}" for option, value in options.items()) or "defaults",
            partial(_measure_side, bench, function, options),
            is_peer=name != TOKENIZER_SIDE,
            prepare=partial(_prepare_data, bench),
        )
        for name, function, options in settings
    ]


CASES = [
    Case(
        "text",
        [
            Metric("tokenizer", "Tokenize, against the tokenizer alone", "tokens/s", 0.9, against=TOKENIZER_SIDE),
            Metric("peer", "Tokenize and store", "tokens/s", 1.0),
        ],
        _build_sides,
    )
]
