"""Packed and padded batches in PyTorch, in a transformers model, and in tf.data."""

import numpy as np
import pytest
import torch

import mldpfs
from mldpfs import Pack, Stream
from mldpfs.loaders.torch import StreamingDataLoader, StreamingDataset
from tests.support.documents import write_token_documents

EOS = 1
BATCH_OPTIONS = [
    {"pack": Pack(["tokens", "weights"], 32, eos=EOS, strategy="best_fit")},
    {"pack": Pack("tokens", 32, eos=EOS, layout="transformers")},
    {"pad": {"tokens": 0, "weights": -1}, "bucket_by": "tokens"},
    {"pad": {"tokens": 0, "weights": -1}, "transform": lambda batch: batch | {"id": batch["id"] + 1}},
]


def to_lists(batches):
    return [{name: np.asarray(value).tolist() for name, value in batch.items()} for batch in batches]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("columns", [["input_ids"], ["input_ids", "labels"]])
def test_packed_loss_equals_unpacked_loss(attention, columns):
    transformers = pytest.importorskip("transformers")
    rng = np.random.default_rng(0)
    documents = [rng.integers(2, 50, length).tolist() for length in rng.integers(2, 20, 12)]
    labels = [[-100] * (len(tokens) // 2) + tokens[len(tokens) // 2 :] for tokens in documents]
    mldpfs.write({"input_ids": documents, "labels": labels}, "chat")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, initializer_range=0.5, attn_implementation=attention, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()

    loss_sum = target_count = 0
    for tokens, targets in zip(documents, labels if "labels" in columns else documents):
        targets = torch.tensor([[*targets, EOS]])
        count = int((targets[:, 1:] != -100).sum())
        loss_sum += model(input_ids=torch.tensor([[*tokens, EOS]]), labels=targets).loss.item() * count
        target_count += count
    expected = pytest.approx(loss_sum / target_count, rel=1e-5)

    pack = Pack(columns, 48, eos=EOS, strategy="best_fit", layout="transformers")
    [batch] = StreamingDataset("chat", batch_size=8, pack=pack)
    assert model(**batch).loss.item() == expected
    assert model(input_ids=batch["input_ids"], labels=batch["labels"]).loss.item() != expected


@pytest.mark.parametrize("options", BATCH_OPTIONS)
def test_torch_workers_yield_the_batches_of_a_stream(options):
    write_token_documents("text", np.arange(100) % 29)
    loader = StreamingDataLoader(StreamingDataset("text", batch_size=4, shuffle=True, **options), num_workers=2)
    assert to_lists(loader) == to_lists(Stream("text", 4, True, **options))


@pytest.mark.parametrize("options", BATCH_OPTIONS)
def test_tf_data_yields_the_batches_of_a_stream(options):
    pytest.importorskip("tensorflow")
    from mldpfs.loaders.tensorflow import make_dataset

    write_token_documents("text", np.arange(100) % 29)
    dataset = make_dataset("text", batch_size=4, shuffle=True, **options)
    assert to_lists(dataset) == to_lists(Stream("text", 4, True, **options))
