"""Where a response's reasoning ends, and the tagged blocks that follow it."""

import re

from jaxrl_llm.verifiers.reader.calls import without_arguments

OPEN, CLOSE = "<think>", "</think>"


class _WithinReasoning(str):
    """A response whose prompt has opened the reasoning. To any other code it is the text that the model wrote."""


def opens_reasoning(prompt_end: str) -> bool:
    """Whether a prompt ends in `<think>`, as some chat templates make it. An ellipsis may follow, as in AutoThink."""
    return prompt_end.rstrip(" \t\r\n.\N{HORIZONTAL ELLIPSIS}").endswith(OPEN)


def after_prompt(prompt_end: str, text: str) -> str:
    """The same text, which remembers for this reader if its prompt has opened the reasoning."""
    return _WithinReasoning(text) if opens_reasoning(prompt_end) else text


def is_still_thinking(completion: str) -> bool:
    """Whether the response ends within its reasoning."""
    bare = without_arguments(completion)
    if CLOSE in bare:
        return bare.rfind(OPEN) > bare.rfind(CLOSE)
    return OPEN in bare or isinstance(completion, _WithinReasoning)


def after_thinking(completion: str) -> str:
    """What follows the reasoning; nothing if that never ends."""
    if is_still_thinking(completion):
        return ""
    end = without_arguments(completion).rfind(CLOSE)
    return completion if end < 0 else completion[end + len(CLOSE) :]


def last_tagged(text: str, tag: str) -> str | None:
    """What the last whole `<tag>` block holds."""
    before, closed, _ = text.rpartition(f"</{tag}>")
    _, opened, inside = before.rpartition(f"<{tag}>")
    return inside if opened and closed else None


def answer_part(completion: str) -> str:
    """The last `<answer>` block after the reasoning, or else all that follows it."""
    text = after_thinking(completion)
    tagged = last_tagged(text, "answer")
    return text if tagged is None else tagged


def has_blocks(completion: str, *tags: str) -> bool:
    """Whether each tag opens and closes exactly once, in this order.

    A first `<think>` may have been in the prompt, and tool calls that follow each other count as one block.
    """
    marks = [mark for tag in tags for mark in (f"<{tag}>", f"</{tag}>")]
    bare = re.sub(r"</tool_call>\s*<tool_call>", "", without_arguments(completion))
    found = re.findall("|".join(map(re.escape, marks)), bare)
    return found == marks or (tags[0] == "think" and found == marks[1:])
