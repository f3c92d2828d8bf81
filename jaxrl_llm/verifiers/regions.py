"""Boxes (x1, y1, x2, y2), points and spans of time, in the gold's own units."""

import math
import re
from collections.abc import Sequence
from typing import Any

from jaxrl_llm.verifiers.answers import Grade, numbers_in, structured
from jaxrl_llm.verifiers.reader import answer_part, has_blocks

Region = Sequence[float]
_MOST_REGIONS = 1000


def boxes(
    completion: str, answer: Any, trainer_state: Any = None, *, threshold: float | None = 0.5, completeness: float = 0.0
) -> Grade:
    """The sum of the IoUs of boxes matched one to one, best first and at `threshold` or above, over their number.

    With `threshold=None` it is V-Triune's: 0.85 for the first tenth of the run, 0.95 to a quarter, then 0.99. The
    paper divides by the number of gold boxes, which pays for guessing many; here it is the larger of the two counts.

    Args:
        completeness: the weight of a second term, 1 - the mean of both sides' shares of unmatched boxes.
    """
    if threshold is None:
        done = _share_done(trainer_state)
        threshold = 0.85 if done < 0.1 else 0.95 if done < 0.25 else 0.99
    said, gold = _regions(answer_part(completion), 4), _regions(answer, 4)
    if not gold:
        return None
    matched = _matched(said, gold, threshold)
    count, most = len(matched), max(len(said), len(gold))
    whole = (count / len(gold) + (count / len(said) if said else 1)) / 2
    reward = (1 - completeness) * sum(matched) / most + completeness * whole
    return {"reward": reward, "correct": float(count == most)}


def detection(completion: str, answer: Any, trainer_state: Any = None, *, tighten_at: float = 0.5) -> Grade:
    """Vision-R1's: format + recall + precision, each from 0 to 1, for a JSON list of `bbox_2d` and `label`.

    With f(x) = 0 below l, 1 above h and else x: recall is f(the share of gold boxes matched at an IoU of l or more),
    and precision the sum of f(IoU) over the number of boxes given. (l, h) is (0.5, 0.75), and for the IoUs (0.75, 0.9)
    once the share `tighten_at` of the run is done. The authors match by distance and generalised IoU, and tighten at
    step 1,500. Here the best IoU goes first, and labels are not compared.
    """
    low, high = (0.5, 0.75) if _share_done(trainer_state) < tighten_at else (0.75, 0.9)
    text, gold = answer_part(completion).strip(), _regions(answer, 4)
    if not gold:
        return None
    said, listed = _regions(text, 4), structured(text.removeprefix("```json").removesuffix("```").strip())
    is_formed = isinstance(listed, list) and len(listed) == len(said) > 0
    is_formed = is_formed and all(isinstance(x, dict) and {"bbox_2d", "label"} <= x.keys() for x in listed)
    matched = _matched(said, gold, low)
    share = len(matched) / len(gold)
    recall = 0.0 if share < 0.5 else 1.0 if share > 0.75 else share
    precision = sum(1.0 if x > high else x for x in matched) / max(len(said), 1)
    is_right = len(_matched(said, gold, 0.5)) == len(gold) == len(said)
    return {
        "reward": is_formed + recall + precision,
        "correct": float(is_right),
        "recall": recall,
        "precision": precision,
    }


def point(completion: str, answer: Any, action: str | None = None, scale: Any = None) -> Grade:
    """1 if the answer's one point lies in the gold box or on its border, once it is multiplied by the column `scale`.

    With a column `action` it is UI-R1's: 1 for naming that action, 1 for the point (or, unless it is "click", again
    for the action), and 1 for think and answer blocks.
    """
    text, gold = answer_part(completion), _regions(answer, 4)
    if not gold and action in (None, "click"):
        return None
    said, factors = _regions(text, 2), (numbers_in(str(scale or 1)) * 2)[:2]
    place = [x * factor for x, factor in zip(said[0], factors, strict=True)] if len(said) == 1 else []
    place = [math.trunc(x) for x in place] if scale else place
    inside = float(bool(place) and any(box[0] <= place[0] <= box[2] and box[1] <= place[1] <= box[3] for box in gold))
    if action is None:
        return {"reward": inside, "correct": inside}
    named = float(re.findall(r"""action['"]?\s?:\s?['"]?(\w+)""", text) == [action])
    correct = named * inside if action == "click" else named
    return {"reward": named + correct + has_blocks(completion, "think", "answer"), "correct": correct}


def time_span(completion: str, answer: Any, *, threshold: float = 0.5) -> Grade:
    """The IoU of the answer's one span with the gold's, in seconds or as "1:05". It is correct from `threshold` up."""
    said, gold = (_times(x) for x in (answer_part(completion), str(answer)))
    if len(gold) != 2 or gold[0] >= gold[1]:
        return None
    overlap = iou(said, gold) if len(said) == 2 else 0.0
    return {"reward": overlap, "correct": float(overlap >= threshold)}


def iou(first: Region, second: Region) -> float:
    """Each is its lower corner and then its upper one. 0 if one has no extent."""
    half = len(first) // 2

    def size(region: Region) -> float:
        return math.prod(max(high - low, 0) for low, high in zip(region[:half], region[half:], strict=True))

    shared = size([*map(max, first[:half], second[:half]), *map(min, first[half:], second[half:])])
    return shared / (size(first) + size(second) - shared) if shared else 0.0


def _matched(said: Sequence[Region], gold: Sequence[Region], threshold: float) -> list[float]:
    """The IoUs of pairs, taken best first and one to one."""
    pairs, matched = (
        sorted((iou(a, b), i, j) for i, a in enumerate(said) for j, b in enumerate(gold)),
        dict[int, tuple[int, float]](),
    )
    for overlap, i, j in reversed(pairs):
        if overlap >= threshold and overlap > 0 and i not in matched and all(j != x for x, _ in matched.values()):
            matched[i] = j, overlap
    return [overlap for _, overlap in matched.values()]


def _share_done(trainer_state: Any) -> float:
    steps = getattr(trainer_state, "max_steps", None)
    return trainer_state.global_step / steps if steps else 0


def _regions(value: Any, size: int) -> list[list[float]]:
    """Each bracket of `size` numbers; or, if there is none, all the numbers, if there are that many."""
    text = str(value)
    found = [x for x in map(numbers_in, re.findall(r"[\[(][^\[\]()]*[\])]", text)) if len(x) == size]
    found = found or [x for x in [numbers_in(text)] if len(x) == size]
    return found if len(found) <= _MOST_REGIONS else []


def _times(text: str) -> list[float]:
    found = re.findall(r"(?<![\d.:])\d{1,9}(?::\d\d){0,2}(?:\.\d+)?(?!\d)", text, re.ASCII)
    return [sum(float(x) * 60**place for place, x in enumerate(reversed(time.split(":")))) for time in found]
