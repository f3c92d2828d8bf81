"""The library reads `extras` through typed views, and users' names cannot collide with its own."""

import ast
from pathlib import Path

import jax.numpy as jnp
import pytest

import jaxrl_llm as jrl
from tests import tiny

PACKAGE = Path(jrl.__file__).parent


def test_the_views_show_what_is_in_the_extras():
    batch = tiny.random_batch()
    assert (batch.episode.turn_rewards, batch.episode.measures, batch.roles) == (None, {}, {})
    with pytest.raises(jrl.UserError, match="needs episodes"):
        _ = batch.episode.max_turns
    batch.extras.update(turn_rewards=jnp.ones((4, 4, 3)), roles={"solver": True}, measures={"calls": 2})
    assert (batch.episode.max_turns, batch.episode.measures, batch.roles) == (3, {"calls": 2}, {"solver": True})


@pytest.mark.parametrize("name", ["roles", "turn_rewards", "routes", "own_rewards"])
def test_a_reserved_name_is_refused(name):
    with pytest.raises(jrl.UserError, match=f"cannot be named '{name}'"):
        jrl.losses.policy_gradient().with_advantage(name, jrl.advantages.group_centred())
    with pytest.raises(jrl.UserError, match=f"cannot be named '{name}'"):
        jrl.strategies.strategy(notes=(name,))(lambda game: [])


def test_only_the_views_read_a_fixed_key():
    def key_read(node):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            return node.value, node.slice
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in ("get", "pop"):
            return node.func.value, node.args[0] if node.args else None
        return None, None

    reads = [
        f"{path.name}: {ast.unparse(node)}"
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        for holder, key in [key_read(node)]
        if holder is not None and ast.unparse(holder).endswith("extras")
        if isinstance(key, ast.Constant) or ast.unparse(key).rpartition(".")[2].isupper()
    ]
    assert {read.partition(":")[0] for read in reads} == {"types.py"}, reads
