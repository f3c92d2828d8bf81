"""`jaxrl-llm check`, and the mistakes in a config that would otherwise pass without a word."""

import json
import re

import pytest

from jaxrl_llm import envs, rewards
from jaxrl_llm.data import to_examples
from jaxrl_llm.launch import expressions, load_config
from jaxrl_llm.launch.builders import template_arguments
from jaxrl_llm.launch.config import flatten
from jaxrl_llm.launch.reward_config import reward_maker, reward_makers
from jaxrl_llm.types import Score
from tests import tiny
from tests.data.test_layouts import CALLING, user, write

REWARDS = """
def looks_for_marks(completions, answer, **columns):
    return [float("####" in gold and gold.split()[-1] in str(text)) for text, gold in zip(completions, answer)]

def splits(completions, answer, **columns):
    return [float(gold.split("####")[1] in str(text)) for text, gold in zip(completions, answer)]

def takes_the_column(completions, raw_answer, **columns):
    return [float(gold.split("#### ")[1] in str(text)) for text, gold in zip(completions, raw_answer)]

def half(completions, answer, **columns):
    return [0.5 * (gold in str(text)) for text, gold in zip(completions, answer)]

def polite(completions, **columns):
    return [1.0] * len(completions)
"""
SUMS = [{"question": f"{n} + {n}?", "answer": f"Twice {n}.\n#### {2 * n}"} for n in range(20, 26)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.write_literate(tmp_path_factory.mktemp("literate"))
    (folder / "model.safetensors").unlink()
    (folder / "own.py").write_text(REWARDS)
    return folder


@pytest.fixture
def check(command, folder, tmp_path):
    def run(*flags, rows=SUMS, name="grpo", **settings):
        settings = {
            "model.name": folder,
            "data.path": write(tmp_path / "a.jsonl", rows),
            "reward_timeout": 0,
        } | settings
        return command("check", name, *flags, *(f"--config.{key}={value}" for key, value in settings.items()))

    return run


def test_it_shows_the_prompt_the_gold_the_lengths_and_some_rewards_without_weights(check):
    result = check("--strict", **{"data.template_arguments.enable_thinking": "true", "reward": "math + 0.1 * format"})
    assert result.status == 0, result.err
    for shown in (
        "user: 20 + 20?</s>assistant: <think>\n",
        "gold answer: '40'",
        "6 prompts, of 34 to 34 tokens",
        "Nothing looks",
    ):
        assert shown in result.out
    (stage,) = json.loads(check("--json").out)["stages"]
    assert [(x["gold"]["reward"], x["wrong"]["reward"]) for x in stage["rewards"]] == [(1, 0)] * 3


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("takes_the_column", "Nothing looks wrong"),
        ("splits", "fails on a gold or a wrong answer.*`raw_answer`"),
        ("half", "No response could count as right"),
        ("polite", "A wrong answer earns as much"),
    ],
)
def test_a_reward_that_cannot_teach_the_answer_is_found(check, folder, reward, message):
    result = check("--strict", reward=f"{folder}/own.py:{reward}")
    assert result.status == (reward != "takes_the_column")
    assert re.search(message, result.out), result.out


def test_a_gold_that_earns_nothing_points_to_the_column_as_the_file_has_it(check, folder):
    rows = [{"prompt": [user(row["question"])], "answer": row["answer"]} for row in SUMS]
    out = check(rows=rows, reward=f"{folder}/own.py:looks_for_marks").out
    assert "The gold answer earns nothing" in out
    assert "`raw_answer`" in out


def test_what_the_template_would_drop_is_found(check, model_folder):
    rows = [{"messages": [user("1"), CALLING], "tools": [{"name": "rain"}]}]
    out = check(name="sft", rows=rows, **{"model.name": model_folder, "data.template_arguments": "{thinks: no}"}).out
    for message in ("has no variable 'thinks'", "have `tools`", "have `tool_calls`"):
        assert message in out
    assert "warning" not in check(name="sft", rows=rows).out


def test_mbpps_prompts_do_not_name_the_function(check, bubblewrap):
    rows = [
        {"text": "Double a number.", "code": "def twice(n):\n  return 2 * n", "test_list": ["assert twice(2) == 4"]}
    ]
    assert "reward=code" in check(rows=rows).err
    assert "question=text+test_list" in check(rows=rows, reward="code").out
    assert "Nothing looks wrong" in check(rows=rows, reward="code", **{"data.columns": "question=text+test_list"}).out


@pytest.mark.parametrize(
    ("name", "settings", "ignored"),
    [
        ("grpo", {"data.task": "sat"}, "data.task"),
        ("grpo", {"lora.alpha": 4}, "lora.alpha"),
        ("grpo", {"data.path": "", "data.columns": "question=a"}, "data.columns"),
        ("sft", {"staleness": 1}, "staleness"),
        ("sft", {"length_penalty": 0.1}, "length_penalty"),
        ("sft", {"placement.sampler": 2}, "placement.sampler"),
        ("mt_r1_zero", {}, None),
    ],
)
def test_a_key_that_is_ignored_gets_a_warning(check, name, settings, ignored):
    result = check(name=name, **settings)
    assert result.status == 0, result.err
    assert [line.split()[1] for line in result.err.splitlines() if "is ignored" in line] == [ignored] * bool(ignored)


@pytest.mark.parametrize(
    "name", ["mt_r1_zero", "ui_r1", "reasonrank", "grouprank", "erank", "mars_sql", "saturn", "pc_grpo"]
)
def test_a_method_keeps_its_reward_on_a_file(name):
    config = load_config(name, {"data.path": "a.jsonl"})
    assert reward_makers(config, None)[0]().names == envs.task(config.data.task).reward.names != ("math",)


@pytest.mark.parametrize(
    "text", ["format + math", "0.1 * format + length + math", "gated(format, math)", "where_scored(format, math)"]
)
def test_accuracy_counts_the_answer_though_the_form_comes_first(text):
    reward = reward_maker(text)()
    components = {name: Score.of(float(name == "math")) for name in reward.names}
    assert reward.outcome(components).value == 1


def test_an_environment_leaves_a_text_rows_prompts_and_completions_text():
    (example,) = envs.Tools([envs.tools.calculator()], "hermes").prompted(to_examples([{"question": "Q"}]))
    assert not isinstance(example.prompt, str)
    reward = rewards.host(lambda prompts, completions, **_: [float((prompts, completions) == (["Q"], ["A"]))])
    assert reward.of_text([rewards.Completion(example, "A")])["reward"].tolist() == [1]


def test_latex_in_an_expression_keeps_its_backslashes():
    text = r"['\boxed{} \frac \times \text{a} \underline \sqrt\nThen\ta \\beta', r'\beta\n', '\u00e9']"
    expected = ["\\boxed{} \\frac \\times \\text{a} \\underline \\sqrt\nThen\ta \\beta", "\\beta\\n", "é"]
    assert expressions.evaluate("key", text) == expected


@pytest.mark.parametrize(
    "overrides",
    [
        {"data.template_arguments": '{"enable_thinking": false, "tone": "dry"}'},
        {"data.template_arguments": "{enable_thinking: False}", "data.template_arguments.tone": "dry"},
        {"data.template_arguments": {"tone": "dry"}, "data.template_arguments.enable_thinking": "false"},
    ],
)
def test_the_ways_to_give_a_templates_variables(overrides):
    assert template_arguments(flatten(load_config("grpo", overrides))) == {"enable_thinking": False, "tone": "dry"}


def test_escape_sequences_in_a_file_do_not_reach_the_terminal(check, command, tmp_path):
    rows = [{"question": "Q\x1b[2J", "answer": "\x9b2J", "a\x1b]0;": "Some more words here."}]
    for result in (check(rows=rows), command("data", tmp_path / "a.jsonl")):
        assert not {"\x1b", "\x9b"} & set(result.out + result.err)
    assert json.loads(result.out) == {"prompt": "Q\x1b[2J", "answer": "\x9b2J"}


def test_a_huge_reward_is_an_error_and_no_traceback(command, tmp_path):
    (tmp_path / "huge.py").write_text("def huge(completions, **_):\n    return [10**400] * len(completions)")
    result = command("score", write(tmp_path / "a.jsonl", [{"completion": "a"}]), f"--reward={tmp_path}/huge.py:huge")
    assert (result.status, "too large" in result.err) == (2, True)
