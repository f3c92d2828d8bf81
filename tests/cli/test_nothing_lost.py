"""What a run has written is not lost or silently wrong, and its measurements are of what they claim."""

import shutil

import jax
import numpy as np
import pytest

import jaxrl_llm as jrl
from jaxrl_llm.checkpoints import CheckpointStore, RunDirectory
from jaxrl_llm.data import read_examples, to_examples
from jaxrl_llm.evaluate import Answer, Evaluation, scores
from jaxrl_llm.evaluate.findings import findings
from jaxrl_llm.launch import resume
from jaxrl_llm.launch.holding_out import HeldOut, from_every_file
from tests import tiny
from tests.data.test_layouts import write

REWARD = "def digits(completions, **_):\n    return [sum(map(str.isdigit, x)) / 3 for x in completions]\n"
ROWS = [{"question": f"{n % 50}+", "answer": str(n % 50)} for n in range(100)]
SETTINGS = {
    **{"model.name": "model", "models.teacher": "teacher", "data.path": "rows.jsonl", "reward": "reward.py:digits"},
    **dict(steps=2, prompts_per_step=2, group_size=2, max_new_tokens=3, checkpoint_every=1, reward_timeout=0),
}


def train(command, **changes):
    flags = (f"--config.{key}={value}" for key, value in (SETTINGS | changes).items())
    return command("train", "on_policy_distillation", "--workdir=run", *flags)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return tmp_path_factory.mktemp("finished") / "project"


@pytest.fixture
def project(finished, command, tmp_path, monkeypatch):
    """A folder with a model, a teacher, data and a run of two steps, which has been moved since."""
    tiny.train_on_one_device(monkeypatch)
    if not finished.exists():
        first = finished.with_name("first")
        first.mkdir()
        monkeypatch.chdir(first)
        tiny.write_model(first / "model", num_hidden_layers=1)
        tiny.write_model(first / "teacher", num_hidden_layers=1, intermediate_size=16)
        write(first / "rows.jsonl", ROWS)
        (first / "reward.py").write_text(REWARD)
        result = train(command)
        assert result.status == 0, result.err
        assert "The last 5 rows of rows.jsonl are held out for evaluation, and 5 more" in result.err
        assert "warning: A wrong answer earns as much" in result.err
        first.rename(finished)
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "project"))
    return tmp_path / "project"


@pytest.mark.slow
def test_a_moved_project_is_evaluated_and_resumes_even_without_its_teacher(command, project):
    result = command("eval", "run")
    assert (result.status, result.out.split()[:2]) == (0, ["5", "prompts,"]), result.err
    shutil.rmtree("teacher")
    for steps in (3, 4):
        result = train(command, steps=steps)
        assert (result.status, f"Resuming after step {steps - 1}" in result.err) == (0, True), result.err
    assert command("export", "run", "exported", "--model=teacher").status == 0


@pytest.mark.slow
@pytest.mark.parametrize("removed", ["checkpoints", "checkpoints/*"])
def test_logs_without_a_checkpoint_are_not_written_over(command, project, removed):
    logs = (project / "run" / "metrics.jsonl").read_bytes()
    for folder in project.glob(f"run/{removed}"):
        shutil.rmtree(folder)
    result = train(command)
    assert (result.status, "logs of 2 steps, but no checkpoint" in result.err) == (2, True), result.err
    assert (project / "run" / "metrics.jsonl").read_bytes() == logs


@pytest.mark.slow
def test_a_reordered_file_is_not_measured_as_held_out(command, project):
    write(project / "rows.jsonl", ROWS[::-1])
    result = command("eval", "run")
    assert (result.status, "not those that were held out" in result.err) == (2, True), result.err
    assert "not those it was started with" in train(command, steps=3).err


@pytest.mark.slow
def test_a_diverged_run_stops_and_keeps_its_good_checkpoints(command, project):
    shutil.rmtree("run")
    result = train(command, steps=9, learning_rate=1e18)
    assert (result.status, "3 steps in a row" in result.err) == (2, True), result.err
    directory = RunDirectory("run")
    rejected = [x["step"] for x in directory.metrics if x["update/rejected"]]
    assert len(rejected) == 3
    assert max(int(path.name) for path in directory.checkpoints.iterdir()) == rejected[0] - 1


def test_any_flipped_bit_of_a_checkpoint_is_noticed_or_changes_nothing(tmp_path):
    rng = np.random.default_rng(0)
    weights = {"large": jax.numpy.asarray(rng.normal(size=(64, 64)), "float32"), "small": jax.numpy.ones(3)}
    with CheckpointStore(tmp_path, keep=1) as store:
        store.save(1, {"params": weights})
    noticed = 0
    largest = max((path for path in tmp_path.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    intact = largest.read_bytes()
    for place in rng.integers(0, len(intact), 6):
        largest.write_bytes(intact[:place] + bytes([intact[place] ^ 1]) + intact[place + 1 :])
        try:
            with CheckpointStore(tmp_path) as store:
                restored = store.restore(1, {"params": weights})["params"]
            np.testing.assert_array_equal(restored["large"], weights["large"])
        except jrl.UserError:
            noticed += 1
    assert noticed >= 4


def test_a_checkpoint_of_doubtful_weights_replaces_none(tmp_path):
    with CheckpointStore(tmp_path, keep=1) as store:
        store.save(1, {"params": {"x": jax.numpy.ones(3)}})
        store.save(2, {"params": {"x": jax.numpy.ones(3)}}, prunes=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]


def test_an_adapter_of_an_adapter_is_refused(model_folder, tmp_path):
    policy, params = jrl.models.load(model_folder, lora=jrl.models.LoRA(2))
    jrl.models.export_adapter(policy, params, tmp_path / "first", str(model_folder))
    with pytest.raises(jrl.UserError, match="started from the adapter"):
        jrl.models.export_adapter(policy, params, tmp_path / "second", str(tmp_path / "first"))


def test_a_run_keeps_the_reward_that_it_was_started_with(tmp_path):
    config, directory = jrl.launch.load_config("mt_r1_zero", {"data.path": "a.jsonl"}), RunDirectory(tmp_path)
    assert resume.as_started(config, directory).data.checker == "translation"
    stored = {key: value for key, value in resume.settings(config).items() if key != "data.checker"}
    directory.write_manifest({"config": stored})
    directory.metrics.append({"step": 1})
    resumed = resume.as_started(config, directory)
    assert resumed.data.checker == "arithmetic"
    resume.check_same_meaning(stored, resumed, "run")


@pytest.mark.parametrize("distinct", [2, 5, 40, 120])
def test_no_held_out_prompt_is_trained_on(distinct):
    numbers = np.random.default_rng(distinct).permutation(120) % distinct
    rows = to_examples({"question": f"Is  {n}?" if place % 2 else f"is {n}?"} for place, n in enumerate(numbers))
    training, held = HeldOut(12).split(rows)
    kept, asked = ([row.prompt.split()[1] for row in side] for side in (training, held))
    assert len(asked) == len(set(asked)) == max(distinct // 10, 1)
    assert sorted(kept) == sorted(f"{n}?" for n in numbers if f"{n}?" not in asked)
    assert list(HeldOut(12, by_content=False).split(rows)[1]) == rows[-12:]


def test_every_evaluation_file_gives_prompts_and_is_reported(tmp_path):
    for name, size in dict(large=50, small=3).items():
        write(tmp_path / f"{name}.jsonl", [{"question": f"{name} {n}"} for n in range(size)])
    for source in (f"{tmp_path}/large.jsonl,{tmp_path}/small.jsonl", f"{tmp_path}/*.jsonl"):
        rows = from_every_file(read_examples(source), 10)
        assert [row.columns["data_source"] for row in rows] == ["large"] * 7 + ["small"] * 3
    summary = Evaluation([Answer(row, "", 1, float("small" in row.prompt), 0.0) for row in rows]).summary()
    assert (summary["accuracy"], summary["accuracy/large"], summary["accuracy/small"]) == (0.3, 0, 1)


def test_a_repeated_prompt_counts_once_in_an_interval():
    rows = to_examples({"question": f"{n}?", "answer": n} for n in range(5))
    once, often = (scores(Evaluation([Answer(row, "", 1, 0.0, 0.0) for row in rows * n]))["all"] for n in (1, 20))
    assert often == once
    assert once["accuracy"]["high"] == pytest.approx(0.49, abs=0.01)


def test_the_report_finds_an_accuracy_that_cannot_rise():
    steps = [{"step": n, "tokens/sampled": 9, "reward/std": 0.5, "reward/mean": 0.5} for n in (1, 2)]
    for accuracy, titles in ((0.0, ["Nothing counts as right"]), (0.5, [])):
        evaluations = [{"step": n, "accuracy": accuracy, "prompts": 9} for n in (0, 2)]
        assert [x.title for x in findings(steps, evaluations)] == titles
