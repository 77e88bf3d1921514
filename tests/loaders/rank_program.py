"""One rank of the torchrun jobs in test_jobs.py. It appends what it sees to a file of its own."""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

import torch.distributed as dist
from torch.utils.data import DataLoader

import mldpfs
from mldpfs.loaders.torch import StreamingDataLoader, StreamingDataset

EXAMPLES = Path(__file__).parents[2] / "examples"
RANK = int(os.environ["RANK"])


def record_value(value):
    with open(f"rank{RANK}.jsonl", "a") as file:
        print(json.dumps(value), file=file)


def run_example(name, *arguments):
    sys.argv[1:] = arguments
    runpy.run_path(str(EXAMPLES / name))


def train_with_ddp(ref, killed_after):
    """Run the DDP example, record each batch, and kill the job after `killed_after` batches."""
    generate_batches, yielded_count = StreamingDataLoader._generate_batches, 0

    def record_batches(loader):
        nonlocal yielded_count
        for batch in generate_batches(loader):
            if yielded_count == int(killed_after):
                dist.barrier()
                os.killpg(0, signal.SIGKILL)
            yielded_count += 1
            record_value(batch["id"].tolist())
            yield batch

    StreamingDataLoader._generate_batches = record_batches
    run_example("torch_ddp.py", ref, "checkpoint.pt")


def train_with_accelerate(ref):
    from accelerate import Accelerator

    # Made before there is a process group, and on each rank while another version is the newest.
    while RANK and not Path("opened").exists():
        os.sched_yield()
    if RANK:
        mldpfs.write({"id": [7, 8, 9, 10]}, "moving")
    moving = StreamingDataset("moving", 2)
    Path("opened").touch()

    run_example("torch_accelerate.py", ref)
    record_value({"moving": [batch["id"].tolist() for batch in DataLoader(moving, None, num_workers=1)]})
    record_value({"same": [batch["id"].tolist() for batch in StreamingDataset(ref, 900, True, rank=0, world_size=1)]})
    for loader in StreamingDataLoader(moving), DataLoader(moving, None, num_workers=1):
        if RANK == 0:  # the only one on which Accelerate reads
            try:
                next(iter(Accelerator().prepare(loader)))
            except ValueError as error:
                record_value({"refused": str(error)})


{"train": train_with_ddp, "accelerate": train_with_accelerate}[sys.argv[1]](*sys.argv[2:])
