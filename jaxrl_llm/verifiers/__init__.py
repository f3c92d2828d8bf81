"""Checks of one response's text. They import no JAX; `rewards` or `judges` has each as a reward of the same name.

A verifier is `verifier(completion, <columns>, *, <settings>)`, and returns a number, a `Grade`, or None for unscored.
"""

from jaxrl_llm.verifiers.answers import Grade
from jaxrl_llm.verifiers.constraints import instructions
from jaxrl_llm.verifiers.form import degenerate, format, matches, thinks
from jaxrl_llm.verifiers.maths import last_number, math
from jaxrl_llm.verifiers.patches import patch
from jaxrl_llm.verifiers.programs import Language, checker, code, stdio
from jaxrl_llm.verifiers.queries import sql
from jaxrl_llm.verifiers.rankings import erank, group_rank, reason_rank
from jaxrl_llm.verifiers.regions import boxes, detection, point, time_span
from jaxrl_llm.verifiers.text import answer_f1, exact_match, multiple_choice, qa
from jaxrl_llm.verifiers.tools import tool_calls
from jaxrl_llm.verifiers.translations import translation
from jaxrl_llm.verifiers.verdicts import best_scored, right_verdict

__all__ = [
    "Grade",
    "Language",
    "answer_f1",
    "best_scored",
    "boxes",
    "checker",
    "code",
    "degenerate",
    "detection",
    "erank",
    "exact_match",
    "format",
    "group_rank",
    "instructions",
    "last_number",
    "matches",
    "math",
    "multiple_choice",
    "patch",
    "point",
    "qa",
    "reason_rank",
    "right_verdict",
    "sql",
    "stdio",
    "thinks",
    "time_span",
    "tool_calls",
    "translation",
]
