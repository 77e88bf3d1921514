"""With Accelerate, prepare the model and the optimizer, but not the loader: it splits itself over the ranks.

accelerate launch examples/torch_accelerate.py ./store/digits
"""

import sys

import torch
from accelerate import Accelerator

from mldpfs.loaders.torch import StreamingDataLoader, StreamingDataset

accelerator = Accelerator()
loader = StreamingDataLoader(StreamingDataset(sys.argv[1], batch_size=32, shuffle=True))
model = torch.nn.Linear(64, 10)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0))
accelerator.register_for_checkpointing(loader)  # save_state and load_state now keep its position

for _ in range(3):
    for batch in loader:
        pixels, labels = batch["pixels"].to(accelerator.device), batch["label"].to(accelerator.device)
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.cross_entropy(model(pixels), labels))
        optimizer.step()
rows = accelerator.reduce(torch.tensor(loader.stats()["rows"], device=accelerator.device), "sum")
accelerator.print(f"trained on {rows} rows")
