"""The Lance side. Each function runs in a fresh process. Merges skip the index, which is several times faster."""

import os

import lance
import pandas  # noqa: F401  (pyarrow would import it in the middle of a measurement)

from benchmarks.suites.platform_ import rows


def _get_storage_options():
    return {"endpoint": os.environ["AWS_ENDPOINT_URL"], "region": os.environ["AWS_REGION"], "allow_http": "true"}


def _open_dataset(url, name="keyed", version=None):
    return lance.dataset(f"{url}/{name}", version, storage_options=_get_storage_options())


def create_datasets(url, row_count):
    lance.write_dataset(rows.create_reader(row_count), f"{url}/plain", storage_options=_get_storage_options())
    dataset = lance.write_dataset(rows.create_reader(row_count), f"{url}/keyed", storage_options=_get_storage_options())
    for column in ("id", "user"):
        dataset.create_scalar_index(column, "BTREE")


def open_dataset(url, row_count):
    _open_dataset(url)


def time_lookups(url, row_count, column, later_count):
    dataset = _open_dataset(url)

    def find(value):
        return dataset.to_table(filter=f"`{column}` = {value}")["id"].to_pylist()

    return rows.time_lookups(row_count, column, find, later_count)


def time_scans(url, row_count):
    return rows.time_scans(row_count, lambda: _open_dataset(url).to_batches(batch_size=131072, scan_in_order=False))


def time_append(url, row_count, name):
    added = rows.generate_appended_rows(row_count)

    def append_rows():
        dataset = _open_dataset(url, name)
        if name == "plain":
            return dataset.insert(added)
        # The same guarantees as mldpfs: keys are unique, and both indexes cover the new rows.
        dataset.merge_insert("id").use_index(False).when_not_matched_insert_all().execute(added)
        return dataset.optimize.optimize_indices(num_indices_to_merge=0)

    seconds, _ = rows.time_call(append_rows)
    rows.check_equal(_open_dataset(url, name).count_rows(), row_count + len(added))
    return seconds


def time_diff(url, row_count):
    """Time reading the keys of the new fragments: the cheapest diff in Lance, valid only after an append."""

    def read_added_keys():
        dataset = _open_dataset(url)
        previous_ids = {fragment.fragment_id for fragment in dataset.checkout_version(3).get_fragments()}
        fragments = [fragment for fragment in dataset.get_fragments() if fragment.fragment_id not in previous_ids]
        return dataset.scanner(["id"], fragments=fragments).to_table()

    seconds, added_keys = rows.time_call(read_added_keys)
    rows.check_equal(len(added_keys), row_count // 100)
    return seconds


def time_relabel(url, row_count):
    labels = rows.generate_new_labels(row_count)
    seconds, _ = rows.time_call(
        lambda: _open_dataset(url).merge_insert("id").use_index(False).when_matched_update_all().execute(labels)
    )
    rows.check_equal(_open_dataset(url).count_rows(f"label = {rows.CLASSES}"), len(labels))
    return seconds
