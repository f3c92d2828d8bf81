"""The reward of "Chaining the Evidence: Robust Reinforcement Learning for Deep Search Agents ...", which is CaRR."""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jaxrl_llm.chat import quoted
from jaxrl_llm.chat.naming import Named
from jaxrl_llm.data import Example
from jaxrl_llm.errors import require
from jaxrl_llm.judges.asking import Judge
from jaxrl_llm.judges.lifting import case_of, judged, make_judge
from jaxrl_llm.judges.questions import Question
from jaxrl_llm.rewards import Completion, Reward
from jaxrl_llm.rewards.hosted import cell
from jaxrl_llm.verifiers.answers import structured
from jaxrl_llm.verifiers.verdicts import YES_OR_NO

_ANSWER = "E0"
_ENTITY = re.compile(r"<(E\d+)>")


def chained_share(statements: Sequence[str], supported: Collection[int]) -> float:
    """The share of `statements` that are `supported`, by place, and joined to <E0> by others that are."""
    reached, counted = {_ANSWER}, set[int]()
    while new := {place for place in supported if place not in counted and _entities(statements[place]) & reached}:
        counted |= new
        reached |= _entities(*(statements[place] for place in new))
    return len(counted) / len(statements)


def evidence_chain(
    pages: int = 20, model: Judge | Named = None, name: str = "evidence_chain", **settings: Any
) -> Reward:
    """CaRR's reward: the `chained_share` of the row's `statements` that a judge finds supported.

    Those are single hops over hidden entities <E0>, <E1>, ..., of which <E0> is the answer; without them the question
    is the only hop. One is supported if the response names its entities, and the first `pages` of the row's `documents`
    that it cites, as [1], bear it out. The authors have the judge write the names into the statements; here it reads
    them in the response, so each verdict is a yes or no.
    """
    require(pages >= 1, f"At least 1 page must count, not {pages}.")

    def score(judge: Judge, completions: Sequence[Completion]) -> list[Any]:
        cases = [_Case.of(x, pages) for x in completions]
        named = _affirmed(judge, [case.about_entities() for case in cases])
        backed = _affirmed(judge, [case.about_statements(x or ()) for case, x in zip(cases, named, strict=True)])
        return [
            None if entities is None or places is None else chained_share(case.statements, places)
            for case, entities, places in zip(cases, named, backed, strict=True)
        ]

    return judged(name, make_judge(model, settings), score, needs=["documents"], read=_read)


class _Case(NamedTuple):
    material: list[str]
    statements: list[str]
    cited: list[str]

    @classmethod
    def of(cls, completion: Completion, pages: int) -> "_Case":
        (prompt, response), (statements, documents) = case_of(completion), _read(completion.example)
        numbers = dict.fromkeys(map(int, re.findall(r"\[(\d{1,6})\]", response)))
        cited: list[str] = [
            quoted("page", str(documents[number - 1])) for number in numbers if 1 <= number <= len(documents)
        ]
        return cls([quoted("prompt", prompt), quoted("response", response)], statements, cited[:pages])

    def about_entities(self) -> dict[str, Question]:
        """None is asked of a response that cites nothing, since it supports nothing."""
        material = [*self.material, quoted("statements", _ENTITY.sub(r"\1", "\n".join(self.statements)))]
        return {
            entity: Question.of_choices(material, f"Does the response say outright who or what {entity} is?", YES_OR_NO)
            for entity in sorted(_entities(*self.statements) if self.cited else ())
        }

    def about_statements(self, named: Collection[str]) -> dict[int, Question]:
        task = "With its entities as the response names them, do the pages themselves show that the statement is true?"
        material = [*self.material, *self.cited]
        return {
            place: Question.of_choices([*material, quoted("statement", _ENTITY.sub(r"\1", text))], task, YES_OR_NO)
            for place, text in enumerate(self.statements)
            if _entities(text) <= {*named}
        }


def _affirmed(judge: Judge, asked: Sequence[dict[Any, Question]]) -> list[list[Any] | None]:
    """Of each dictionary, the keys whose question gets a yes."""
    return [
        None if values is None else [key for key, value in zip(own, values, strict=True) if value > 0.5]
        for own, values in zip(asked, judge.all_values([list(own.values()) for own in asked]), strict=True)
    ]


def _read(example: Example) -> tuple[list[str], list[str]]:
    statements = structured(cell(example, "statements")) or [f"<{_ANSWER}> is the answer to the prompt."]
    documents = structured(cell(example, "documents"))
    require(
        isinstance(statements, list)
        and all(isinstance(x, str) and _entities(x) for x in statements)
        and _ANSWER in _entities(*statements),
        f"{example.place}: 'statements' must be a list of texts, each with an entity such as <E1>, and one with <E0>.",
    )
    require(isinstance(documents, list), f"{example.place}: 'documents' must be a list of texts.")
    return statements, documents


def _entities(*statements: str) -> set[str]:
    return set(_ENTITY.findall(" ".join(statements)))
