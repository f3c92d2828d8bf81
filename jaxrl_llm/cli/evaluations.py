"""An evaluation's result as text."""

import math
from collections.abc import Sequence
from typing import Any

_PROBLEMS_SHOWN = 5
_PLAIN = {
    "reward": "mean reward",
    "length": "mean length, in tokens",
    "truncated": "share cut off",
    "unscored": "unscored responses",
    "reward_length_correlation": "correlation of reward and length",
    "token_entropy": "entropy of a token",
    "answer_entropy": "entropy of a prompt's answers",
    "distinct_within_prompts": "distinct n-grams, within prompts",
    "distinct_across_prompts": "distinct n-grams, across prompts",
}


def describe(found: dict[str, Any]) -> str:
    models, difference = found["models"], found.get("difference")
    columns = [*models, *([difference] if difference else [])]
    prompts, counted = models[0]["prompts"], models[0]["all"]["accuracy"]["prompts"]
    fewer = f" They count {counted} prompts, since the others are repeats or unscored." * (counted < prompts)
    lines = [f"{prompts} prompts, {models[0]['samples']} samples each. Brackets are 95% intervals.{fewer}", ""]
    rows = [["", *(x["model"] for x in models), *["difference"] * bool(difference)]]
    for source in (None, *models[0]["by"]):
        tables = [x["all"] if source is None else x["by"][source] for x in columns]
        rows += [] if source is None else [[""], [f"{source} ({tables[0]['accuracy']['prompts']} prompts)"]]
        for name in dict.fromkeys(name for table in tables for name in table):
            rows.append([name, *(_share(x.get(name), place == len(models)) for place, x in enumerate(tables))])
    plain = [x | x["diversity"] for x in models]
    rows += [[""], *([label, *(_number(x[key]) for x in plain)] for key, label in _PLAIN.items() if key in plain[0])]
    return "\n".join([*lines, *_aligned(rows), *(_changes(difference) if difference else ())])


def _changes(difference: dict[str, Any]) -> list[str]:
    gain, counts = difference["reward_gain"], {name: len(difference[name]) for name in ("gained", "lost")}
    lines = [
        "",
        f"Solved at least once by both: {difference['both']}; only by the second (gained): {counts['gained']}; "
        f"only by the first (lost): {counts['lost']}; by neither: {difference['neither']}.",
    ]
    for name in counts:
        for problem in difference[name][:_PROBLEMS_SHOWN]:
            prompt = problem["prompt"] if isinstance(problem["prompt"], str) else problem["prompt"][-1]["content"]
            lines.append(f"  {name:<6}  {prompt[:70]!a} ({problem['place']})")
    if not math.isnan(gain["share_from_length"]):
        lines.append(
            f"The reward changed by {gain['total']:+.3g}, and by {gain['at_equal_length']:+.3g} at equal length, so "
            f"{gain['share_from_length']:.0%} of that is length. {gain['overlap']:.0%} of the responses are of a "
            "length that both reach."
        )
    elif gain["overlap"] == 0:
        lines.append("The two models' lengths do not overlap, so length cannot be told from other changes.")
    return lines


def _share(estimate: dict[str, float] | None, signed: bool) -> str:
    if estimate is None or not estimate["prompts"]:
        return "-"
    return "{:{s}.1%} ({:{s}.1%} to {:{s}.1%})".format(*(estimate[x] for x in ("mean", "low", "high")), s="+" * signed)


def _number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.4g}"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(len(row[place]) for row in rows if place < len(row)) for place in range(len(rows[0]))]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip() for row in rows]
