"""Language models as judges: `Judge` and its `questions`, the rewards made of them, and data to train one on."""

from jaxrl_llm import verifiers
from jaxrl_llm.judges import questions
from jaxrl_llm.judges import training_data as training_data
from jaxrl_llm.judges.asking import Judge
from jaxrl_llm.judges.comparative import against_random, all_pairs, judge_group, judge_pair, tournament
from jaxrl_llm.judges.contests import knockout, pairwise_advantages
from jaxrl_llm.judges.evidence import chained_share, evidence_chain
from jaxrl_llm.judges.pointwise import consistent, judge, judge_rating, judge_reference, judge_steps, principle
from jaxrl_llm.judges.questions import Question
from jaxrl_llm.judges.rubrics import Criterion, nuggets, rubric, rubric_score
from jaxrl_llm.judges.rules import extract_rules
from jaxrl_llm.judges.training_data import as_comparisons, as_scorings, as_verdicts
from jaxrl_llm.rewards.from_verifier import lifted

best_scored = lifted(verifiers.best_scored, "correct")
right_verdict = lifted(verifiers.right_verdict)

REWARDS = {
    factory.__name__: factory
    for factory in (
        *(judge, judge_rating, judge_reference, judge_steps, consistent, principle),
        *(rubric, nuggets, evidence_chain),
        *(judge_pair, judge_group, tournament, against_random, all_pairs),
        *(best_scored, right_verdict),
    )
}
"""Those that a config's `reward` can name."""

__all__ = [
    "Criterion",
    "Judge",
    "Question",
    "against_random",
    "all_pairs",
    "as_comparisons",
    "as_scorings",
    "as_verdicts",
    "best_scored",
    "chained_share",
    "consistent",
    "evidence_chain",
    "extract_rules",
    "judge",
    "judge_group",
    "judge_pair",
    "judge_rating",
    "judge_reference",
    "judge_steps",
    "knockout",
    "nuggets",
    "pairwise_advantages",
    "principle",
    "questions",
    "right_verdict",
    "rubric",
    "rubric_score",
    "tournament",
]
