import resource
import time
from importlib import import_module

import pandas  # noqa: F401 (Arrow imports it lazily, on every side)

import mldpfs

for module in ("api.importing", "api.dataset", "ingest.table_files", "formats.read"):
    import_module(f"mldpfs.{module}")


def measure_import(paths, target, **options):
    start = time.perf_counter()
    ref = mldpfs.import_data(paths, f"{target}/table", progress=False, **options)
    seconds = time.perf_counter() - start
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"seconds": seconds, "peak": peak_bytes, "rows": len(mldpfs.open(ref))}
