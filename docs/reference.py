"""The three pages of the API reference, written from the docstrings."""

import ast
import collections
import dataclasses
import functools
import inspect
import itertools
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

import jaxrl_llm
from docs.public import members, public, signature
from docs.tables import table_row
from jaxrl_llm.parts import Part

FIRST_PAGE = {
    "The arrays of a step": "Prompts Rollout Score Batch TrainState",
    "Models and data": "models.load models.LoRA models.export data.read_examples data.encode",
    "Sampling and training": "Sampling rollout.sample Algorithm make_step",
    "Rewards": "rewards.each rewards.host rewards.jitted",
    "Advantages": "advantages.group_normalised advantages.group_centred advantages.leave_one_out advantages.gae",
    "Losses": "losses.policy_gradient losses.token_ratio losses.sequence_ratio losses.clip losses.clipped_weight "
    "losses.token_mean losses.sequence_mean losses.kl losses.truncated_importance functional.policy_gradient",
    "Methods": "recipes.grpo recipes.dr_grpo recipes.dapo recipes.gspo recipes.cispo recipes.rloo recipes.ppo "
    "recipes.dpo recipes.sft recipes.compose",
}
# In these modules a function serves one paper, unless it is named here.
_GENERAL = {
    "advantages": "batch_scaled by_correctness centre discounted_return greedy_baseline is_flat of_component "
    "raw_reward standardise token_rewards whitened",
    "curricula": "by_pass_rate difficulty_filter fixed_mixture",
    "data.preparations": "by_score_gap",
    "data.variations": "gold_as_response with_options",
    "losses": "Outputs absolute all_of bradley_terry clipped_value distillation dpo drift dual_clip entropy_bonus "
    "forward_kl head_score k1 k2 k3 likelihood limit_mean log_ratio masked_importance pair_accuracy pointwise "
    "product_ratio reinforce sampler_ratio segment_ratio sequence_sum step_classifier unclipped where",
    "recipes": "decoupled_ppo distillation rejection_sampling reward_model prm",
    "strategies": "by_role guided_retries in_role independent monte_carlo noted partial_rollouts strategy",
    "transforms": "add_reward given_step_labels keep kl_reward overlong_penalty replace_outcome signed split_after "
    "split_every split_steps step_scores",
}
# In all other modules only these do.
_OF_ONE_PAPER = {
    "against_random", "all_pairs", "answer_f1", "best_scored", "chained_share", "consistent", "cross_vote", "detection",
    "erank", "evidence_chain", "extract_rules", "gated", "group_rank", "knockout", "MemoryBank", "most_varied",
    "pairwise_advantages", "par", "principle", "reason_rank", "Router", "StepSearch", "thinks", "tournament",
    "TryAgain",
}  # fmt: skip

_GENERATED = "Generated from the docstrings by `python -m docs.generate`."
_FIRST = f"""# API reference

These are the names that most work needs. [Extension points and tools](api_extending.md) and
[parts of single papers](api_papers.md) have the rest. All three list public names, which every later release keeps.
{_GENERATED}

The examples assume `import jax, jax.numpy as jnp, optax, jaxrl_llm as jrl`, and run in the tests. In shapes, B is the
prompts, G the responses to each, P a prompt's tokens and T a response's. The [glossary](glossary.md) has the terms.

| To | Prefer |
|---|---|
| Write a reward in Python | `rewards.each` |
| Write a new method | `recipes.compose` |
| Add a KL penalty to a recipe | Its `kl_coef` |
| Drop responses from the loss | Its `filters` |
| Use a loss in your own JAX code | [`jrl.functional`](api_extending.md#jrlfunctional) |
"""
_EXTENDING = f"""# API: extension points and tools

What you subclass, pass in or build on, beyond the [first page](api.md). `help(NAME)` has the whole docstring.
{_GENERATED}
"""
_PAPERS = f"""# API: parts of single papers

Recipes, and the parts that one paper brought. [Methods](methods.md) says how they fit together, and `help(NAME)` has
the formula and any difference from the paper. {_GENERATED}
"""


def first_page_names() -> list[str]:
    return [f"jrl.{name}" for names in FIRST_PAGE.values() for name in names.split()]


def pages() -> dict[str, str]:
    """By the file's name."""
    objects = dict(public())
    first = [_FIRST]
    for heading, names in FIRST_PAGE.items():
        first += [f"## {heading}\n", *(_entry(f"jrl.{name}", objects[f"jrl.{name}"]) for name in names.split())]
    shown = [objects[path] for path in first_page_names()]
    rest = {path: x for path, x in objects.items() if not any(x is other for other in shown)}
    of_papers = {path: x for path, x in rest.items() if _is_of_one_paper(path, x)}
    general = {path: x for path, x in rest.items() if path not in of_papers}
    return {
        "api.md": "\n".join(first),
        "api_extending.md": _tables(_EXTENDING, general),
        "api_papers.md": _tables(_PAPERS, of_papers),
    }


def docstring(path: str, value: Any) -> str:
    """That of a function or class, or the one below the assignment of anything else."""
    value = value.function if isinstance(value, Part) else value
    is_ours = getattr(value, "__module__", "").startswith("jaxrl_llm") and "<lambda>" not in repr(value)
    if isinstance(value, property | functools.cached_property) or (inspect.isfunction(value) and is_ours):
        return inspect.getdoc(value) or ""
    if inspect.isclass(value) and is_ours:
        is_generated = (value.__doc__ or "").startswith(f"{value.__name__}(")
        return "" if is_generated else inspect.cleandoc(value.__doc__ or "")
    if isinstance(value, str):
        return f"The trait of an algorithm that has {value}."
    return _assignment_docstring(path)


def sections(text: str) -> dict[str, str]:
    """A docstring's "Args", "Example" and "References", and under "" all that comes before them."""
    pieces = re.split(r"^(Args|Example|References):\n", text, flags=re.MULTILINE)
    named = {name: textwrap.dedent(body).strip() for name, body in zip(pieces[1::2], pieces[2::2], strict=True)}
    return {"": pieces[0].strip()} | named


def arguments(path: str, value: Any) -> dict[str, str]:
    """What each of a function's arguments or a dataclass's fields means."""
    if inspect.isclass(value) and dataclasses.is_dataclass(value):
        described = _described(ast.parse(textwrap.dedent(inspect.getsource(value))).body[0])
        return {field.name: described.get(field.name, "") for field in dataclasses.fields(value)}
    lines = re.split(r"^(\w+): ", sections(docstring(path, value)).get("Args", ""), flags=re.MULTILINE)
    return dict(zip(lines[1::2], lines[2::2], strict=True))


def _entry(path: str, value: Any) -> str:
    parts = sections(docstring(path, value))
    lines = [f"### `{path}`\n"]
    if not inspect.isclass(value):
        lines.append(f"`{path.rpartition('.')[2]}{signature(value)}`\n")
    lines.append(f"{parts['']}\n")
    if described := arguments(path, value):
        lines += [f"| {'Field' if inspect.isclass(value) else 'Argument'} | Meaning |", "|---|---|"]
        lines += [*(table_row([_labelled(value, name), _one_line(text)]) for name, text in described.items()), ""]
    if rows := _member_rows(path, value):
        lines += ["| Member | Meaning |", "|---|---|", *rows, ""]
    lines.append(f"```pycon\n{parts['Example']}\n```\n")
    if "References" in parts:
        lines.append(f"{parts['References']}\n")
    return "\n".join(lines)


def _labelled(value: Any, name: str) -> str:
    """An argument's name; for a field, with its shape or its default."""
    if not (inspect.isclass(value) and dataclasses.is_dataclass(value)):
        return f"`{name}`"
    (field,) = (x for x in dataclasses.fields(value) if x.name == name)
    if shape := re.match(r"(?:typing.Optional\[)?(?:<class ')?jaxtyping\.\w+\[[\w.]+, '([A-Z ]+)'\]", str(field.type)):
        return f"`{name}` `[{shape[1].replace(' ', ',')}]`"
    is_plain = isinstance(field.default, bool | int | float | str)
    return f"`{name}={field.default!r}`" if is_plain else f"`{name}`"


def _tables(heading: str, objects: dict[str, Any]) -> str:
    rows = collections.defaultdict[str, list[str]](list)
    for path, value in objects.items():
        module, _, name = path.rpartition(".")
        if module == "jrl" or name not in jaxrl_llm.__all__:  # The others are at the top too.
            rows[module] += [table_row([f"`{name}{signature(value)}`", _summary(path, value)])]
            rows[module] += _member_rows(path, value)
    tables = (
        f"## `{module}`\n\n| Name | Meaning |\n|---|---|\n" + "\n".join(own) + "\n" for module, own in rows.items()
    )
    return "\n".join([heading, *tables])


def _member_rows(path: str, owner: Any) -> list[str]:
    name = path.rpartition(".")[2]
    return [table_row([f"`{name}.{key}{signature(x)}`", _summary(f"{path}.{key}", x)]) for key, x in members(owner)]


def _summary(path: str, value: Any) -> str:
    return _one_line(docstring(path, value).partition("\n\n")[0])


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line[:1].upper() + line[1:] if re.match(r"[a-z]+ ", line) else line


def _is_of_one_paper(path: str, value: Any) -> bool:
    module, _, name = path.removeprefix("jrl.").rpartition(".")
    if module in _GENERAL:
        return not inspect.isclass(value) and name not in _GENERAL[module].split()
    return name in _OF_ONE_PAPER


def _assignment_docstring(path: str) -> str:
    """Looks through the package that exports the name. `jrl.NAME` is in `types`."""
    *packages, name = path.split(".")
    owner = functools.reduce(getattr, packages[1:], jaxrl_llm) if packages[1:] else jaxrl_llm.types
    if inspect.isclass(owner):
        return _described(ast.parse(inspect.getsource(owner)).body[0]).get(name, "")
    source = Path(sys.modules[owner.__name__].__file__ or "")
    files = sorted(source.parent.glob("*.py")) if source.name == "__init__.py" else [source]
    return next(filter(None, (_described(ast.parse(x.read_text(encoding="utf-8"))).get(name) for x in files)), "")


def _described(scope: Any) -> dict[str, str]:
    """The strings that follow the assignments in a module or a class, by the name assigned."""
    described = {}
    for statement, following in itertools.pairwise(scope.body):
        if isinstance(statement, ast.Assign | ast.AnnAssign) and isinstance(following, ast.Expr):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            if isinstance(target, ast.Name) and isinstance(following.value, ast.Constant):
                described[target.id] = inspect.cleandoc(str(following.value.value))
    return described
