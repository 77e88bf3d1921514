"""One process of the JAX job in test_jobs.py. It prints the rows that it gets."""

import sys
import time
from pathlib import Path

import jax

import mldpfs

address, rank, opened = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])

# Made before there is a job, and on each rank while another version is the newest.
while rank and not opened.exists():
    time.sleep(0.05)
if rank:
    mldpfs.write({"id": list(range(100, 160))}, "rows")
stream = mldpfs.Stream("rows", 5, True)
opened.touch()

jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate")
print(*(row for batch in stream for row in jax.numpy.asarray(batch["id"]).tolist()))
