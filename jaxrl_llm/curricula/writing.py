"""Having a model write new problems on what a policy finds hard, and check them."""

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxrl_llm import chat
from jaxrl_llm.chat import ChatModel, sharing
from jaxrl_llm.data import Example
from jaxrl_llm.verifiers.reader import after_thinking, last_box, last_tagged

_CONCEPTS = (
    "{problem}\n\nName the concepts that this problem tests, at most five, one on each line. Write nothing else."
)
_WRITE = (
    "{example}\n\nWrite one new problem in the style of this example, and of about its length. It must have a single "
    "short answer, and test: {concepts}. Put it between <problem> and </problem>, without its solution."
)
_CHECK = "{problem}\n\nIs this a complete and clear problem, with exactly one right answer? Reply yes or no."
_SOLVE = "{problem}\n\nSolve it, and put the final answer between <answer> and </answer>."
_MOST_CONCEPTS = 3


@dataclass(frozen=True)
class Writer:
    model: ChatModel
    votes: int
    max_tokens: int

    def problems(
        self, seeds: Sequence[Example], kinds: Sequence[int], random: np.random.RandomState
    ) -> list[tuple[int, str, str]]:
        """At most one for each of `seeds`, as (its place, question, answer). Seeds of a kind pool their concepts."""
        asked = [_CONCEPTS.format(problem=chat.quoted("problem", x.prompt)) for x in seeds]
        pools = collections.defaultdict[int, dict[str, None]](dict)
        for kind, text in zip(kinds, self._texts(asked), strict=True):
            lines = (re.sub(r"^\W*(\d+[.)])?\s*", "", line).strip() for line in text.splitlines()[:5])
            pools[kind] |= dict.fromkeys(filter(None, lines))

        def request(seed: Example, kind: int) -> str:
            concepts = "; ".join(random.permutation(list(pools[kind]))[:_MOST_CONCEPTS]) or "the same concepts"
            return _WRITE.format(example=chat.quoted("example", seed.prompt), concepts=chat.escaped(concepts))

        written = self._texts(list(map(request, seeds, kinds)), 1.0, int(random.randint(2**31)))
        places = {(last_tagged(text, "problem") or "").strip(): place for place, text in enumerate(written)}
        questions = self._sound([x for x in places if x])
        return [(places[x], x, answer) for x, answer in zip(questions, self._answers(questions), strict=True) if answer]

    def _sound(self, questions: list[str]) -> list[str]:
        chats = [_CHECK.format(problem=chat.quoted("problem", x)) for x in questions]
        found = sharing.shared_out(lambda own: self.model.logprobs(own, ["yes", "no"]), chats)
        return [x for x, odds in zip(questions, found, strict=True) if odds and odds[0] > odds[1]]

    def _answers(self, questions: list[str]) -> list[str]:
        """For each, the one that over half of the votes give, or an empty text."""
        chats = [_SOLVE.format(problem=chat.quoted("problem", x)) for x in questions]
        rounds = [self._texts(chats, 0.7 * (self.votes > 1), vote) for vote in range(self.votes)]
        counts = (collections.Counter(map(_stated, own)).most_common(1)[0] for own in zip(*rounds, strict=True))
        return [answer if 2 * count > self.votes else "" for answer, count in counts]

    def _texts(self, chats: Sequence[str], temperature: float = 0.0, seed: int = 0) -> list[str]:
        return [after_thinking(x).strip() for x in sharing.texts(self.model, chats, self.max_tokens, temperature, seed)]


def _stated(text: str) -> str:
    block = last_tagged(text, "answer")
    return " ".join((last_box(block or text) or block or "").split())
