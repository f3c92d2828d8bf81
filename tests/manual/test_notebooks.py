"""Each notebook runs on a tiny model. The one that plans is in tests/tpu."""

from pathlib import Path

import numpy as np
import pytest

from tests import notebooks

pytestmark = pytest.mark.usefixtures("small")


def run(name, **settings):
    exec(notebooks.code(name, **settings), names := {})
    return names


@pytest.mark.slow
def test_train(one_layer, capsys):
    assert run("train", MODEL=one_layer, STEPS=2, PROMPTS=4)["state"].step == 2
    assert "pass@4: " in capsys.readouterr().out
    assert Path("report.html").exists() and Path("runs/notebook-export/model.safetensors").exists()


@pytest.mark.repeated
def test_own_algorithm(one_layer):
    curves = run("own_algorithm", MODEL=one_layer, STEPS=2, SEEDS=2)["curves"]
    assert [np.isfinite(x).all() and x.shape for x in curves.values()] == [(2, 2)] * 2


@pytest.mark.repeated
def test_agent(one_layer):
    names = run("agent", MODEL=one_layer, STEPS=2, TOKENS=16)
    assert names["state"].step == 2
    assert not names["dataset"].examples[0].responses and not all(names["shown"][0].responses[0].content.written)


@pytest.mark.repeated
def test_rlhf(one_layer, capsys):
    run("rlhf", MODEL=one_layer, STEPS=2, PROMPTS=4)
    assert "best_of_4" in capsys.readouterr().out
    assert "ForSequenceClassification" in Path("runs/rlhf-scorer/config.json").read_text()


def test_there_is_no_other():
    assert {x.stem for x in notebooks.FOLDER.iterdir()} == {"train", "own_algorithm", "agent", "rlhf", "sharding"}
