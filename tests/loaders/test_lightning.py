"""Resuming a Lightning trainer."""

import lightning
import pytest
import torch
import transformers.trainer  # noqa: F401 (its Trainer must not be confused with Lightning's)
from lightning.pytorch.callbacks import ModelCheckpoint

from mldpfs import Mix
from mldpfs.errors import InvalidArgument
from mldpfs.loaders.torch import StreamingDataLoader, StreamingDataset
from tests.support.rows import flatten_lists, write_numbered_rows

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = 120


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
        self.batches_by_epoch, self.validated = {}, []

    def training_step(self, batch):
        self.batches_by_epoch.setdefault(self.current_epoch, []).append(batch["id"].tolist())
        return self.layer(batch["x"]).mean()

    def validation_step(self, batch):
        self.validated.append(self.current_epoch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


def run_trainer(ref, batch_size, resume=None, workers=0, save=None, **options):
    model = Recorder()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(max_epochs=3, callbacks=save, enable_checkpointing=bool(save), **quiet, **options)
    train = StreamingDataLoader(StreamingDataset(ref, batch_size, True), num_workers=workers)
    trainer.fit(model, train, StreamingDataLoader(StreamingDataset("rows", ROWS)), ckpt_path=resume)
    return model


def make_checkpointer(output_directory, **interval):
    return ModelCheckpoint(output_directory, "{step}", save_top_k=-1, **interval)


@pytest.mark.parametrize("batch_size", [10, 4, 30])
@pytest.mark.parametrize(("step", "workers"), [(4, 1), (16, 0), (12, 0)])
def test_resume_skips_no_data_and_no_validation(tmp_path, batch_size, step, workers):
    ref = write_numbered_rows(ROWS)
    uninterrupted = run_trainer(ref, 10, save=make_checkpointer(tmp_path, every_n_train_steps=4))
    assert [sorted(flatten_lists(batches)) for batches in uninterrupted.batches_by_epoch.values()] == [
        list(range(ROWS))
    ] * 3
    resumed = run_trainer(ref, batch_size, tmp_path / f"step={step}.ckpt", workers)
    assert flatten_lists(flatten_lists(resumed.batches_by_epoch.values())) == flatten_lists(
        flatten_lists(uninterrupted.batches_by_epoch.values())[step:]
    )
    assert (
        list(resumed.batches_by_epoch)
        == resumed.validated[-len(resumed.batches_by_epoch) :]
        == list(range(step // 12, 3))
    )


@pytest.mark.parametrize("limit", [1, 3, 1.0])
@pytest.mark.parametrize("batch_size", [10, 20])
def test_limited_epochs_differ_and_resume_from_their_end(tmp_path, limit, batch_size):
    ref = write_numbered_rows(ROWS)
    saved = run_trainer(ref, 10, save=make_checkpointer(tmp_path, every_n_epochs=1), limit_train_batches=limit)
    assert len({tuple(flatten_lists(batches)) for batches in saved.batches_by_epoch.values()}) == 3
    resumed = run_trainer(
        ref, batch_size, tmp_path / f"step={len(saved.batches_by_epoch[0])}.ckpt", limit_train_batches=limit
    )
    uninterrupted = run_trainer(ref, batch_size, limit_train_batches=limit)
    assert resumed.batches_by_epoch == {epoch: uninterrupted.batches_by_epoch[epoch] for epoch in (1, 2)}


def test_endless_mixture_trains_in_limited_epochs_and_resumes(tmp_path):
    mix = Mix({write_numbered_rows(ROWS): 1}, endless=True)
    uninterrupted = run_trainer(mix, 10, save=make_checkpointer(tmp_path, every_n_train_steps=2), limit_train_batches=5)
    assert len({tuple(flatten_lists(batches)) for batches in uninterrupted.batches_by_epoch.values()}) == 3
    resumed = run_trainer(mix, 10, tmp_path / "step=8.ckpt", limit_train_batches=5)
    assert (
        flatten_lists(resumed.batches_by_epoch.values()) == flatten_lists(uninterrupted.batches_by_epoch.values())[8:]
    )


def test_limited_epoch_rejects_batch_size_change_in_mid_epoch(tmp_path):
    ref = write_numbered_rows(ROWS)
    run_trainer(ref, 10, save=make_checkpointer(tmp_path, every_n_train_steps=2), limit_train_batches=5)
    with pytest.raises(InvalidArgument, match="limit_train_batches"):
        run_trainer(ref, 20, tmp_path / "step=2.ckpt", limit_train_batches=5)
