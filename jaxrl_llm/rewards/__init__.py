"""Rewards: array functions that run inside the jitted step, and Python functions of text that run on the host."""

from jaxrl_llm.rewards.base import Reward, combined, jitted
from jaxrl_llm.rewards.from_verifier import each
from jaxrl_llm.rewards.functions import host, own, text_of
from jaxrl_llm.rewards.hosted import Completion
from jaxrl_llm.rewards.learned import ensemble, reward_model
from jaxrl_llm.rewards.mixing import column, gated, par, routed, where_scored, zero
from jaxrl_llm.rewards.numbers import last_number
from jaxrl_llm.rewards.shaping import episode, finished, length
from jaxrl_llm.rewards.token_tables import exact_match, matches
from jaxrl_llm.rewards.verified import (
    answer_f1,
    boxes,
    checker,
    code,
    degenerate,
    detection,
    erank,
    format,
    group_rank,
    instructions,
    math,
    multiple_choice,
    patch,
    point,
    qa,
    reason_rank,
    sql,
    stdio,
    thinks,
    time_span,
    tool_calls,
    translation,
)
from jaxrl_llm.rewards.votes import cross_vote, majority_vote

__all__ = [
    "Completion",
    "Reward",
    "answer_f1",
    "boxes",
    "checker",
    "code",
    "column",
    "combined",
    "cross_vote",
    "degenerate",
    "detection",
    "each",
    "ensemble",
    "episode",
    "erank",
    "exact_match",
    "finished",
    "format",
    "gated",
    "group_rank",
    "host",
    "instructions",
    "jitted",
    "last_number",
    "length",
    "majority_vote",
    "matches",
    "math",
    "multiple_choice",
    "own",
    "par",
    "patch",
    "point",
    "qa",
    "reason_rank",
    "reward_model",
    "routed",
    "sql",
    "stdio",
    "text_of",
    "thinks",
    "time_span",
    "tool_calls",
    "translation",
    "where_scored",
    "zero",
]
