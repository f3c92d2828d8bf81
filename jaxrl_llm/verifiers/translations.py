"""Translations, scored against a reference."""

from typing import Any, Literal

from jaxrl_llm.verifiers.answers import Grade, as_text
from jaxrl_llm.verifiers.reader import has_blocks, last_tagged


def translation(
    completion: str, answer: Any, *, metric: Literal["bleu", "chrf"] = "bleu", tokenize: str = "13a"
) -> Grade:
    """MT-R1-Zero's lexical reward: 1 + BLEU / 100 for the `<translate>` block after the reasoning, and else -3.

    An empty block gets -1. `tokenize` is sacreBLEU's, such as "zh". Add a reward of your own for a COMET score.
    """
    import sacrebleu

    if (gold := as_text(answer)) is None:
        return None
    is_valid, said = has_blocks(completion, "think", "translate"), (last_tagged(completion, "translate") or "").strip()
    if not (is_valid and said):
        return {"reward": -1.0 if is_valid else -3.0, "correct": 0.0, "score": 0.0}
    found = (
        sacrebleu.sentence_bleu(said, [gold], tokenize=tokenize)
        if metric == "bleu"
        else sacrebleu.sentence_chrf(said, [gold])
    )
    score = round(found.score / 100, 9)
    return {"reward": 1 + score, "correct": float(score == 1), "score": score}
