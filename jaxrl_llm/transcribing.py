"""Responses token by token, as the lines of `samples.jsonl` have them."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def records(rollout: Any, facts: Mapping[str, Any], advantages: Any, rows: Iterable[int]) -> list[dict[str, Any]]:
    """One for each response in those `rows` of a `Rollout` on the host. Each of `facts` is `[B,G]`."""
    spell = rollout.spelling or (lambda ids: [f" {token}" for token in ids])
    prompts = rollout.prompts
    given = np.asarray(np.nan if advantages is None else advantages, float)
    given = np.broadcast_to(given[..., None] if given.ndim == 2 else given, rollout.tokens.shape)
    lines = []
    for b in rows:
        prompt = shortened(spell(prompts.tokens[b, : prompts.length[b]].tolist()))
        for g in np.flatnonzero(rollout.valid[b]).tolist():
            own = b, g, slice(int(rollout.length[b, g]))
            written = rollout.written[own]
            record = {name: x[b].tolist()[g] for name, x in facts.items()}
            record |= {"group": int(b), "prompt": prompt, "tokens": spell(rollout.tokens[own].tolist())}
            record["logprobs"] = _rounded(np.where(written, rollout.logprobs[own], np.nan))
            distinct = _rounded(np.unique(given[own][written]))
            record["advantages"] = _rounded(given[own]) if len(distinct) > 1 else next(iter(distinct), None)
            lines.append(record)
    return lines


def shortened(texts: Iterable[str]) -> str:
    """The tokens' text, with a count for a run of one control token, such as an image's."""
    runs = ((text, sum(1 for _ in run)) for text, run in itertools.groupby(texts))
    return "".join(
        f"{x} x {count} " if count > 3 and x.startswith("<") and len(x) > 2 else x * count for x, count in runs
    )


def _rounded(values: np.ndarray) -> list[float | None]:
    return [float(f"{x:.4g}") if np.isfinite(x) else None for x in values]
