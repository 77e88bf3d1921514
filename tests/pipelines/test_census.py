"""Runs the census example, from CSV through TFX spans in a bucket to Keras."""

import re
import runpy

import pytest

import mldpfs


def test_census_example_trains_and_reimports_idempotently(pytestconfig, shared_data, s3_store, capsys):
    pytest.importorskip("tensorflow")
    example = runpy.run_path(str(pytestconfig.rootpath / "examples/census.py"))
    example["main"](path := shared_data / "adult/adult.data", s3_store)
    printed = capsys.readouterr().out
    sizes = [int(text.replace(",", "")) for text in re.findall(r": ([\d,]+) rows", printed)]
    assert sum(sizes) == 32_561 and [round(10 * size / sum(sizes)) for size in sizes] == [6, 2, 2]
    assert float(printed.split()[-1]) > 0.83  # always guessing the commoner class gives 0.76
    first = mldpfs.open(f"{s3_store}/store/census").ref
    assert first.version == (1, 2, 0)
    assert example["import_spans"](path, f"{s3_store}/deliveries", f"{s3_store}/store/census") == first
