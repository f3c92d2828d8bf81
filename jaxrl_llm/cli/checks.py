"""The check before a run, as text."""

from collections.abc import Iterator
from typing import Any


def describe(stages: list[dict[str, Any]]) -> str:
    lines = [line for stage in stages for line in _of_stage(stage)]
    count = sum(len(stage["warnings"]) for stage in stages)
    return "\n".join([*lines, f"Warnings: {count}." if count else "Nothing looks wrong."])


def _of_stage(stage: dict[str, Any]) -> Iterator[str]:
    if stage["stage"] is not None:
        yield f"Stage {stage['stage']}"
    yield from (f"The first prompt ({stage['place']}), as the model will see it:", "-" * 40, stage["prompt"], "-" * 40)
    if stage["response"] is not None:
        yield from ("The response that follows it in training:", "-" * 40, stage["response"], "-" * 40)
    yield "It has no gold answer." if stage["answer"] is None else f"Its gold answer: {stage['answer']!r:.200}"
    yield "{prompts} prompts, of {min} to {max} tokens; the median is {median}.".format(
        **stage, **stage["prompt_tokens"]
    )
    for row in stage["rewards"]:
        yield f"Rewards for {row['place']}, whose gold is {row['answer']!r:.60}:"
        for side in ("gold", "wrong"):
            reward = "unscored" if row[side]["reward"] is None else f"{row[side]['reward']:g}"
            yield f"  {side:<5}  {reward:>8}  {row[side]['response']!r:.100}"
    if not stage["rewards"]:
        yield "No reward was tried: that needs golds or solutions, and a reward that scores one text without a model."
    elif stage["not_tried"]:
        yield f"Counted as 0 here, since they need a model or sampled tokens: {', '.join(stage['not_tried'])}."
    yield from (f"warning: {warning}" for warning in stage["warnings"])
    yield ""
