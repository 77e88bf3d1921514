"""A model that records the rows that Trainer gives it. As a program, one rank of the job in test_trainer.py."""

import json
import os
import sys
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from transformers import Trainer, TrainingArguments

import mldpfs
from mldpfs.loaders.torch import StreamingDataset
from mldpfs.loaders.transformers import StreamingTrainer

BAD_IDS = {0, 1, 2, 3, 9}


class RecordingModel(torch.nn.Module):
    """Its loss is the mean id of a batch, and its logits are the ids."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.batches = []

    def forward(self, id, labels=None):
        if self.training:
            self.batches.append(id.tolist())
        return {"loss": id.float().mean() + 0 * self.weight, "logits": id}


def add_labels(batch):
    return batch | {"labels": batch["id"]}


def reject_bad_ids(batch):
    if messages := {index: "bad id" for index, id in enumerate(batch["id"].tolist()) if id in BAD_IDS}:
        raise mldpfs.RejectedRows(messages)
    return batch


def make_trainer(train_dataset, trainer_class=StreamingTrainer, **arguments):
    arguments = {"num_train_epochs": 2, "save_steps": 1, "report_to": "none", "disable_tqdm": True} | arguments
    args = TrainingArguments("output", use_cpu=True, dataloader_pin_memory=False, **arguments)
    return trainer_class(model=RecordingModel(), args=args, train_dataset=train_dataset)


def predict_with_bad_rows(trainer, ref):
    options = {"transform": [reject_bad_ids, add_labels], "on_error": "skip", "max_error_rate": 0.5}
    output = trainer.predict(StreamingDataset(ref, 4, **options))
    return {"ids": output.predictions.tolist(), "loss": output.metrics["test_loss"]}


def run_rank(ref):
    trainer = make_trainer(StreamingDataset(ref, 2, shuffle=True, global_batch_size=8))
    trainer.train()
    result = {"batches": trainer.model.batches, "prediction": predict_with_bad_rows(trainer, ref)}
    for name, shape in ("tensor_parallel", (1, 2)), ("data_parallel", (2, 1)):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        result[name] = [id for batch in StreamingDataset(ref, 4, device_mesh=mesh["dp"]) for id in batch["id"].tolist()]
    try:
        StreamingDataset(ref, device_mesh=mesh)
    except mldpfs.InvalidArgument as error:
        result["mesh_error"] = str(error)
    plain_arguments = {"accelerator_config": {"dispatch_batches": False}, "save_strategy": "no"}
    try:
        make_trainer(StreamingDataset(ref, None, drop_last=True), Trainer, **plain_arguments).train()
    except mldpfs.InvalidArgument as error:
        result["plain_error"] = str(error)
    Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(result))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_rank(sys.argv[1])
