"""Lightning saves the loader's position in its checkpoints, and resumes from it.

python examples/torch_lightning.py ./store/digits [CHECKPOINT]
"""

import sys

import lightning
import torch

from mldpfs.loaders.torch import StreamingDataLoader, StreamingDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 10)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layer(batch["pixels"]), batch["label"])

    def validation_step(self, batch):
        hits = self.layer(batch["pixels"]).argmax(1) == batch["label"]
        self.log("accuracy", hits.float().mean(), batch_size=len(hits), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


ref, *checkpoint = sys.argv[1:]
train = StreamingDataLoader(StreamingDataset(ref, batch_size=32, shuffle=True, where="id % 5 != 0"))
validation = StreamingDataLoader(StreamingDataset(ref, batch_size=128, where="id % 5 = 0"))
trainer = lightning.Trainer(max_epochs=3, logger=False, enable_progress_bar=False)
trainer.fit(Classifier(), train, validation, ckpt_path=next(iter(checkpoint), None))
print(f"accuracy {trainer.callback_metrics['accuracy']:.2f}")
