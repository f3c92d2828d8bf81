"""The jitted sampler, its key/value cache, and episodes of several turns."""

from jaxrl_llm.rollout.demonstrations import demonstrated
from jaxrl_llm.rollout.environments import ArrayEnvironment, ArrayFeedback, Environment, Episodes, Feedback
from jaxrl_llm.rollout.episodes import Player
from jaxrl_llm.rollout.sampler import sample
from jaxrl_llm.rollout.sampling import Sampling
from jaxrl_llm.rollout.text import completions
from jaxrl_llm.rollout.transcripts import Episode, Role, Turn

__all__ = [
    "ArrayEnvironment",
    "ArrayFeedback",
    "Environment",
    "Episode",
    "Episodes",
    "Feedback",
    "Player",
    "Role",
    "Sampling",
    "Turn",
    "completions",
    "demonstrated",
    "sample",
]
