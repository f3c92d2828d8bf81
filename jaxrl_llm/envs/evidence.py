"""Search in which each round is rewarded for the evidence that it adds."""

import collections
import math
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jaxrl_llm.data import Example
from jaxrl_llm.data.messages import Messages
from jaxrl_llm.envs.tool_use import Tools
from jaxrl_llm.rewards.hosted import cell
from jaxrl_llm.rollout import Feedback
from jaxrl_llm.verifiers.answers import structured
from jaxrl_llm.verifiers.text import qa


class StepSearch(Tools):
    """StepSearch's environment: a search earns `weight` times (its information gain - the share of its passages that
    were seen before).

    The gain is the mean, over the row's `gold_passages`, of the rise in each one's best TF-IDF cosine with anything
    found. The measure `keys` is the mean, over its `sub_queries`, of each one's best word F1 with a query.
    """

    def __init__(self, find: Callable[[str, Example], str], weight: float = 0.6) -> None:
        def search(query: str, example: Example, memory: dict[str, Any]) -> str:
            """Finds passages."""
            memory["latest"] = query, (found := find(query, example))
            return found

        super().__init__([search], result="information")
        self.measures, self._weight = [*self.measures, "keys"], weight

    def reset(self, example: Example) -> str | Messages:
        self._gold, self._keys = (_listed(cell(example, name)) for name in ("gold_passages", "sub_queries"))
        self._covered, self._matched, self._seen = [0.0] * len(self._gold), [0.0] * len(self._keys), set[str]()
        return super().reset(example)

    def step(self, message: dict[str, str]) -> Feedback:
        feedback = super().step(message)
        if "latest" not in self._context["memory"]:
            return feedback
        query, text = self._context["memory"].pop("latest")
        found = text.splitlines() or [""]
        gain = _raised(self._covered, _best_cosines(self._gold, found))
        repeats = statistics.fmean(line in self._seen for line in found) * bool(self._gold)
        self._seen.update(found)
        keys = _raised(self._matched, [(qa(query, key) or {"f1": 0.0})["f1"] for key in self._keys])
        return replace(feedback, reward=self._weight * (gain - repeats), measures={**feedback.measures, "keys": keys})


def _listed(value: Any) -> list:
    found = structured(value)
    return found if isinstance(found, list) else [found] if found else []


def _raised(best: list[float], new: Sequence[float]) -> float:
    """Raises `best` to `new` where that is higher, and returns the mean rise."""
    before, best[:] = sum(best), map(max, best, new)
    return (sum(best) - before) / max(len(best), 1)


def _best_cosines(gold: Sequence[str], found: Sequence[str]) -> list[float]:
    counts = [collections.Counter(re.findall(r"\w+", str(text).lower())) for text in (*gold, *found)]
    spread = collections.Counter(word for count in counts for word in count)
    vectors = [{w: n * (math.log((1 + len(counts)) / (1 + spread[w])) + 1) for w, n in x.items()} for x in counts]

    def cosine(a: dict[str, float], b: dict[str, float]) -> float:
        return sum(x * b.get(word, 0) for word, x in a.items()) / (
            math.hypot(*a.values()) * math.hypot(*b.values()) or 1
        )

    return [max(cosine(a, b) for b in vectors[len(gold) :]) for a in vectors[: len(gold)]]
