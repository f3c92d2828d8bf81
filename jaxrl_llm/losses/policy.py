"""The policy-gradient loss, put together from a ratio, a surrogate, a weight and an aggregation."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm import masked
from jaxrl_llm.calls import recorded
from jaxrl_llm.functional import log_ratio
from jaxrl_llm.losses.aggregation import Reduce, token_mean
from jaxrl_llm.losses.base import Loss, Outputs, Result, term
from jaxrl_llm.losses.ratios import Ratio, anchor, token_ratio
from jaxrl_llm.losses.surrogates import Surrogate, clip
from jaxrl_llm.losses.weights import Weight, weigh
from jaxrl_llm.parts import Part
from jaxrl_llm.types import Batch

_PPO_CLIP = clip(0.2)


@recorded
def policy_gradient(
    ratio: Ratio = token_ratio,
    surrogate: Surrogate = _PPO_CLIP,
    reduce: Reduce = token_mean,
    weight: Weight | None = None,
) -> Loss:
    """The policy-gradient loss of PPO, GRPO and their kin, put together from four independent parts.

        loss = reduce(weight * surrogate(ratio, advantages, logprobs))

    The ratio is taken against `batch.old_logprobs`; for a guided or replayed response, against the log-probabilities
    that it was sampled with. The advantages may be one for each token or one for each response.

    It reports `clip_fraction`: of the tokens with an advantage, the share that the surrogate gives no gradient. It is
    separable if its parts all declare that they are; a surrogate, being elementwise, always is.

    Args:
        ratio: turns the tokens' log-ratios into importance ratios, as `token_ratio` and `sequence_ratio` do.
        surrogate: gives each token's loss, as `clip()` does, which is the default.
        reduce: turns the tokens' losses into one number.
        weight: gives a factor for each token's loss, which has no gradient.

    Example:
        >>> losses = jrl.losses
        >>> loss = losses.policy_gradient(losses.sequence_ratio, losses.clip(3e-4, 4e-4), losses.sequence_mean)
        >>> algorithm = jrl.Algorithm(jrl.advantages.group_normalised(), loss + losses.kl(0.04))

    References:
        Schulman et al. 2017, [Proximal Policy Optimization Algorithms](https://arxiv.org/abs/1707.06347)
    """
    parts = [Part.of(ratio, "ratio"), replace(Part.of(surrogate, "surrogate"), separable=True)]
    parts += [Part.of(reduce, "aggregation"), *([] if weight is None else [Part.of(weight, "weight")])]
    separable = all(part.separable for part in parts)

    def loss(outputs: Outputs, batch: Batch) -> Result:
        mask = batch.mask
        logprobs = jnp.where(mask, outputs["logprobs"], 0.0)
        advantages = jnp.where(mask, masked.spread(batch.need("advantages"), batch.mask), 0.0)
        ratios = ratio(log_ratio(logprobs, anchor(batch), mask), batch)
        # The slope is that of raising every log-probability, which raises the ratio in proportion.
        values, slope = jax.jvp(
            lambda r, lp: surrogate(r, advantages, lp), (ratios, logprobs), (ratios, jnp.ones_like(logprobs))
        )
        stopped = masked.mean(slope == 0, advantages != 0)
        return reduce(weigh(values, weight, outputs, batch), batch), {"clip_fraction": stopped}

    def relevant(batch: Batch) -> Array:
        # A surrogate with a term of its own, such as a penalty on the ratio, still acts where the advantage is 0.
        probe = jnp.geomspace(1e-3, 1e3, 13).reshape(1, 1, -1)
        acts_anyway = jnp.any(surrogate(probe, jnp.zeros_like(probe), jnp.full_like(probe, -1.5)) != 0)
        return jnp.any(
            batch.mask & ((masked.spread(batch.need("advantages"), batch.mask) != 0) | acts_anyway | (not separable)),
            axis=-1,
        )

    return term(*parts, separable=True, relevant=relevant, uses_advantages=True)(loss)
