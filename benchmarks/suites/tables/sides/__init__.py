"""One module per writer. Its `measure_import` returns the duration and the number of rows that can be read back."""

import multiprocessing
import os


def write_in_processes(write, paths, target):
    """Call `write(rank, paths, target, process_count)` in one process per core, and return the process count."""
    process_count = min(os.cpu_count(), len(paths))
    with multiprocessing.get_context("fork").Pool(process_count) as pool:
        pool.starmap(
            write, [(rank, paths[rank::process_count], target, process_count) for rank in range(process_count)]
        )
    return process_count
