"""The examples of labels, packages and `map`."""

import re
import runpy

import pytest


def run(pytestconfig, capsys, name):
    runpy.run_path(str(pytestconfig.rootpath / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


def test_the_first_experiment_can_be_repeated_after_relabelling(pytestconfig, capsys):
    printed = run(pytestconfig, capsys, "repeatable_experiment.py")
    assert "297 new rows and 149 changed ones" in printed and "bit for bit" in printed
    before, after = map(int, re.findall(r"(\d+)%", printed))
    assert before + 5 < after and after > 90


def test_a_real_model_annotates_a_dataset(pytestconfig, capsys):
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    except OSError:
        pytest.skip("tests run offline: run scripts/download-models first")
    assert run(pytestconfig, capsys, "embed_with_a_model.py").splitlines() == [
        "a duplicate payment -> I was charged twice for my order",
        "late delivery -> The parcel has not arrived after three weeks",
        "locked out of my account -> I cannot remember my password",
    ]
