"""Rewards of one's own in worker processes, and a run from files in verl's layout."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from jaxrl_llm.checkpoints import RunDirectory

REWARD = """
import os, time

def moody(completions, **columns):
    print("noise")
    if "hang" in completions:
        time.sleep(60)
    if "die" in completions:
        os._exit(0)
    return [1 / len(text) for text in completions]

def failing(completions, trainer_state, log_metric, **columns):
    log_metric("of", trainer_state.max_steps)
    if trainer_state.global_step >= 1:
        os._exit(1)
    return [len(text) for text in completions]
"""
SMALL = dict(prompts_per_step=2, group_size=2, max_new_tokens=4, **{"speed.narrowings": 0})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "graders.py").write_text(REWARD)


def score(command, tmp_path, reward, rows):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = command("score", "--reward", reward, "--timeout", 1, "rows.jsonl")
    return result, [json.loads(line) for line in result.out.splitlines()]


def test_a_worker_that_hangs_or_dies_is_replaced_and_only_its_row_is_unscored(command, tmp_path):
    result, rows = score(
        command, tmp_path, "graders:moody", [{"completion": x} for x in ("a", "hang", "ab", "die", "abcd")]
    )
    assert [row["reward"] for row in rows] == [1, None, 0.5, None, 0.25]
    assert "2 responses are unscored; the first is to rows.jsonl, line 2" in result.err


def test_an_exception_in_a_worker_names_its_line(command, tmp_path):
    result, _ = score(command, tmp_path, "graders.py:moody", [{"completion": ""}])
    assert result.status == 2
    assert "'moody' raised ZeroDivisionError: division by zero (" in result.err
    assert "graders.py, line 10" in result.err


def test_score_shows_each_component_of_an_expression(command, tmp_path, bubblewrap):
    row = {"completion": "<think>so</think>x = 2", "tests": ["assert x == 2"], "answer": 3}
    _, (found,) = score(
        command, tmp_path, r"code + 0.5 * format - matches('.*\\d') * own('graders:moody') * last_number", [row]
    )
    assert found["reward"] == 1.5
    assert found["rewards"] == pytest.approx({"code": 1, "format": 1, "matches": 1, "last_number": 0, "moody": 1 / 22})


def train(command, model_folder, **settings):
    settings = SMALL | {"model.name": model_folder} | settings
    return command("train", "grpo", *(f"--config.{key}={value}" for key, value in settings.items()))


@pytest.mark.slow
def test_a_reward_that_keeps_failing_stops_the_run_with_a_checkpoint(command, model_folder):
    result, directory = train(command, model_folder, reward="graders:failing", eval_every=0), RunDirectory("runs/grpo")
    assert result.status == 2
    assert "scored no response in 3 steps in a row" in result.err.splitlines()[-1]
    metrics = directory.metrics.read()
    assert [record["reward/unscored"] for record in metrics] == [0, 4, 4, 4]
    assert metrics[0]["reward/logged/of"] == 500
    assert (directory.checkpoints / "4").is_dir()


@pytest.mark.slow
def test_a_weighted_mixture_of_verl_parquet_and_csv_trains_with_routed_rewards(command, model_folder, tmp_path):
    chats = [[{"role": "user", "content": f"{7 + n}-{n}"}] for n in range(80)]
    rows = [{"prompt": chat, "data_source": "my_sums", "reward_model": {"ground_truth": "7"}} for chat in chats]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "sums.parquet")
    (tmp_path / "words.csv").write_text("Question;Answer\n" + "".join(f"What {n};hat\n" for n in range(40)))
    reward = "routed({my_sums: math, words: qa(metric='f1')}) + 0.1 * length"
    result = train(
        command, model_folder, reward=reward, steps=2, sample_groups=2, **{"data.path": "*.parquet@1,words.csv@1"}
    )
    assert result.status == 0, result.err
    directory = RunDirectory("runs/grpo")
    assert [sample["answer"] for sample in directory.samples.read()[::2]] == ["7", "hat"] * 2
    assert {"reward/my_sums/math/mean", "reward/words/qa/f1/mean", "reward/length/mean"} < directory.metrics.read()[
        0
    ].keys()
    assert [(record["prompts"], record["unscored"]) for record in directory.evaluations.read()] == [(12, 0)] * 2
    assert "The last 12 rows" in result.err


@pytest.mark.repeated
def test_a_tfds_data_set_prepared_from_local_files_trains(command, model_folder, shared_data, tmp_path, monkeypatch):
    import tensorflow_datasets as tfds
    from tensorflow_datasets.text.gsm8k import Gsm8k

    def from_disk(builder, downloads):
        return {"train": builder._generate_examples(shared_data / "gsm8k" / "test.jsonl")}

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(Gsm8k, "_split_generators", from_disk)
    tfds.builder("gsm8k", file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    result = train(command, model_folder, steps=1, eval_every=0, **{"data.path": "tfds:gsm8k:train[:8]"})
    assert result.status == 0, result.err
    assert "8 prompts" in result.err
    sample = RunDirectory("runs/grpo").samples.read()[0]
    golds = {row["question"]: row["answer"] for row in map(json.loads, (shared_data / "gsm8k" / "test.jsonl").open())}
    assert golds[sample["prompt"]].replace(",", "").endswith(f"#### {sample['answer']}")
