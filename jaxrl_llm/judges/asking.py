"""A judge: a model, and the way in which it is asked. Nothing here knows of rewards or training."""

import dataclasses
import logging
import math
import random
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from jaxrl_llm import chat
from jaxrl_llm.chat import Chat, ChatModel
from jaxrl_llm.chat.base import as_messages
from jaxrl_llm.chat.naming import Named
from jaxrl_llm.data.messages import Messages
from jaxrl_llm.errors import require
from jaxrl_llm.judges import questions
from jaxrl_llm.judges.questions import Question

T = TypeVar("T")
Numbers: TypeAlias = list[float] | None

_RETHINK = "Wait. Go over your reasoning once more."
_log = logging.getLogger(__name__)


class Vote(NamedTuple):
    numbers: list[float]
    text: str = ""
    logprobs: Sequence[float] = ()
    """For a soft verdict, those of the question's choices."""


@dataclass(frozen=True)
class Judge:
    """A language model that grades responses. Each method takes a batch, and gives None where the model failed, was cut
    off, or wrote no readable verdict.
    """

    model: Named = None
    soft: bool = False
    """Whether a verdict is the mean of the choices' numbers under the probabilities of its token."""
    reason: bool | None = None
    """Whether the model thinks before its verdict. By default it does, unless it is soft."""
    votes: int = 1
    """How many verdicts are drawn. Those that can be read are averaged."""
    temperature: float | None = None
    """By default 0 for one vote, and 0.7 for more."""
    max_tokens: int = 512
    rethinks: int = 0
    """How often it is told to wait and think again, as in J1."""
    meta: "Judge | None" = None
    """Rates each vote, of which only the better half then counts, as in DeepSeek-GRM."""

    def __post_init__(self) -> None:
        vars(self)["model"] = chat.resolve(self.model)
        vars(self)["reason"] = not self.soft if self.reason is None else self.reason
        vars(self)["temperature"] = 0.7 * (self.votes > 1) if self.temperature is None else self.temperature
        for name, lowest in dict(votes=1, max_tokens=1, rethinks=0).items():
            value = getattr(self, name)
            require(isinstance(value, int) and value >= lowest, f"{name} must be {lowest} or more, not {value!r}.")
        require(self.votes == 1 or bool(self.temperature), "At temperature 0 all votes are the same. Raise it.")
        require(self.votes == 1 or self.reason or not self.soft, "Soft votes differ only by reasoning. Set reason.")
        require(bool(self.reason) or not self.rethinks, "Only a judge that reasons can think again. Set reason.")
        require(isinstance(self.meta, Judge | None), "`meta` must be a Judge, as in meta=Judge(soft=True).")
        require(self.meta is None or self.votes > 1, "A meta judge chooses among votes. Raise `votes`.")

    @property
    def models(self) -> list[ChatModel]:
        return [chat.resolve(self.model), *(self.meta.models if self.meta else ())]

    def with_policy(self, policy: ChatModel) -> "Judge":
        """With `policy` in the place of `chat.POLICY`."""
        model = policy if self.model is chat.POLICY else self.model
        return dataclasses.replace(self, model=model, meta=self.meta and self.meta.with_policy(policy))

    def verdicts(self, cases: Iterable[tuple[Chat, str] | tuple[Chat, str, str | None]]) -> list[float | None]:
        """For each (prompt, response) or (prompt, response, reference), from 0 for wrong to 1 for right."""
        return self.values([questions.correctness(*case) for case in cases])

    def step_verdicts(self, cases: Sequence[tuple[Chat, Sequence[str]]]) -> list[Numbers]:
        """For each (prompt, steps), from 0 to 1 for each step. A soft judge is asked once a step, and others once."""
        if not self.soft:
            found = iter(self.answers([questions.step_marks(*case) for case in cases if case[1]]))
            return [next(found) if steps else [] for _, steps in cases]
        return self.all_values([[questions.last_step(x, own[: n + 1]) for n in range(len(own))] for x, own in cases])

    def preferences(self, pairs: Sequence[tuple[Chat, str, str]], criterion: str = "") -> list[float | None]:
        """For each (prompt, a, b), from 0 if b is better to 1 if a is. It is the mean of both orders."""
        asked = [[questions.comparison(x, *order, criterion) for order in ((a, b), (b, a))] for x, a, b in pairs]
        return [None if both is None else 0.5 + (both[0] - both[1]) / 2 for both in self.all_values(asked)]

    def scores(self, groups: Sequence[tuple[Chat, Sequence[str]]], criterion: str = "") -> list[Numbers]:
        """For each (prompt, responses), their scores from 1 to 10. Each vote sees them in another order."""
        return self._shuffled(questions.scores, groups, criterion)

    def rankings(self, groups: Sequence[tuple[Chat, Sequence[str]]], criterion: str = "") -> list[Numbers]:
        """For each (prompt, responses), their ranks, where 0 is the best. Each vote sees them in another order."""
        return self._shuffled(questions.ranking, groups, criterion)

    def answers(self, asked: Sequence[Question]) -> list[Numbers]:
        """Asks each `Question`, and gives the numbers that its verdict stands for."""
        return [_mean(vote.numbers for vote in own) for own in self.ballots([asked] * self.votes)]

    def values(self, asked: Sequence[Question]) -> list[float | None]:
        """`answers` for questions whose verdict is one number."""
        return [None if numbers is None else numbers[0] for numbers in self.answers(asked)]

    def all_values(self, asked: Sequence[Sequence[Question]]) -> list[Numbers]:
        """For each list of such questions all the numbers, or None if one is missing."""
        found = iter(self.values([question for own in asked for question in own]))
        lists = ([next(found) for _ in own] for own in asked)
        return [None if None in own else own for own in lists]  # type: ignore[misc]

    def ballots(self, rounds: Sequence[Sequence[Question]]) -> list[list[Vote]]:
        """The votes that count for each question. `rounds` has the questions once for each vote."""
        cast = [self._vote(asked, seed) for seed, asked in enumerate(rounds)]
        ballots = [
            [(question, vote) for question, vote in zip(asked, votes, strict=True) if vote]
            for asked, votes in zip(zip(*rounds, strict=True), zip(*cast, strict=True), strict=True)
        ]
        if self.meta:
            rated = iter(self.meta.values([questions.soundness(x, vote.text) for own in ballots for x, vote in own]))
            ballots = [_highest(own, [next(rated) for _ in own], math.ceil(len(rounds) / 2)) for own in ballots]
        return [[vote for _, vote in own] for own in ballots]

    def _shuffled(
        self, build: Callable[..., Question], groups: Sequence[tuple[Chat, Sequence[str]]], criterion: str
    ) -> list[Numbers]:
        def in_order(prompt: Chat, texts: Sequence[str], vote: int) -> Question:
            # Sorted first, so that the caller's order has no effect. Every second vote reverses the one before it.
            order = sorted(range(len(texts)), key=texts.__getitem__)
            random.Random(repr((prompt, sorted(texts), vote // 2))).shuffle(order)
            order = order[:: -1 if vote % 2 else 1]
            shown = build(prompt, [texts[place] for place in order], criterion)
            return dataclasses.replace(shown, read=lambda x: (y := shown.read(x)) and [y[n] for n in np.argsort(order)])

        rounds = [[in_order(*group, vote) for group in groups] for vote in range(self.votes)]
        return [_mean(vote.numbers for vote in own) for own in self.ballots(rounds)]

    def _vote(self, asked: Sequence[Question], seed: int) -> list[Vote | None]:
        require(not self.soft or all(x.choices for x in asked), "This verdict is a list, so it cannot be soft.")
        chats = {place: as_messages(x.prompt(bool(self.reason))) for place, x in enumerate(asked)}
        texts: dict[int, str] = {}
        for turn in range(1 + self.rethinks if self.reason or not self.soft else 0):
            if turn:
                chats = _continued(chats, texts, lambda place: f"{_RETHINK} {asked[place].request(True)}")
            texts = self._written(chats, seed)
        if self.soft:
            chats = _continued(chats, texts, lambda place: asked[place].request(False)) if self.reason else chats
            found = self._weighed(asked, chats, texts)
        else:
            found = {place: Vote(x, text) for place, text in texts.items() if (x := asked[place].read(text))}
            if unread := [text for place, text in texts.items() if place not in found]:
                _log.warning("%d of the judge's replies have no verdict; one ends %r.", len(unread), unread[0][-80:])
        return [found.get(place) for place in range(len(asked))]

    def _written(self, chats: dict[int, Messages], seed: int) -> dict[int, str]:
        replies = self.models[0].replies(list(chats.values()), self.max_tokens, self.temperature or 0.0, seed)
        if not self.soft and (cut := sum(1 for reply in replies if reply and not reply.finished)):
            _log.warning("%d of the judge's replies were cut off. Raise its max_tokens (%d).", cut, self.max_tokens)
        return {place: x.text for place, x in zip(chats, replies, strict=True) if x and (x.finished or self.soft)}

    def _weighed(self, asked: Sequence[Question], chats: dict[int, Messages], texts: dict[int, str]) -> dict[int, Vote]:
        found = {}
        for choices in dict.fromkeys(tuple(asked[place].choices) for place in chats):
            places = [place for place in chats if tuple(asked[place].choices) == choices]
            for place, logprobs in zip(
                places, self.models[0].logprobs([chats[x] for x in places], choices), strict=True
            ):
                if logprobs is not None:
                    mean = np.average(
                        [*asked[place].choices.values()], weights=np.exp(np.subtract(logprobs, max(logprobs)))
                    )
                    found[place] = Vote([float(mean)], texts.get(place, ""), logprobs)
        return found


def _continued(chats: dict[int, Messages], texts: dict[int, str], request: Callable[[int], str]) -> dict[int, Messages]:
    return {
        place: [*chats[place], {"role": "assistant", "content": text}, {"role": "user", "content": request(place)}]
        for place, text in texts.items()
    }


def _mean(votes: Iterable[list[float]]) -> Numbers:
    return [statistics.fmean(column) for column in zip(*votes, strict=True)] or None


def _highest(items: Sequence[T], ratings: Sequence[float | None], count: int) -> list[T]:
    rated = [(rating, item) for rating, item in zip(ratings, items, strict=True) if rating is not None]
    return [item for _, item in sorted(rated, key=lambda pair: -pair[0])[:count]]
