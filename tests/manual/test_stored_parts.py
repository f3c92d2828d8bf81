"""How `run.json` names a part that a config gave as an object, now and in format 1."""

import collections.abc
import dataclasses
import inspect
import json
import re
import typing
from pathlib import Path

import optax
import pytest

from jaxrl_llm import Batch, UserError, advantages, chat, losses, parts, selections
from jaxrl_llm.calls import recorded
from jaxrl_llm.launch import load_config, resume
from jaxrl_llm.launch.expressions import NAMES, evaluate
from jaxrl_llm.launch.part_text import matches_format_1, spelled
from tests.manual.stored_runs import SHARED, objects

RUNS = Path(__file__).parents[1] / "fixtures" / "format_1_runs"


def stored_config():
    return json.loads((RUNS / "objects" / "run.json").read_text())["config"]


@pytest.mark.parametrize(
    "text",
    [
        "clip(high=0.28)",
        "token_mean",
        "whitened(inner=gae(lam=0.9, critic=CRITIC))",
        "((entropy_bonus(coef=0.1) * 0.5) + likelihood().over(selection=best))",
        "all_of(high_entropy(), masked_importance(level='sequence'))",
        "sampled(model=Model(name='rival'), count=2)",
        "Refill(selection=best, rounds=2)",
        "adaptive_kl(target=3.0)",
    ],
)
def test_a_part_is_stored_as_the_public_call_that_made_it(text):
    assert spelled(evaluate("key", text)) == text


def test_an_argument_at_its_default_is_left_out():
    assert spelled(losses.clip(0.2, None)) == spelled(losses.clip()) == "clip()"


def test_a_part_that_was_changed_by_hand_is_stored_without_its_variables():
    assert spelled(dataclasses.replace(losses.clip(0.2, 0.28), separable=False)) == "clip(0.2, 0.28)"


def test_every_public_function_that_makes_a_part_is_recorded():
    wrapper = recorded(len).__code__
    for name, function in NAMES.items():
        if inspect.isfunction(function) and function.__module__.startswith("jaxrl_llm") and name != "strategy":
            made = function.__annotations__.get("return")
            makes_part = typing.get_origin(made) is collections.abc.Callable or dataclasses.is_dataclass(made)
            assert (function.__code__ is wrapper) == (makes_part and made is not Batch), name


def test_every_part_matches_what_the_release_stored_for_it():
    """If this fails, a part encloses other values than it did, and `matches_format_1` needs a migration for it."""
    with chat.default_model("never loaded"):
        stored = json.loads((RUNS / "parts.json").read_text())
        assert [name for name, text in stored.items() if not matches_format_1(text, evaluate("key", name))] == []


def test_private_names_may_change_under_a_run_of_format_1():
    text = json.dumps(stored_config())
    renamed = re.sub(r"\b(upper|estimate|scaled|scale|total|other|view|choose)(?=[=(])", r"renamed_\1", text)
    assert renamed.count("renamed_") > 8
    resume.check_same_meaning(json.loads(renamed), load_config("grpo", SHARED | objects()), "run")


@pytest.mark.parametrize("is_format_1", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        {"algorithm.surrogate": losses.clip(0.2, 0.3)},
        {"algorithm.surrogate": losses.clip(0.28, 0.2)},
        {"algorithm.surrogate": losses.dual_clip(0.2, 0.28)},
        {"algorithm.advantage": advantages.whitened(advantages.group_centred())},
        {"algorithm.reduce": lambda values, batch: values.mean()},
        {"algorithm.regulariser": losses.likelihood().over(selections.best)},
        {"algorithm.transforms": []},
        {"kl_coef": optax.constant_schedule(0.1)},
    ],
)
def test_another_part_is_refused(change, is_format_1):
    stored = stored_config() if is_format_1 else resume.settings(load_config("grpo", SHARED | objects()))
    with pytest.raises(UserError, match=f"run: {next(iter(change))} was"):
        resume.check_same_meaning(stored, load_config("grpo", SHARED | objects() | change), "run")


def test_an_argument_that_no_function_encloses_is_stored_too():
    stored = resume.settings(load_config("grpo", {"kl_coef": parts.adaptive_kl()}))
    with pytest.raises(UserError, match=r"adaptive_kl\(target=3.0\)"):
        resume.check_same_meaning(stored, load_config("grpo", {"kl_coef": parts.adaptive_kl(target=3.0)}), "run")
