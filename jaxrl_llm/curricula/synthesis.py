"""A curriculum that adds problems of its own."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxrl_llm import chat
from jaxrl_llm.calls import recorded
from jaxrl_llm.chat.naming import Named
from jaxrl_llm.curricula.base import Curriculum, Examiner, Results, State
from jaxrl_llm.curricula.syllabus import Syllabus
from jaxrl_llm.curricula.writing import Writer
from jaxrl_llm.data import Example
from jaxrl_llm.data.disk_list import View
from jaxrl_llm.data.examples import find_prompt
from jaxrl_llm.data.observations import as_data
from jaxrl_llm.errors import require

_log = logging.getLogger(__name__)


@recorded
def from_weaknesses(
    model: Named = None,
    every: int = 100,
    count: int = 64,
    by: str = "",
    votes: int = 5,
    low: float = 0.25,
    high: float = 0.75,
    max_tokens: int = 512,
    memory_bytes: int = 2**22,
) -> Curriculum:
    """SwS's curriculum, which adds new problems like the policy's weak ones. A row is weak if its pass rate has never
    reached 1/2, and its trend over its draws is negative.

    After each `every` steps, `model` writes up to `count` problems on the concepts of weak rows, for each category in
    proportion to its share of those. One is kept if the model calls it sound, over half of its `votes` agree on an
    answer, the policy's pass rate is from `low` to `high`, and it is no longer than the data's prompts. It has its weak
    row's other columns, and is then drawn as often as any row.
    """
    require(
        min(every, count, votes, memory_bytes) >= 1, "`every`, `count`, `votes` and `memory_bytes` must be above 0."
    )
    require(0 <= low <= high <= 1, f"Pass rates need 0 <= low <= high <= 1, but they are {low} and {high}.")
    writer = Writer(chat.resolve(model), votes, max_tokens)

    def init(syllabus: Syllabus) -> State:
        syllabus.categories(by, optional=True)
        writer.model.check()
        sums = {name: np.zeros(len(syllabus), np.float32) for name in ("draws", "total", "moment", "best")}
        return sums | {"problems": np.zeros(memory_bytes, np.uint8)}

    def observe(state: State, syllabus: Syllabus, results: Results) -> State:
        draws, total, moment, best = (state[name].copy() for name in ("draws", "total", "moment", "best"))
        for row, rate in zip(results.rows, results.pass_rates, strict=True):
            if row < len(syllabus):
                moment[row] += draws[row] * rate
                draws[row], total[row], best[row] = draws[row] + 1, total[row] + rate, max(best[row], rate)
        return state | {"draws": draws, "total": total, "moment": moment, "best": best}

    def measure(state: State, syllabus: Syllabus, examiner: Examiner) -> State:
        weak, lines = _weak(state), _lines(state)
        if examiner.step % every or not weak.any():
            return state
        categories, random = syllabus.categories(by, optional=True), syllabus.random(2**31 + examiner.step)
        own = categories._replace(members=[rows[weak[rows]] for rows in categories.members])
        rows = own.drawn(np.array([weak[rows].mean() for rows in categories.members]), count, random)
        seeds = [x.source or x for x in syllabus.examples(rows)]
        known = {json.loads(line)[1] for line in lines} | {x.prompt for x in seeds if isinstance(x.prompt, str)}
        drafts = writer.problems(seeds, categories.of_row[rows].tolist(), random)
        new = [json.dumps([int(rows[n]), *problem]).encode() for n, *problem in drafts if problem[0] not in known]
        rates = examiner.pass_rates([_example(syllabus, line) for line in new])
        kept = [line for line, rate in zip(new, rates, strict=True) if low - 1e-6 <= rate <= high + 1e-6]
        _log.info("Of %d new problems, %d had an agreed answer and %d suit the policy.", count, len(new), len(kept))
        text = b"".join(line + b"\n" for line in lines + kept)
        if len(text) > memory_bytes:
            _log.warning("The new problems fill memory_bytes=%d, so some are left out. Raise it.", memory_bytes)
            text = text[: text.rfind(b"\n", 0, memory_bytes) + 1]
        return state | {"problems": np.frombuffer(text.ljust(memory_bytes, b"\0"), np.uint8)}

    def choose(state: State, syllabus: Syllabus, draw: int) -> np.ndarray:
        drawn = syllabus.random(draw).randint(len(syllabus) + len(_lines(state)), size=syllabus.count)
        return np.where(drawn < len(syllabus), syllabus.usual(draw), drawn)

    def written(state: State, syllabus: Syllabus) -> Sequence[Example]:
        return View(lambda line: _example(syllabus, line), _lines(state))  # type: ignore[arg-type]

    def metrics(state: State, syllabus: Syllabus) -> dict[str, float]:
        return {"weak": _weak(state).sum(), "written": len(_lines(state))}

    return Curriculum(init, choose, observe, measure, metrics, written)


def _weak(state: State) -> np.ndarray:
    """The slope of a least-squares line has the sign of the covariance of its points."""
    return (state["best"] < 0.5) & (state["moment"] - (state["draws"] - 1) / 2 * state["total"] < -1e-5)


def _lines(state: State) -> list[bytes]:
    return state["problems"].tobytes().partition(b"\0")[0].splitlines()


def _example(syllabus: Syllabus, line: bytes) -> Example:
    row, question, answer = json.loads(line)
    seed, question = syllabus.dataset.examples[row], as_data(syllabus.dataset.tokenizer, question)
    seed = seed.source or seed
    prompt = question if isinstance(seed.prompt, str) else [*seed.prompt[:-1], {"role": "user", "content": question}]
    golds = {name: answer for name in ("answer", "solution", "ground_truth") if name in seed.columns}
    columns = {**seed.columns, **golds, **({key: prompt} if (key := find_prompt(seed.columns)) else {})}
    new = Example(prompt, answer, seed.is_question, columns, f"a problem written from {seed.place}")
    return replace(new, responses=())
