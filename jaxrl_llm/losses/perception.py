"""A loss that makes responses depend on what their prompt's images show."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxrl_llm import readouts
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import UserError, require
from jaxrl_llm.functional import k3, log_ratio
from jaxrl_llm.losses.aggregation import Reduce, token_mean
from jaxrl_llm.losses.base import Loss, Outputs, Result, term
from jaxrl_llm.parts import Coefficient, Probe, Transform, coefficient
from jaxrl_llm.types import Batch

_MASKED = "masked_logprobs"
_MOST_DIVERGENCE = 10.0


@recorded
def perception(coef: Coefficient = 0.01, share: float = 0.6, patch: int = 14, reduce: Reduce = token_mean) -> Loss:
    """PAPO's: -coef * reduce(min(k3(log p - log p_masked), 10)), whose mean it reports as `kl/perception`.

    p_masked is the policy's before the updates, with a random `share` of the prompt's pixels black, in squares of
    `patch` pixels. A group shares one mask.
    """
    require(0 < share <= 1 and patch >= 1, f"Need a share in (0, 1] and a patch of 1 or more, not {share} and {patch}.")

    @Transform.using(uses_model=True)
    def read_masked(batch: Batch, model: Probe) -> Batch:
        if (images := batch.prompts.images) is None:
            raise UserError("This algorithm masks the prompts' images, but they have none. Give data with images.")
        *leading, side, _, _ = images.pixels.shape
        square = jnp.arange(side) // patch
        is_black = jax.random.bernoulli(batch.need("key"), share, (*leading, *[-(-side // patch)] * 2))
        pixels = jnp.where(is_black[..., square[:, None], square, None], 0, images.pixels)
        prompts = replace(batch.prompts, images=replace(images, pixels=pixels, features=None))
        found = model.read(replace(batch, prompts=prompts), {_MASKED: readouts.logprobs})[_MASKED]
        return replace(batch, old=batch.old | {_MASKED: found})

    @term(reduce, separable=True, transforms=(read_masked,))
    def loss(outputs: Outputs, batch: Batch) -> Result:
        values = jnp.minimum(k3(log_ratio(outputs["logprobs"], batch.old[_MASKED], batch.mask)), _MOST_DIVERGENCE)
        return -reduce(values, batch), {"kl/perception": token_mean(values, batch)}

    return loss * coefficient(coef, "The perception's coefficient")
