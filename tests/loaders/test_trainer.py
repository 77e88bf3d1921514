"""StreamingTrainer and its mixin, and the errors that a plain Trainer gets."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

import mldpfs
from mldpfs.loaders.torch import StreamingDataset
from mldpfs.loaders.transformers import StreamingTrainer, StreamingTrainerMixin
from tests.loaders import trainer_program
from tests.loaders.trainer_program import BAD_IDS, make_trainer, predict_with_bad_rows
from tests.support.ranks import start_ranks
from tests.support.rows import flatten_lists, list_batch_ids, write_numbered_rows

pytestmark = pytest.mark.filterwarnings("ignore")

ROW_COUNT = 43
STEPS_PER_EPOCH = 6  # of 8 rows
GOOD_IDS = sorted(set(range(ROW_COUNT)) - BAD_IDS)


@pytest.fixture
def ref(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_numbered_rows(ROW_COUNT)


def list_expected_steps(ref):
    stream = mldpfs.Stream(ref, 8, shuffle=True)
    return [sorted(ids) for _ in range(2) for ids in list_batch_ids(stream)]


def group_steps(batches, batches_per_step):
    starts = range(0, len(batches), batches_per_step)
    return [sorted(flatten_lists(batches[start : start + batches_per_step])) for start in starts]


def test_two_ranks_train_and_evaluate_and_one_rank_resumes(ref):
    with start_ranks(2, trainer_program.__file__, ref) as processes:
        assert [process.wait(300) for process in processes] == [0, 0]
    results = [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2)]
    expected = list_expected_steps(ref)
    assert group_steps(flatten_lists(zip(*(result["batches"] for result in results))), 4) == expected
    for rank, result in enumerate(results):
        assert result["prediction"] == {"ids": GOOD_IDS, "loss": pytest.approx(np.mean(GOOD_IDS))}
        assert result["tensor_parallel"] == list(range(ROW_COUNT))
        assert result["data_parallel"] == flatten_lists(list_batch_ids(mldpfs.Stream(ref, 4, rank=rank, world_size=2)))
        assert "mesh['dp']" in result["mesh_error"]
        assert "lose rows" in result["plain_error"] and "StreamingTrainer" in result["plain_error"]

    for step in 2, STEPS_PER_EPOCH, STEPS_PER_EPOCH + 3, 2 * STEPS_PER_EPOCH:
        transformed = []
        dataset = StreamingDataset(
            ref, 4, shuffle=True, global_batch_size=8, transform=lambda batch, log=transformed: log.append(1) or batch
        )
        trainer = make_trainer(dataset, save_strategy="no")
        assert trainer.train(f"output/checkpoint-{step}").global_step == len(expected)
        assert group_steps(trainer.model.batches, 2) == expected[step:]
        assert len(transformed) == len(trainer.model.batches)


@pytest.mark.parametrize(("batch_size", "accumulation_count"), [(3, 1), (5, 3)])
def test_resume_with_another_global_batch_size_reads_each_row_once(ref, batch_size, accumulation_count):
    first = make_trainer(StreamingDataset(ref, 8, shuffle=True), max_steps=2)
    first.train()
    dataset = StreamingDataset(ref, batch_size, shuffle=True)
    second = make_trainer(dataset, gradient_accumulation_steps=accumulation_count, save_strategy="no")
    second.train(resume_from_checkpoint=True)
    ids = flatten_lists(first.model.batches + second.model.batches)
    assert sorted(ids[:ROW_COUNT]) == sorted(ids[ROW_COUNT:]) == list(range(ROW_COUNT))
    assert second.state.epoch == 2


def test_skip_steps_at_resume_with_workers(ref):
    make_trainer(StreamingDataset(ref, 8, shuffle=True), max_steps=2).train()
    trainer = make_trainer(StreamingDataset(ref, 8, shuffle=True), dataloader_num_workers=2, save_strategy="no")
    trainer.train(resume_from_checkpoint=True, skip_steps=5)
    assert group_steps(trainer.model.batches, 1) == list_expected_steps(ref)[7:]


def test_endless_mixture_resumes_and_a_second_run_starts_again(ref):
    def make_mixture_trainer():
        return make_trainer(StreamingDataset(mldpfs.Mix({ref: 1}, endless=True), 4, shuffle=True), max_steps=5)

    first, second = make_mixture_trainer(), make_mixture_trainer()
    first.train()
    first.train()
    second.train("output/checkpoint-3")
    assert len(first.model.batches) == 10 and first.model.batches[:5] == first.model.batches[5:]
    assert second.model.batches == first.model.batches[3:5]


@pytest.mark.parametrize("worker_count", [0, 2])
def test_evaluation_omits_skipped_and_repeated_rows(ref, worker_count):
    trainer = make_trainer(StreamingDataset(ref, 4), dataloader_num_workers=worker_count)
    assert predict_with_bad_rows(trainer, ref) == {"ids": GOOD_IDS, "loss": pytest.approx(np.mean(GOOD_IDS))}


def test_plain_trainer_is_rejected_only_where_it_would_repeat_or_lose_rows(ref):
    trainer = make_trainer(StreamingDataset(ref, None), transformers.Trainer, num_train_epochs=1)
    trainer.train()
    assert flatten_lists(trainer.model.batches) == list(range(ROW_COUNT))
    with pytest.raises(mldpfs.InvalidArgument, match="repeat rows.*StreamingTrainer"):
        make_trainer(StreamingDataset(ref, None), transformers.Trainer).train("output/checkpoint-2")
    with pytest.raises(mldpfs.InvalidArgument, match="lose rows.*StreamingTrainer"):
        make_trainer(StreamingDataset(ref, None), transformers.Trainer, dataloader_num_workers=2).train()
    with pytest.raises(mldpfs.InvalidArgument, match="no mldpfs_state.json"):
        make_trainer(StreamingDataset(ref, 8)).train("output/checkpoint-2")


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"batch_size": None}, {}, "pass a batch_size"),
        ({"batch_size": 4}, {"per_device_train_batch_size": 2}, "per_device_train_batch_size=2"),
        ({"batch_size": 4, "global_batch_size": 8}, {"gradient_accumulation_steps": 3}, "accumulation_steps=3"),
        ({"batch_size": 4, "rank": 0, "world_size": 2}, {}, "split over 2 ranks"),
    ],
)
def test_contradictory_sizes_are_rejected(ref, options, arguments, message):
    with pytest.raises(mldpfs.InvalidArgument, match=message):
        make_trainer(StreamingDataset(ref, **options), **arguments).train()


def make_language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, attention_dropout=0.1, **sizes))


@pytest.mark.parametrize("layout", ["packed", "padded", "ragged"])
@pytest.mark.parametrize("library", ["transformers", "trl"])
def test_language_model_has_the_mean_token_loss_and_resumes_to_equal_weights(tmp_path, library, layout):
    rng = np.random.default_rng(0)
    documents = [rng.integers(2, 32, length).tolist() for length in rng.integers(3, 12, 21)]
    labels = [[-100, -100, *document[2:]] for document in documents]
    ref = mldpfs.write({"input_ids": documents, "labels": labels, "unused": range(21)}, "documents")
    options = {
        "packed": {"pack": mldpfs.Pack(["input_ids", "labels"], 16, strategy="best_fit", layout="transformers")},
        "padded": {"pad": {"input_ids": 0, "labels": -100}},
        "ragged": {},
    }[layout]
    vocabulary = Tokenizer(models.WordLevel({str(token): token for token in range(32)}, unk_token="0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="0", eos_token="1")
    trainer_class, arguments_class, keywords = StreamingTrainer, transformers.TrainingArguments, {}
    if library == "trl":
        trl = pytest.importorskip("trl")
        trainer_class, arguments_class = type("Trainer", (StreamingTrainerMixin, trl.SFTTrainer), {}), trl.SFTConfig
    elif layout == "ragged":
        keywords["data_collator"] = transformers.DataCollatorForSeq2Seq(tokenizer)

    def make_model_trainer():
        return trainer_class(
            make_language_model(),
            arguments_class(tmp_path, max_steps=5, save_steps=2, use_cpu=True, bf16=False, report_to="none"),
            train_dataset=StreamingDataset(ref, 2, shuffle=True, global_batch_size=4, **options),
            eval_dataset=StreamingDataset(ref, 4, **options),
            processing_class=tokenizer,
            **keywords,
        )

    first, model = make_model_trainer(), make_language_model().eval()
    losses = [
        model(torch.tensor([ids]), labels=torch.tensor([each])).loss.item() for ids, each in zip(documents, labels)
    ]
    expected_loss = np.average(losses, weights=[len(document) - 2 for document in documents])
    assert first.evaluate()["eval_loss"] == pytest.approx(expected_loss, rel=1e-5)
    first.train()
    second = make_model_trainer()
    second.train(tmp_path / "checkpoint-2")
    assert not torch.equal(first.model.lm_head.weight, model.lm_head.weight)
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)
