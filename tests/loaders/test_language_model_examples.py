"""The examples of docs/language-models.md, with real tokenizers and small random models."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from tests.support.needs import skip_missing
from tests.support.ranks import start_ranks
from tests.support.waiting import wait_until

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

EXAMPLES = Path(__file__).parents[2] / "examples"


def require_tokenizer(name):
    try:
        transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        skip_missing("tests run offline: run scripts/download-models first")


def parse_losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss ([\d.]+)", output)}


@pytest.fixture
def run_example(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capfd.readouterr().out

    return run


def test_pretraining_killed_on_two_ranks_resumes_on_one_with_equal_losses(run_example, capfd):
    require_tokenizer("distilbert/distilgpt2")
    name = "pretrain_language_model.py"
    run_example(name, "--prepare")
    with start_ranks(2, EXAMPLES / name) as processes:
        wait_until(lambda: Path("checkpoint.pt").exists() or any(each.poll() for each in processes), 300)
    killed = parse_losses(capfd.readouterr().out)
    saved_step = torch.load("checkpoint.pt")["step"]
    steps = f"--steps={saved_step + 6}"
    resumed = parse_losses(run_example(name, steps))
    expected = parse_losses(run_example(name, steps, "--checkpoint=uninterrupted.pt"))
    assert min(resumed) == saved_step + 1
    assert killed | resumed == pytest.approx(expected, abs=2e-3)
    assert expected[max(expected)] < expected[1] - 0.3


def test_chat_fine_tuning_lowers_the_test_loss(run_example):
    require_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    output = run_example("fine_tune_chat_model.py")
    before, after = map(float, re.search(r"test loss: (\S+) before, (\S+) after", output).groups())
    assert after < before - 1
    assert list(Path("chat-model").glob("checkpoint-*/mldpfs_state.json"))
