"""Absolute Zero's self-play, in which one model makes up Python tasks and solves them, and the sandbox judges both."""

import functools
import json
from typing import Any, NamedTuple

from jaxrl_llm.calls import recorded
from jaxrl_llm.envs.base import REQUEST
from jaxrl_llm.envs.snippets import OUTPUT_QUESTION, literal, outputs_of, same
from jaxrl_llm.errors import require
from jaxrl_llm.rollout import Episode, Role
from jaxrl_llm.rollout.to_rollout import Groups
from jaxrl_llm.sandbox import Sandbox
from jaxrl_llm.strategies.base import Strategy, strategy
from jaxrl_llm.strategies.game import Game
from jaxrl_llm.verifiers.reader import last_code, last_tagged

_KINDS = ("output", "input", "program")
_SOLVERS, _PROPOSERS = (
    {kind: Role(f"{verb}_{kind}", episodes=False) for kind in _KINDS} for verb in ("solve", "propose")
)
_MALFORMED, _FAILED = -1.0, -0.5
_TASK_BYTES, _INPUTS = 2048, 10
_SANDBOX = Sandbox()

_NEW_PROGRAM = (
    "{earlier}\n\nWrite a new, deterministic function f in a Python block, and its arguments between <input> and "
    "</input>. Make it hard, yet possible, to work out its {kind} from the rest."
)
_NEW_INPUTS = (
    "```python\n{program}\n```\nGive 2 to 10 varied sets of arguments for f, each between <input> and </input>, from "
    "which another could work out the function."
)
_QUESTIONS = {
    "output": OUTPUT_QUESTION,
    "input": "```python\n{program}\n```\nFor which arguments does f return {output}? " + REQUEST,
    "program": "{cases}\nWrite this function f in a Python block.",
}


class _Task(NamedTuple):
    program: str
    inputs: list[str]
    outputs: list[str]


@recorded
def propose_and_solve(shown: int = 6, buffer: int = 512, sandbox: Sandbox = _SANDBOX) -> Strategy:
    """Each row's turn is of one kind: to find a function's output, an input, or the function from half of its cases.

    The proposer sees `shown` earlier tasks, of the latest `buffer` and the rows' `program`, `input` and `answer`. Its
    task must run, and twice give the same. It earns 1 - p for the solver's pass rate p, or 0 if p is 0; the solver
    earns 1. A malformed reply earns -1, and any other failure -0.5. A failed proposal gives way to an earlier task.
    """
    require(1 <= shown <= buffer, f"The buffer must hold the {shown} tasks that are shown, and those at least 1.")
    run = functools.partial(outputs_of, sandbox)

    def checked(proposal: tuple[str, list[str]] | None) -> list[str] | None:
        first = run(*proposal) if proposal else None
        again = run(*proposal) if proposal and first else None
        is_sound = first and again and all(map(same, first, again)) and len(json.dumps([proposal, first])) < _TASK_BYTES
        return first if is_sound else None

    def graded(attempt: tuple[str, _Task, str]) -> float:
        kind, task, text = attempt
        said = last_code(text, "python") if kind == "program" else last_tagged(text, "answer")
        if said is None:
            return _MALFORMED
        found = [said] if kind == "output" else run(task.program, [said]) if kind == "input" else run(said, task.inputs)
        return 1.0 if found and all(map(same, found, task.outputs)) else _FAILED

    @strategy(*_SOLVERS.values(), *_PROPOSERS.values(), memory_bytes=buffer * (_TASK_BYTES + 8) + 64)
    def play(game: Game) -> Groups:
        remembered = [_Task(*task) for task in game.memory.get("tasks", [])]
        known = [*remembered, *map(_seed, game.starts)]
        kinds = [_KINDS[(game.step * len(game.starts) + x.row) % 3] for x in game.starts]
        bases = [game.random.choice(known) for _ in kinds]

        def request(start: Episode, kind: str, base: _Task) -> Episode:
            earlier = "\n\n".join(
                f"```python\n{x.program}\n```\n<input>{x.inputs[0]}</input>"
                for x in game.random.sample(known, min(shown, len(known)))
            )
            text = _NEW_INPUTS if kind == "program" else _NEW_PROGRAM
            return game.start(start, _PROPOSERS[kind], text.format(earlier=earlier, kind=kind, program=base.program))

        proposers = game.play(list(map(request, game.starts, kinds, bases)))
        proposals = [_proposal(x.text, kind, base) for x, kind, base in zip(proposers, kinds, bases, strict=True)]
        made = [
            x and found and _Task(*x, found) for x, found in zip(proposals, game.map(checked, proposals), strict=True)
        ]
        posed = [
            (kind if task or kind != "program" or len(base.inputs) > 1 else "output", task or base)
            for kind, task, base in zip(kinds, made, bases, strict=True)
        ]
        starts = [game.start(x, _SOLVERS[y[0]], _question(*y)) for x, y in zip(game.starts, posed, strict=True)]
        solvers = game.groups(starts)
        attempts = [(*task, x.text) for task, group in zip(posed, solvers, strict=True) for x in group]
        grades = iter(game.map(graded, attempts))
        groups = [[x.rewarded(next(grades)) for x in group] for group in solvers]
        for proposer, proposal, task, group in zip(proposers, proposals, made, list(groups), strict=True):
            rate = sum(x.reward == 1 for x in group) / len(group)
            groups.append([proposer.rewarded((1 - rate) * (rate > 0) if task else _FAILED if proposal else _MALFORMED)])
        tasks = {repr(task): task for task in (*remembered, *made) if task}
        game.memory["tasks"] = [*tasks.values()][-buffer:]
        return groups

    return play


def _seed(start: Episode) -> _Task:
    row: Any = start.example
    require(
        all(isinstance(row.columns.get(name), str) for name in ("program", "input")) and row.answer is not None,
        f"{row.place}: self-play needs a 'program', an 'input' and an 'answer'. Use the task 'programs'.",
    )
    return _Task(row.columns["program"], [row.columns["input"]], [row.answer])


def _proposal(text: str, kind: str, base: _Task) -> tuple[str, list[str]] | None:
    inputs = [piece.partition("</input>")[0].strip() for piece in text.split("<input>")[1:] if "</input>" in piece]
    inputs = list(dict.fromkeys(x for x in inputs if literal(f"({x},)")))
    if kind == "program":
        return (base.program, inputs[:_INPUTS]) if len(inputs) > 1 else None
    program = last_code(text, "python")
    return (program.strip(), inputs[-1:]) if program and inputs else None


def _question(kind: str, task: _Task) -> str:
    cases = "\n".join(
        f"f({a}) == {b}" for a, b in zip(task.inputs[: len(task.inputs) // 2], task.outputs, strict=False)
    )
    return _QUESTIONS[kind].format(program=task.program, input=task.inputs[0], output=task.outputs[0], cases=cases)
