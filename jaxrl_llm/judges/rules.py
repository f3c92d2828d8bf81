"""Finding a rubric in preference data."""

import re
from collections.abc import Iterable

from jaxrl_llm import chat
from jaxrl_llm.chat import quoted
from jaxrl_llm.chat.naming import Named
from jaxrl_llm.data import Example
from jaxrl_llm.errors import require
from jaxrl_llm.judges.training_data import best_and_worst
from jaxrl_llm.verifiers.reader import after_thinking

_LIST = 'Write each rule on a line of its own that starts with "- ", as a statement about a good response.'


def extract_rules(examples: Iterable[Example], model: Named, max_tokens: int = 1024, at_once: int = 100) -> list[str]:
    """AutoRule: "Reasoning Chain-of-thought Extracted Rule-based Rewards Improve Preference Learning". For `rubric`.

    The model explains why each row's better response was preferred, draws rules from each explanation, and merges
    those, `at_once` at a time, until they fit one request or grow no fewer. A row on which it fails is passed over.
    """
    helper = chat.resolve(model)

    def ask(prompts: Iterable[str]) -> list[str | None]:
        return [x.text if x and x.finished else None for x in helper.replies(list(prompts), max_tokens)]

    def rules_in(replies: Iterable[str | None]) -> list[str]:
        lines = (re.findall(r"^[ \t]*[-*] +(\S.*)", after_thinking(text or ""), re.MULTILINE) for text in replies)
        return list(dict.fromkeys(rule.strip() for own in lines for rule in own))

    explanations = ask(
        "\n\n".join([*map(quoted, ("prompt", "preferred", "other"), pair), "Explain why that response was preferred."])
        for pair in filter(None, map(best_and_worst, examples))
    )
    request = f"Which general rules does this explanation rest on? {_LIST}"
    rules = rules_in(ask(f"{quoted('explanation', text)}\n\n{request}" for text in explanations if text))
    require(bool(rules), "No rule was found. Give rows with a better and a worse response, or a stronger model.")
    while True:
        lists = ["\n".join(f"- {x}" for x in rules[start : start + at_once]) for start in range(0, len(rules), at_once)]
        replies = ask(f"{quoted('rules', text)}\n\nMerge the rules that say the same. {_LIST}" for text in lists)
        merged = rules_in(new if rules_in([new]) else old for old, new in zip(lists, replies, strict=True))
        if len(lists) == 1 or len(merged) >= len(rules):
            return merged
        rules = merged
