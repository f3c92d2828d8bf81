"""Methods that train some tokens more than others."""

from typing import Any

from jaxrl_llm import losses
from jaxrl_llm.parts import Coefficient
from jaxrl_llm.recipes.composition import compose
from jaxrl_llm.recipes.trust_regions import dapo
from jaxrl_llm.responses import dynamic_sampling
from jaxrl_llm.train import Algorithm


def high_entropy(share: float = 0.2, rescale: bool = False, **changes: Any) -> Algorithm:
    """From "Beyond the 80/20 Rule: High-Entropy Minority Tokens Drive Effective Reinforcement Learning for LLM
    Reasoning".

    DAPO on the `share` of tokens with the highest entropy. It divides by all tokens, as TRL does, or with `rescale`
    by the kept ones.
    """
    kept, other = losses.high_entropy(share, rescale), changes.get("weight")
    changes["weight"] = kept if other is None else losses.all_of(kept, other)
    return dapo(**changes)


def clip_cov(share: float = 2e-4, low: float = 1.0, high: float = 5.0, **changes: Any) -> Algorithm:
    """Clip-Cov: "The Entropy Mechanism of Reinforcement Learning for Reasoning Language Models".

    GRPO's loss as a mean over tokens, without a random `share` of them, drawn from those whose
    (A - mean A) (log p - mean log p) lies between `low` and `high`.
    """
    weight = losses.clip_cov(share, low, high, changes.get("clip_low", 0.2), changes.get("clip_high", 0.2))
    return compose(changes, weight=weight, reduce=losses.token_mean)


def kl_cov(share: float = 2e-4, coef: float = 1.0, **changes: Any) -> Algorithm:
    """KL-Cov, from "The Entropy Mechanism of Reinforcement Learning for Reasoning Language Models": -ratio * advantage
    with no clip, plus coef |log ratio| on the `share` of tokens with the highest covariance.

    The penalty acts from a rollout's second update on. `coef` is 1 in verl's function and 0.1 in its settings.
    """
    penalty = losses.drift(coef, losses.absolute, weight=losses.high_covariance(share))
    own = dict(surrogate=losses.unclipped, reduce=losses.token_mean, regulariser=penalty)
    return compose(changes, update_epochs=2, **own)


def thr(steer: float = 0.1, threshold: float = 0.0, **changes: Any) -> Algorithm:
    """THR: "Token Hidden Reward: Steering Exploration-Exploitation in Group Relative Deep Reinforcement Learning".

    GRPO with dynamic sampling, and each token weighted by [|THR| > threshold] (1 + steer sign(THR)), where THR is its
    effect on the likelihood of its group's right responses. Unconfirmed: see `losses.hidden_reward`.
    """
    return compose(changes, weight=losses.hidden_reward(steer, threshold), refill=dynamic_sampling(), kl_coef=1e-4)


def tw_grpo(most: float = 1.7, kl_coef: Coefficient = 0.0, **changes: Any) -> Algorithm:
    """TW-GRPO: "Reinforcing Video Reasoning with Focused Thinking".

    GRPO's loss and KL term as a mean over tokens, with each position weighted from 1 to `most` by how far the group's
    distributions there lie apart. Unlike in the authors' code, the weight has no gradient.
    """
    weight = losses.divergent_positions(most)
    penalty = losses.kl(kl_coef, weight=weight) if kl_coef else None
    return compose(changes, weight=weight, reduce=losses.token_mean, regulariser=penalty)
