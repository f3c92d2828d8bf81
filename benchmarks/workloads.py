"""What every side trains on: the model, the batch shapes, the prompts and the rewards.

Each side imports this module in its own environment, so it uses the standard library only.
"""

import itertools
import json
import os
import random
import re
import zlib
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Literal, TypedDict

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6

# Words kept from each of the first XQuAD articles: the most for which the templated prompt stays within 512 of
# MODEL's tokens. One count for all would leave some prompts far shorter, since tokens per word vary by article.
_PASSAGE_WORDS = (328, 275, 300, 352, 385, 370)
_NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")


class Example(TypedDict):
    prompt: list[dict[str, str]]
    answer: str


@dataclass(frozen=True)
class Workload:
    """The shape of one GRPO step, and how many of them are timed after a first that pays for compilation."""

    name: str
    prompts_per_step: int
    group_size: int
    max_new_tokens: int
    timed_steps: int
    dtypes: tuple[str, ...]
    source: Literal["gsm8k", "xquad", "easy_and_hard"]
    scoring: Literal["checksum", "correctness"]

    @property
    def steps(self) -> int:
        return 1 + self.timed_steps

    @property
    def responses_per_step(self) -> int:
        return self.prompts_per_step * self.group_size


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("dense", 4, 8, 64, 2, ("float32", "bfloat16"), "gsm8k", "checksum"),
        Workload("long_prompt", 2, 16, 32, 2, ("float32",), "xquad", "checksum"),
        Workload("sampling_only", 8, 8, 256, 2, ("float32",), "gsm8k", "correctness"),
        Workload("natural", 8, 8, 256, 2, ("float32",), "easy_and_hard", "correctness"),
    )
}


def examples(workload: Workload) -> list[Example]:
    """The prompts of all the workload's steps, in the order in which they are trained on."""
    count = workload.steps * workload.prompts_per_step
    rows = {"gsm8k": _gsm8k, "xquad": _xquad, "easy_and_hard": _easy_and_hard}[workload.source](count)
    if len(rows) != count:
        raise ValueError(f"Workload {workload.name} needs {count} rows of {workload.source}, but found {len(rows)}.")
    return rows


def reward(workload: Workload, completion: str, answer: str) -> float:
    """A checksum in [0, 1), which gives every group a gradient, or whether the last number is the answer."""
    if workload.scoring == "checksum":
        return zlib.crc32(completion.encode()) / 2**32
    numbers = _NUMBER.findall(completion)
    return float(bool(numbers) and Decimal(numbers[-1].replace(",", "")) == Decimal(answer.replace(",", "")))


def _data_file(name: str) -> Path:
    folder = os.environ.get("JAXRL_TEST_DATA") or Path(__file__).resolve().parents[2] / "shared" / "data"
    path = Path(folder) / name
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist. Set JAXRL_TEST_DATA to a folder that holds {name}.")
    return path


def _example(question: str, answer: str) -> Example:
    return {"prompt": [{"role": "user", "content": question}], "answer": answer}


def _gsm8k(count: int) -> list[Example]:
    with _data_file("gsm8k/train.jsonl").open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in itertools.islice(lines, count)]
    return [_example(row["question"], row["answer"].rpartition("####")[2].strip()) for row in rows]


def _easy_and_hard(count: int) -> list[Example]:
    """GSM8K's questions, which the model seldom solves, in turn with problems of one step, which it often does."""
    rng, rows = random.Random(0), _gsm8k(count)
    for index in range(1, count, 2):
        first, more = rng.randint(3, 20), rng.randint(2, 9)
        question = f"A shelf holds {first} books, and {more} more are put on it. How many books are on the shelf now?"
        rows[index] = _example(question, str(first + more))
    return rows


def _xquad(count: int) -> list[Example]:
    articles = json.loads(_data_file("xquad/xquad.en.json").read_text(encoding="utf-8"))["data"]
    rows = []
    for index, length in enumerate(_PASSAGE_WORDS[:count]):
        # A short article runs on into the next.
        paragraphs = [paragraph for article in articles[index : index + 2] for paragraph in article["paragraphs"]]
        words = " ".join(paragraph["context"] for paragraph in paragraphs).split()
        passage = " ".join(words[:length])
        asked = paragraphs[0]["qas"][0]
        rows.append(_example(f"{passage}\n\nQuestion: {asked['question']}", asked["answers"][0]["text"]))
    return rows
