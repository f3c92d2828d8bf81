"""The reference has no gap, and its examples run."""

import doctest
import inspect

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxrl_llm as jrl
from docs import reference
from docs.public import public
from jaxrl_llm.parts import Part

OBJECTS = dict(public())
WITH_EXAMPLES = [path for path, x in OBJECTS.items() if ">>>" in reference.docstring(path, x)]
METHODS = ("jrl.advantages.", "jrl.losses.", "jrl.functional.", "jrl.recipes.")


def test_no_row_is_empty():
    rows = [line for page in reference.pages().values() for line in page.splitlines() if line.startswith("| `")]
    assert len(rows) > 900
    assert [row for row in rows if row.endswith("|  |")] == []


@pytest.mark.parametrize("path", reference.first_page_names())
def test_a_name_on_the_first_page_has_its_arguments_an_example_and_any_formula_and_paper(path):
    value = OBJECTS[path]
    sections = reference.sections(reference.docstring(path, value))
    parameters = inspect.signature(value.function if isinstance(value, Part) else value).parameters
    assert list(reference.arguments(path, value)) == list(parameters)
    assert ">>>" in sections["Example"]
    if path.startswith(METHODS) and path != "jrl.recipes.compose":
        assert "](https://arxiv.org/abs/" in sections["References"]
        assert any(line.startswith("    ") and " = " in line for line in sections[""].splitlines())


@pytest.mark.parametrize("path", [path for path in WITH_EXAMPLES if not path.startswith("jrl.train.")])
@pytest.mark.usefixtures("small")
def test_examples_give_what_they_show(path, one_layer):
    text = reference.docstring(path, OBJECTS[path]).replace("HuggingFaceTB/SmolLM2-135M-Instruct", one_layer)
    example = doctest.DocTestParser().get_doctest(text, dict(jax=jax, jnp=jnp, optax=optax, jrl=jrl), path, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0
