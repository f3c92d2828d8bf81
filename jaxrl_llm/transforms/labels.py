"""Labels for a process reward model. `batch.extras` has each on its step's last token, and NaN on all others."""

from dataclasses import replace

import jax.numpy as jnp

from jaxrl_llm import masked
from jaxrl_llm.calls import recorded
from jaxrl_llm.errors import require
from jaxrl_llm.extras import STEP_LABELS
from jaxrl_llm.parts import Transform, traits
from jaxrl_llm.types import Batch


@recorded
def given_step_labels() -> Transform:
    """The data's own labels for steps, from its columns `completions` and `labels`."""
    refuses = {traits.SAMPLES: "only the data's responses have labels. Use `estimated_step_labels()`."}

    @Transform.using(traits=(traits.STEP_LABELS,), refuses=refuses)
    def transform(batch: Batch) -> Batch:
        labels = batch.prompts.step_labels
        require(
            labels is not None and labels.shape == batch.mask.shape,
            "This algorithm needs a label for each step. Give rows with 'completions' and 'labels', or use the recipe "
            "'math_shepherd', which makes its own.",
        )
        return replace(batch, extras=batch.extras | {STEP_LABELS: labels})

    return transform


@recorded
def estimated_step_labels(soft: bool = False, best_of: int = 1) -> Transform:
    """Monte Carlo labels for steps: 1 if any continuation from the step's end was right. With `soft`, 1 - (1 - their
    share)^best_of.
    """
    require(best_of >= 1 and (soft or best_of == 1), f"best_of must be 1, or with soft labels more, not {best_of}.")
    requires = {traits.STEP_VALUES: "its labels come from them. Use the strategy `monte_carlo(outcomes=true)`."}

    @Transform.using(traits=(traits.STEP_LABELS,), requires=requires)
    def transform(batch: Batch) -> Batch:
        share = jnp.clip(batch.note("value_after"), 0, 1)
        labels = 1 - (1 - share) ** best_of if soft else 1.0 * (share > 0)
        ends = masked.segment_ends(batch.mask, batch.need("segments"))
        return replace(batch, extras=batch.extras | {STEP_LABELS: jnp.where(ends, labels, jnp.nan)})

    return transform
