"""Data-parallel training that can be killed, and resumed on another number of ranks.

torchrun --standalone --nproc-per-node 2 examples/torch_ddp.py ./store/digits checkpoint.pt
"""

import os
import sys

import torch
import torch.distributed as dist

from mldpfs.loaders.torch import StreamingDataLoader, StreamingDataset

GLOBAL_BATCH, EPOCHS = 48, 3
ref, checkpoint = sys.argv[1:]
dist.init_process_group("gloo")

# For tensor parallelism, pass the data-parallel rank= and world_size=: ranks that share them get the same batches.
dataset = StreamingDataset(ref, batch_size=GLOBAL_BATCH // dist.get_world_size(), shuffle=True)
loader = StreamingDataLoader(dataset, num_workers=1, persistent_workers=True, pin_memory=torch.cuda.is_available())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

if os.path.exists(checkpoint):
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    loader.load_state_dict(saved["loader"])

for epoch in range(loader.state_dict()["epoch"], EPOCHS):
    loader.set_epoch(epoch)  # keeps the position that was loaded
    for batch in loader:
        loss = torch.nn.functional.cross_entropy(model(batch["pixels"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, checkpoint + ".new")
            os.replace(checkpoint + ".new", checkpoint)
    if dist.get_rank() == 0:
        print(f"epoch {epoch} of {dataset.ref}: waited {loader.stats()['waited_seconds']:.2f} s for data so far")
dist.destroy_process_group()
