"""Router-R1's environment, in which the policy puts questions to other models, at a price."""

import math
import re
from collections.abc import Mapping

from jaxrl_llm import chat
from jaxrl_llm.chat.naming import Named
from jaxrl_llm.data import Example
from jaxrl_llm.data.messages import Messages
from jaxrl_llm.data.preparations import extended
from jaxrl_llm.errors import require, unknown
from jaxrl_llm.rollout import Environment, Feedback
from jaxrl_llm.verifiers.reader import last_tagged

_TAGS = re.compile(r"(</?(?:think|search|information|answer)>)")
_HOW = (
    "Start by reasoning between <think> and </think>. To ask a model, write <search>its name: your question</search>; "
    "it replies within <information>. End with your answer between <answer> and </answer>."
)


class Router(Environment):
    """Router-R1's environment: `<search>name: question</search>` asks that model of the `pool`, and costs its price for
    each token it writes.

    A turn is `malformed` unless it is filled `<think>` blocks, of which the first turn needs one, and then one call of
    a known model or the answer. If a model fails, the episode is unscored.

    Args:
        pool: models by the names that the policy calls them. By default there is one, the default model.
        prices: by name; 1 where there is none.
        descriptions: by name, what the policy is told of a model.
    """

    stops = ("</search>", "</answer>")

    def __init__(
        self,
        pool: Mapping[str, Named] | None = None,
        prices: Mapping[str, float] | None = None,
        descriptions: Mapping[str, str] | None = None,
        max_tokens: int = 256,
    ) -> None:
        require(isinstance(pool, Mapping | None), "The pool must be a dictionary, as {small: 'HUB_ID', large: ...}.")
        self._pool = {name: chat.resolve(model) for name, model in (pool or {"assistant": None}).items()}
        self._prices, self._max_tokens = dict.fromkeys(self._pool, 1.0) | dict(prices or {}), max_tokens
        for name in {*self._prices, *(descriptions or {})} - self._pool.keys():
            raise unknown("model of the pool", name, self._pool)
        require(all(0 <= x < math.inf for x in self._prices.values()), f"Prices must be 0 or more: {self._prices}.")
        self._listing = "".join(
            f"{name} (price {price:g}) {(descriptions or {}).get(name, '')}".rstrip() + "\n"
            for name, price in self._prices.items()
        )
        self.measures = ["calls", "cost", "malformed", "answered", *(f"calls/{name}" for name in self._pool)]

    def reset(self, example: Example) -> str | Messages:
        for model in self._pool.values():
            model.check()
        self._is_first = True
        return extended(example.prompt, f"\n\nModels:\n{self._listing}{_HOW}")

    def step(self, message: dict[str, str]) -> Feedback:
        text, is_first, self._is_first = message["content"], self._is_first, False
        measures = {"malformed": float(not _is_well_formed(text, is_first))}
        if last_tagged(text, "answer") is not None:
            return Feedback(done=True, measures=measures | {"answered": 1})
        call = (last_tagged(text, "search") or "").strip()
        name = max((x for x in self._pool if call.lower().startswith(f"{x.lower()}:")), key=len, default=None)
        if name is None or not (question := call[len(name) + 1 :].strip()):
            correction = f"\nThat was neither an answer nor a question to {' or '.join(self._pool)}.\n"
            return Feedback(correction, measures={"malformed": 1})
        (reply,) = self._pool[name].replies([chat.escaped(question)], self._max_tokens)
        if reply is None:
            return Feedback(reward=math.nan, done=True)
        measures |= {"calls": 1, f"calls/{name}": 1, "cost": self._prices[name] * reply.tokens}
        return Feedback(f"\n<information>{chat.escaped(reply.text.strip())}</information>\n", measures=measures)


def _is_well_formed(turn: str, is_first: bool) -> bool:
    pieces = _TAGS.split(turn)
    shape = rf"(<think></think>){'+' if is_first else '*'}(<search></search>|<answer></answer>)"
    is_bare = not pieces[-1].strip() and not (is_first and pieces[0].strip())
    return bool(re.fullmatch(shape, "".join(pieces[1::2]))) and is_bare and all(x.strip() for x in pieces[2::4])
