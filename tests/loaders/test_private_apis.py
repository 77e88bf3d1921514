"""The private APIs of other libraries that the loaders use. A test fails when its API is removed."""

import importlib
import inspect

import pytest
import torch
from torch.utils.data import DataLoader

from mldpfs.loaders.call_stack import _CLASS_LOCATIONS

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("class_name", _CLASS_LOCATIONS)
def test_class_detected_on_call_stack_exists(class_name):
    packages, module = _CLASS_LOCATIONS[class_name]
    assert inspect.isclass(getattr(importlib.import_module(f"{packages[0]}.{module}"), class_name))


def test_dataloader_iterator_has_attributes():
    attributes = vars(iter(DataLoader([0], num_workers=1)))
    assert {"_dataset", "_num_yielded", "_num_workers", "_index_sampler", "_rcvd_idx", "_send_idx"} <= set(attributes)


def test_torch_exposes_default_store_and_storage_reducer():
    assert callable(torch.distributed.distributed_c10d._get_default_store)
    assert callable(torch.multiprocessing.reductions.reduce_storage)


def test_lightning_fit_loop_has_attributes():
    import lightning

    loop = lightning.Trainer(logger=False, enable_checkpointing=False).fit_loop
    assert loop._combined_loader is None
    assert (loop.epoch_loop.batch_progress.current.ready, loop.epoch_loop.restarting) == (0, False)


def test_jax_exposes_distributed_client():
    assert pytest.importorskip("jax._src.distributed").global_state.client is None


def test_tensorflow_dataset_can_be_subclassed():
    import tensorflow as tf

    dataset = tf.data.Dataset.range(1)
    assert dataset._variant_tensor.dtype == tf.variant and dataset._inputs() == []


def test_transformers_trainer_has_methods_and_attributes(tmp_path):
    transformers = pytest.importorskip("transformers")
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    trainer = transformers.Trainer(torch.nn.Linear(1, 1), args)
    expected_parameters = {
        "_run_epoch": {
            "epoch",
            "epochs_trained",
            "num_update_steps_per_epoch",
            "resume_from_checkpoint",
            "steps_in_epoch",
            "steps_trained_in_current_epoch",
            "train_dataloader",
        },
        "_init_training_state": set(),
        "_get_dataloader": {"dataset", "is_training"},
        "_get_output_dir": {"trial"},
        "_save_checkpoint": {"model", "trial"},
        "_set_signature_columns_if_needed": set(),
    }
    for name, parameters in expected_parameters.items():
        assert parameters <= set(inspect.signature(getattr(trainer, name)).parameters)
    assert {"_loss_shifts_labels", "_signature_columns", "_train_batch_size", "gather_function"} <= set(vars(trainer))


def test_trl_prepares_datasets_in_one_method():
    assert callable(pytest.importorskip("trl").SFTTrainer._prepare_dataset)
