"""The mldpfs side. Each function runs in a fresh process with an empty cache."""

import numpy as np
import pandas  # noqa: F401  (Lance's side has it imported too)

import mldpfs
import mldpfs.api.annotations
import mldpfs.api.update
import mldpfs.store.s3.store
import mldpfs.table.query.find
from benchmarks.suites.platform_ import packages, rows


def create_datasets(url, row_count):
    mldpfs.write(rows.create_reader(row_count), f"{url}/plain")
    mldpfs.write(rows.create_reader(row_count), f"{url}/keyed", key="id")
    mldpfs.index(f"{url}/keyed", "user")
    mldpfs.annotate(f"{url}/keyed:labels", mldpfs.open(f"{url}/keyed").to_reader(["id", "label"]))
    packages.create_packages(url, "id")


def open_dataset(url, row_count):
    mldpfs.open(f"{url}/keyed")


def time_lookups(url, row_count, column, later_count):
    dataset = mldpfs.open(f"{url}/keyed")
    if column == "id":
        return rows.time_lookups(row_count, column, lambda value: [dataset.get(value)["id"]], later_count)
    return rows.time_lookups(
        row_count, column, lambda value: dataset.find(column, value)["id"].to_pylist(), later_count
    )


def time_scans(url, row_count):
    return rows.time_scans(row_count, lambda: mldpfs.open(f"{url}/keyed").to_reader())


def time_append(url, row_count, name):
    added = rows.generate_appended_rows(row_count)
    seconds, ref = rows.time_call(lambda: mldpfs.write(added, f"{url}/{name}", append=True))
    rows.check_equal(len(mldpfs.open(ref)), row_count + len(added))
    return seconds


def time_diff(url, row_count):
    seconds, changes = rows.time_call(lambda: mldpfs.diff(f"{url}/keyed@1.0.1", f"{url}/keyed@1.1.0"))
    rows.check_equal(changes.added, rows.generate_appended_rows(row_count)["id"].combine_chunks())
    return seconds


def time_relabel(url, row_count):
    labels = rows.generate_new_labels(row_count)
    seconds, ref = rows.time_call(lambda: mldpfs.annotate(f"{url}/keyed:labels", labels, upsert=True))
    rows.check_equal(int(np.sum(mldpfs.open(ref).to_arrow(["label"])[0].to_numpy() == rows.CLASSES)), len(labels))
    return seconds
