import chex
import jax
import numpy as np
import optax
import pytest

import jaxrl_llm as jrl
from jaxrl_llm.launch.config import load_config
from jaxrl_llm.launch.training import train
from jaxrl_llm.models import export, merge
from tests import tiny


def constant(policy, value):
    return jax.tree.map(lambda x: np.full(x.shape, value, "f4"), policy.abstract_params)


def values(params):
    """Of the embeddings, each layer, and the last norm."""
    model = params["model"]
    parts = [model["embed_tokens"], *(model["layers"][i] for i in range(len(model["layers"]))), model["norm"]]
    return [np.unique(np.concatenate([np.ravel(x) for x in jax.tree.leaves(part)])).item() for part in parts]


@pytest.mark.parametrize(
    ("layers", "arguments", "expected"),
    [
        (1, dict(), [5] * 3),
        (1, dict(weights=[3, 1]), [4] * 3),
        (1, dict(base=1), [9] * 3),
        (1, dict(base=1, weights=[1, -0.5]), [0] * 3),
        (3, dict(base=1, lines=(0.25, 1.0)), [3, 3, 6, 9, 3]),
        (1, dict(base=1, lines=(0.25, 1.0)), [3] * 3),
    ],
)
def test_averages_task_vectors_and_lines(tmp_path, layers, arguments, expected):
    policy = jrl.models.load_policy(tiny.write_model(tmp_path, num_hidden_layers=layers))
    base = {"base": constant(policy, arguments["base"])} if "base" in arguments else {}
    assert values(merge(policy, [constant(policy, 3), constant(policy, 7)], **arguments | base)) == expected


@pytest.mark.slow
def test_the_command_merges_a_folder_and_a_lora_run_piece_by_piece(command, model, model_folder, tmp_path, monkeypatch):
    settings = {"model.name": model_folder, "lora.rank": 2, "steps": 1, "learning_rate": 0.1, "eval_every": 0}
    train(load_config("sft", settings), tmp_path / "run")
    assert command("export", tmp_path / "run", tmp_path / "tuned").status == 0
    export(model[0], optax.tree.scale(1.5, model[1]), tmp_path / "scaled")
    monkeypatch.setattr("jaxrl_llm.launch.merging._FILE_BYTES", 20_000)
    words = (
        f"{tmp_path}/run {tmp_path}/scaled --base {model_folder} --weights 2 -1 --lines 0.5 1 --output {tmp_path}/out"
    )
    assert command("merge", *words.split()).status == 0

    tuned, scaled, found = (tiny.load(tmp_path / name)[1] for name in ("tuned", "scaled", "out"))
    assert tiny.relative_distance(tuned, model[1]) > 0.1
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    chex.assert_trees_all_close(found, merge(model[0], [tuned, scaled], [2, -1], model[1], (0.5, 1)), atol=1e-6)


def test_models_that_differ_are_refused_and_nothing_is_written(command, model_folder, tmp_path):
    other = tiny.write_model(tmp_path / "other", num_hidden_layers=1)
    result = command("merge", model_folder, other, "--output", tmp_path / "out")
    assert result.status == 2
    assert "differ in architecture or size" in result.err
    assert not (tmp_path / "out").exists()
