"""The responses that a row brings with it, in TRL's layouts and one for scored groups."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxrl_llm.data.examples import Example, Response, before_demonstration, find_column, implicit_prompt
from jaxrl_llm.data.messages import Messages, carries_loss, is_conversation
from jaxrl_llm.errors import UserError, require

SCORE = "score"
"""The name of a response's score if it is a bare number."""

STEP_END = "\n"


def with_responses(example: Example) -> Example:
    """`example` with `responses` read from its columns. Whole conversations there also decide its prompt."""
    if example.responses is not None:
        return example
    try:
        prompt, responses = _read(example)
    except UserError as error:
        raise UserError(f"{example.place}: {error}") from None
    return replace(example, prompt=prompt, responses=tuple(responses))


def _read(example: Example) -> tuple[str | Messages, list[Response]]:
    row, prompt = example.columns, example.prompt

    def get(*names: str) -> Any:
        key = find_column(row, names)
        return None if key is None else row[key]

    if isinstance(prompt, str) and any(is_conversation(get(name)) for name in ("chosen", "messages")):
        prompt = implicit_prompt(row) or prompt
    content = get("completion", "messages")
    if is_conversation(content) and content is get("messages") and get("chosen") is None:
        if content == prompt and example.solution is not None:  # The chat waits for the row's answer.
            content = None
        elif (example.is_implicit or isinstance(example.prompt, str)) and content[: len(prompt)] == prompt:
            prompt = before_demonstration(content)
    elif content is None and (example.is_implicit or example.solution is None):  # Else `text` is a passage.
        content = get("text")

    def response(name: str, content: Any, reward: float, shown: bool, score: Any = None) -> Response:
        is_text = isinstance(content, str)
        require(
            is_text or is_conversation(content), f"'{name}' must be text or a list of messages, not {content!r:.60}."
        )
        if (example.is_implicit or not is_text) and content[: len(prompt)] == prompt:
            content = content[len(prompt) :]
        require(
            is_text or any(map(carries_loss, content)),
            f"'{name}' has no message from the assistant to train on after the prompt. Add one, or remove the row.",
        )
        return Response(content, reward, _scores(name, score), shown)

    if get("chosen") is not None or get("rejected") is not None:
        return prompt, [
            response(name, get(name), float(name == "chosen"), name == "chosen", get(f"score_{name}", f"{name}_score"))
            for name in ("chosen", "rejected")
        ]
    if (contents := get("responses")) is not None:
        rewards = get("rewards")
        require(
            isinstance(contents, list) and isinstance(rewards, list) and len(contents) == len(rewards),
            "'responses' must be a list, with a list 'rewards' of the same length.",
        )
        totals = [sum(_scores("rewards", reward).values()) if reward is not None else math.nan for reward in rewards]
        best = max((i for i, x in enumerate(totals) if not math.isnan(x)), key=totals.__getitem__, default=None)
        return prompt, [response("responses", x, totals[i], i == best, rewards[i]) for i, x in enumerate(contents)]
    label = get("label")
    if content is None and _is_steps(get("completions"), get("labels")):
        return prompt, [_stepwise(get("completions"), get("labels"))]
    if content is None:
        return prompt, [] if example.solution is None else [Response(example.solution, 1.0, {}, True)]
    require(label in (None, True, False), f"'label' must be true or false, not {label!r:.60}.")
    score, is_good = get("reward", "rewards"), label is None or bool(label)
    reward = float(is_good) if score is None else sum(_scores("reward", score).values())
    return prompt, [response("completion", content, reward, is_good, score)]


def _is_steps(steps: Any, labels: Any) -> bool:
    return isinstance(steps, list) and isinstance(labels, list) and all(isinstance(step, str) for step in steps)


def _stepwise(steps: list[str], labels: list[Any]) -> Response:
    """TRL's layout. It is right if each step's label is at least 0.5; a label of None is not trained on."""
    require(
        len(steps) == len(labels), f"there are {len(steps)} 'completions', but {len(labels)} 'labels'. Give one each."
    )
    require(
        all(x is None or (isinstance(x, int | float) and 0 <= x <= 1) for x in labels),
        f"'labels' must be true, false or numbers from 0 to 1, not {labels!r:.60}.",
    )
    marks, is_good = [math.nan if x is None else float(x) for x in labels], all(x is None or x >= 0.5 for x in labels)
    return Response(STEP_END.join(steps), float(is_good), {}, is_good, tuple(zip(steps, marks, strict=True)))


def _scores(name: str, score: Any) -> dict[str, float]:
    scores = {} if score is None else score if isinstance(score, Mapping) else {SCORE: score}
    for key, value in scores.items():
        require(
            isinstance(value, int | float) and math.isfinite(value) and key != "reward",
            f"the score of '{name}' is {score!r:.60}. Give a finite number, or named ones (not 'reward').",
        )
    return {key: float(value) for key, value in scores.items()}
