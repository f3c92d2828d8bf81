"""The one reader of responses. Every verifier, judge and environment finds the parts of a response through it.

Each search takes time in proportion to the text, whatever a model has written.
"""

from jaxrl_llm.verifiers.reader.boxes import last_box
from jaxrl_llm.verifiers.reader.calls import tool_calls_in
from jaxrl_llm.verifiers.reader.code import last_code
from jaxrl_llm.verifiers.reader.final_answers import chosen_option, final_answer, short_answer
from jaxrl_llm.verifiers.reader.reasoning import (
    after_prompt,
    after_thinking,
    answer_part,
    has_blocks,
    is_still_thinking,
    last_tagged,
    opens_reasoning,
)

__all__ = [
    "after_prompt",
    "after_thinking",
    "answer_part",
    "chosen_option",
    "final_answer",
    "has_blocks",
    "is_still_thinking",
    "last_box",
    "last_code",
    "last_tagged",
    "opens_reasoning",
    "short_answer",
    "tool_calls_in",
]
