"""All that the library takes from JAX's private modules. Check these first after upgrading JAX.

Each is imported when it is first needed, so a change in JAX can break only the runs that use it.
"""

import inspect
from typing import Any, NamedTuple


def coordination_client() -> Any:
    """The key-value store that joins the hosts. It carries messages when a mesh lies on only some of them."""
    from jax._src import distributed

    return distributed.global_state.client


class CudnnAttention(NamedTuple):
    """The primitives under `jax.nn.dot_product_attention`, whose gradient takes no log-sum-exp from outside."""

    forward: Any
    backward: Any
    plain_settings: dict[str, Any]
    """The parameters for heads before tokens, no mask but the bias, and no function of the scores."""


def cudnn_attention() -> CudnnAttention:
    from jax._src.cudnn import fused_attention_stablehlo as fused

    settings: dict[str, Any] = dict(mask_type=fused.MaskType.NO_MASK, layout=fused.AttentionLayout.BNTH.value)
    # Newer versions of JAX can apply a function to the scores, and must be told that there is none.
    if "score_mod_jaxpr" in inspect.signature(fused._dot_product_attention_fwd_cuda_lowering).parameters:
        settings.update(score_mod_name=None, score_mod_jaxpr=None)
    return CudnnAttention(fused._dot_product_attention_fwd_p, fused._dot_product_attention_bwd_p, settings)
