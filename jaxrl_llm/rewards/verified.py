"""Each of `jaxrl_llm.verifiers` as a reward. They take its settings, as in `qa(metric="f1")`."""

import collections
from collections.abc import Sequence

from jaxrl_llm import verifiers
from jaxrl_llm.errors import require
from jaxrl_llm.rewards.base import Reward, hosted
from jaxrl_llm.rewards.from_verifier import lifted
from jaxrl_llm.rewards.hosted import Completion, Hosted, Progress, cell

answer_f1 = lifted(verifiers.answer_f1, "correct", "f1")
boxes = lifted(verifiers.boxes, "correct")
checker = lifted(verifiers.checker, waits=True)
code = lifted(verifiers.code, waits=True)
degenerate = lifted(verifiers.degenerate, is_of_form=True)
detection = lifted(verifiers.detection, "correct", "recall", "precision")
format = lifted(verifiers.format, is_of_form=True)
group_rank = lifted(verifiers.group_rank, "correct", "ndcg")
instructions = lifted(verifiers.instructions, "correct")
math = lifted(verifiers.math, waits=True)
multiple_choice = lifted(verifiers.multiple_choice, "correct", "option")
patch = lifted(verifiers.patch, "correct")
point = lifted(verifiers.point, "correct")
qa = lifted(verifiers.qa, "correct", "f1")
reason_rank = lifted(verifiers.reason_rank, "correct", "ndcg")
sql = lifted(verifiers.sql, "correct", "runs", waits=True)
stdio = lifted(verifiers.stdio, waits=True)
thinks = lifted(verifiers.thinks, is_of_form=True)
time_span = lifted(verifiers.time_span, "correct")
tool_calls = lifted(verifiers.tool_calls, "correct", "format")
translation = lifted(verifiers.translation, "correct", "score")


def erank() -> Reward:
    """`verifiers.erank` on rows with a `query_id`, `relevant` and `reference_score`, one for each document.

    Put a query's rows next to each other, and draw them together by `data.bundle`.
    """

    def score(completions: Sequence[Completion], progress: Progress) -> list[float | None]:
        queries, values = collections.defaultdict(list), dict[int, float | None]()
        for index, x in enumerate(completions):
            queries[str(cell(x.example, "query_id"))].append(index)
        for indices in queries.values():
            rows = [completions[index].example for index in indices]
            for row in rows:
                require(cell(row, "reference_score") is not None, f"{row.place}: ERank needs a 'reference_score'.")
            relevant = [str(cell(row, "relevant")).lower() in ("1", "1.0", "true") for row in rows]
            references = [float(cell(row, "reference_score")) for row in rows]
            values |= zip(
                indices, verifiers.erank([completions[i].response for i in indices], relevant, references), strict=True
            )
        return [values[index] for index in range(len(completions))]

    return hosted("erank", Hosted(score, needs=("query_id", "relevant", "reference_score"), together=True))
