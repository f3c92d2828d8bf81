"""What a policy can be told after it has tried: `hint(attempts)` gives a text to add to each one's prompt, or none."""

import string
from collections.abc import Callable, Sequence
from typing import TypeAlias

from jaxrl_llm import chat
from jaxrl_llm.calls import recorded
from jaxrl_llm.chat import sharing
from jaxrl_llm.chat.naming import Named
from jaxrl_llm.data import Example
from jaxrl_llm.data.preparations import response_text
from jaxrl_llm.data.responses import with_responses
from jaxrl_llm.errors import UserError, require
from jaxrl_llm.rewards.hosted import cell
from jaxrl_llm.rollout import Episode
from jaxrl_llm.verifiers.reader import after_thinking

Hint: TypeAlias = Callable[[Sequence[Episode]], list[str]]

_EXPERT = (
    "\n\nAn expert solved it like this:\n{solution}\nThe answer is {answer}.\n\n"
    "Now solve it in your own way, without mentioning the expert."
)
_POINTER = (
    "{problem}\n\n{solution}\n\nWrite a short hint that points a student to the first steps of this solution. "
    "Do not give the answer away."
)
_REVIEW = (
    "{problem}\n\n{solution}\n\n{attempt}\n\nThis attempt failed. Write guidance for the next one: a plan, what went "
    "wrong, and where to look. Do not give the solution away."
)
_VERDICT = (
    "\n\nAn earlier attempt was {verdict}:\n{attempt}\n\nThe right answer is {answer}. "
    "Write a whole solution anew, without mentioning this."
)


def solution_of(example: Example) -> str:
    """A row's demonstration, its worked solution, its reference patch or else its gold answer; empty if it has none."""
    example = example.source or example
    shown = [response_text(x) for x in with_responses(example).responses or () if x.is_demonstration]
    return next(filter(None, (*shown, example.solution, cell(example, "patch"), example.answer)), "")


def checked(template: str, *fields: str) -> str:
    """`template`, if it names only these `fields`."""
    try:
        names = {name for _, name, _, _ in string.Formatter().parse(template) if name is not None}
    except ValueError as error:
        raise UserError(f"Cannot read the template {template!r:.60} ({error}). Double its own braces.") from None
    require(
        names <= {*fields},
        f"The template {template!r:.60} may name {', '.join(fields)}, but not {sorted(names - {*fields})}. "
        "Double its own braces.",
    )
    return template


@recorded
def expert_solution(template: str = _EXPERT) -> Hint:
    """EGSR's hint: the row's `{solution}` and `{answer}`. A row without a solution gets no hint."""
    checked(template, "solution", "answer")

    def one(attempt: Episode) -> str:
        solution = solution_of(attempt.example)
        return solution and template.format(solution=solution, answer=attempt.example.answer or "as above")

    return lambda attempts: list(map(one, attempts))


@recorded
def verdict_with_gold(template: str = _VERDICT) -> Hint:
    """Critique-GRPO's simplest critique: the `{attempt}`, its `{verdict}`, and the gold `{answer}`, if there is one."""
    checked(template, "attempt", "verdict", "answer")

    def one(x: Episode) -> str:
        verdict, answer = "right" if x.outcome >= 1 else "wrong", x.example.answer
        return template.format(attempt=x.transcript, verdict=verdict, answer=answer) if answer else ""

    return lambda attempts: list(map(one, attempts))


@recorded
def written_hint(
    model: Named = None,
    request: str = _POINTER,
    template: str = "\n\nHint: {hint}",
    column: str = "hint",
    max_tokens: int = 128,
) -> Hint:
    """Guide's hint: the row's `column`, or else `model`'s reply to a `request` with `{problem}`, `{solution}`,
    `{attempt}`.

    Nothing checks that the reply keeps the answer back.
    """
    teacher = chat.resolve(model)
    checked(request, "problem", "solution", "attempt"), checked(template, "hint")

    def asked(x: Episode) -> chat.Chat:
        parts = dict(problem=x.source.prompt, solution=solution_of(x.example) or "Not known.", attempt=x.transcript)
        quotations = {name: chat.quoted(name, content) for name, content in parts.items() if f"{{{name}" in request}
        return chat.showing(request.format(**quotations), quotations.values())

    def hint(attempts: Sequence[Episode]) -> list[str]:
        given = [str(cell(x.example, column) or "") if column else "" for x in attempts]
        chats = [asked(x) for x, text in zip(attempts, given, strict=True) if not text]
        written = iter(sharing.texts(teacher, chats, max_tokens))
        found = (text or after_thinking(next(written)).strip() for text in given)
        return [text and template.format(hint=text) for text in found]

    return hint


@recorded
def written_review(model: Named = None, max_tokens: int = 256) -> Hint:
    """Agent-RLVR's hint: from the attempt's whole transcript and the solution, `model` writes a plan and what went
    wrong.
    """
    return written_hint(model, _REVIEW, "\n\nGuidance: {hint}", "", max_tokens)
